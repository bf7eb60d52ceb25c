"""Every threshold behind a verdict, with its reason. docs/measurements.md gives the measured margins."""

# Own error

OWN_ERROR_LIMIT = 4.0
"""A step's tolerance is the root sum of squares of its rounding errors. Four times that covers sixteen
roundings to nearest, or four truncations, even if all have the same sign."""

EXP_ULPS = 4
TANH_ULPS = 5
RSQRT_ULPS = 2
"""Limits in fp32. OpenCL specifies 3, 5 and 2; `exp` gets one more for the division that often follows."""

FAST_EXP_ULPS = 20
"""The `exp` in torch's attention kernel for the CPU states this limit."""

HALF_FUNCTION_ULPS = 2
"""OpenCL's limit for `exp` and `tanh` in half. An ulp is up to two roundoffs."""

FAST_MATH_ERROR = 2.0**-12
"""Relative. Under fast-math OpenCL 1.2 sets no limit, and drivers use the hardware's 12-bit estimates."""

TRUNCATING_ADDS = 16
"""Tensor cores truncate after adding a block of this many products, so their error also grows as n/16."""

PARTIAL_SUMS = 64
"""By default, cuBLAS may split a 16-bit matmul's sum into parts, and add those in 16 bits. The limit of 4
leaves room for several times this many parts."""

SHORTEST_PARTIAL_SUM = 32
"""A part is at least one tile of the kernel, which has this many terms or more."""

SERIAL_TERMS = 1 << 16
"""Kernels split longer sums into parts. The error of a longer serial sum is reported, as a warning."""

FUNCTION_ULPS = 8
"""In fp32, for an op with no tolerance of its own. Most GPU libraries state 2 to 6 for their functions."""

ROUNDING_DRAWS = (6, 24)
"""How often an op's inputs are randomly rounded to find its tolerance: at first, and before it fails. Each
element has only its own changes, so there must be enough that all are never small by chance."""

FP64_SHRINK = 2.0**-16
"""fp64 results are held to 40 bits. The reference is fp64 too, so it cannot judge all 53."""

SHORT_SUM = 16
"""A scatter may add this many terms in a 16-bit dtype. The error of more is reported, as a warning."""

NARROW_SUM_LIMIT = 2.5
"""A kernel that sums in fp32 and then rounds to 16 bits stays below this own error. One that is above it, and
fits a 16-bit running sum, gets the warning for that."""

BIAS_LIMIT = 1.5
"""For the mean relative error of a 16-bit result, in roundoffs. A kernel that truncates has up to 1."""

BIAS_DEVIATIONS = 6
FEWEST_FOR_BIAS = 32
"""The mean must be this many standard errors beyond its limit, over at least this many different values."""

BIAS_BLOCKS = 8
"""The mean is also taken over each of this many parts of a result, since a bug may affect only some rows."""

BIAS_BLOCK_SIDE = 16
"""In a matmul, it is also taken over squares of this many rows and columns, and over the shortest runs of
neighbours that have enough values. A biased region that lies across several of these may still be missed."""

WELL_CONDITIONED = 16
"""The mean is taken over the values whose tolerance is at most this many roundoffs. In the others a
difference cancels, and a correct kernel's errors may all have one sign."""

LARGEST_NORM_ERROR = 2.0**-11
"""In standard deviations, beside 8 roundoffs. A norm that loses more to a large mean gets a warning."""

MEAN_TRUNCATION = 0.72
"""Truncation loses half an ulp on average. For log-uniform values, that is 1/(2 ln 2) roundoffs."""

HUGE_VALUE = 1e15
"""The square of a larger value nearly overflows fp32, so the steps after such an error are not checked."""

NOISE_SHARE = 0.2
NOISE_ELEMENTS = 8
"""Cheaper arithmetic affects a whole row, so it does not explain an error in fewer elements than these."""

GAIN_SHARE = 0.9
"""An error is reported as a constant factor if that explains this share of the squared error."""

UNRECORDED_SIMULATIONS = 4
"""Simulations of the steps that an engine does not record. In each, every such step is off by at least half
its tolerance, and the worst element of the worst simulation counts, so a few are enough."""

# Masks: the large negative values that a model adds to the scores that it wants to leave out

MASK_SHARE = 0.98
"""A value beyond this share of the dtype's lowest is taken as a mask, or as a score with a mask added."""

USUAL_MASK = 0.99e9
"""-1e9, rounded to any dtype, is the smallest mask that is usual in fp32. A mask of at least this size may
become infinite in a cast to fp16, and that is not reported as an overflow."""

ABSORBING_MASK, ABSORBING_MASK_IN_FP64 = 1e8, 1e17
"""Rounding leaves nothing of an attention score after a mask of this size is added to it."""

CERTAIN_MASK = 1e30
"""No activation is this large, so such a value in a module's output is left out of its drift."""

# Derivatives, by finite differences in fp64

FINE_STEP, COARSE_STEP = 1e-6, 1e-4
"""Relative to the input. Rounding disturbs the first, and curvature the second. A derivative is only known to
within their difference."""

FINEST_STEP = 1e-9
"""Relative. Only used to clear a gradient that the larger steps have found wrong."""

ROUNDING_PROBES = (1 + 1e-13, 1 - 3e-13, 1 + 7e-13)
"""Scaling all inputs by such a factor changes how a backward rounds, and keeps zeros and ties."""

FP64_NOISE = 16 * 2.0**-53
"""The rounding error of an op in fp64, relative to its typical result."""

KINK_SHARE = 1e-3
"""A result has a kink if its slopes to the left and to the right differ by more than this share."""

SLOPE_AGREEMENT = 1e-6
"""Relative. A gradient that is this close to the slope in a random direction needs no closer look."""

DERIVATIVE_ERROR, DERIVATIVE_MARGIN = 1e-4, 10
"""A derivative is wrong if it is off by this share, and by this multiple of its uncertainty besides. The
share allows for formulas with fp32 constants, or with a small number added to a denominator."""

# Runs that record only logits

DRIFT_LIMIT = 4.0
"""A multiple of the simulated drift. The margin is for backends that round inside norms and activations."""

SUSPICIOUS_DRIFT = 2.0
FEWEST_POSITIONS = 8
"""In llama.cpp, an untraced run's median drift is also compared with the traced run's, over at least this
many positions. Fusion changes only rounding, so they are about equal. Beyond `DRIFT_LIMIT` it is an error."""

SIMULATIONS = 8
"""Where the model is sensitive, one simulation can drift unusually little by chance. So a run fails only if
it is beyond the limit for the worst of this many."""

GRAPH_SIMULATIONS = 32
"""A graph or a kernel is judged by element. Among millions, some change little in a few simulations, so an
element fails only if it is beyond the limit for the worst of this many."""

UNLUCKY_CHANGE = 8
"""In those simulations, an element's largest change is never this many times below its usual one."""

KINK_NUDGE = 2.0**-40
"""Relative. Moving the inputs this far breaks ties and leaves zero, and changes no smooth gradient."""

CERTAIN_DRIFT = 50.0
"""At this multiple of the simulated drift, more simulations cannot change the verdict."""

DECISIVE_SHARE = 0.5
"""If the tolerance is over this share of the values' spread, garbage could pass, so they are not checked."""

# A port against its original

OTHER_QUANTITY = 0.3
"""Relative. A port's module that is this far off at most tokens may just end at another place than the
original's does. The next site shows whether that is so."""

OUTLIER = 16
"""Times the mean size in its row. The rounding of a smaller value is within the margin of the next step."""

WEIGHT_STEPS = 0.75
"""The largest RMS error of a group of quantised weights, in steps of the grid that spans the group. Rounding
to nearest gives 0.29. The rest is for methods that clip, or that round some weights worse to spare others."""

GIVEN_UP_GROUPS = 0.1
"""With an importance matrix, this share of the groups may be beyond that. In SmolLM2, up to 1% are."""

WEIGHT_GAIN_SHARE = 0.2
"""A quantised weight may be scaled as a whole by this share of its relative error, since clipping shrinks it.
A least-squares fit shrinks it too, by the square of that error."""

RUIN_IN_8_BITS = 0.25
"""Quantising has ruined an output that is off by `DECISIVE_SHARE`. With over 4 bits, a module's usual error
is about 1%, so this much already shows that something is lost. Half of either limit gives a warning."""

HARMLESS_SHARE = 0.01
"""A setting that a port cannot hold is no error if it moves the logits less than this, as 8 bits also do."""

GARBAGE_SHARE = 2**0.5
"""The error of unrelated values of the right size, as a share of their standard deviation."""

# Tokens

SCORE_TIE = 1e-6
"""Relative. Scores this close count as tied, since the sampler rounds each a few times in fp32."""

TOP_P_SLACK = 1e-4
"""The error that a softmax and a cumulative sum in fp32 may have over a real vocabulary."""

FALSE_ALARM_RATE = 1e-6
"""The highest chance that a correctly sampled sequence of any length is reported as implausible."""

DRAW_ALARM_RATE = 1e-9
"""The highest chance that a correct program's draws, all together, are reported as biased or stuck, or that
a probe finds too many bad draws for the known bug that really caused them."""

STUCK_POSITIONS = 16
STUCK_TOP_PROBABILITY = 0.85
"""The sampler is called repeatedly at the first few positions where the top token has at most this
probability. Above that, it would take over 128 draws to show that it is stuck."""

# Speed

CEILING_MARGIN = 1.5
"""The device's measured maximum speed (its ceiling) is a little below its true maximum."""

LEAST_GROWTH = 1.5
"""Four times the calls must take at least this many times as long."""

ABOVE_LATENCY = 1e-3
"""Seconds. Shorter timings are mostly launch latency, and need not grow with the work."""

MUCH_FASTER = 5.0
"""Half the bytes and a better kernel can make a 16-bit run 3 × as fast as fp32, but not this fast."""

LATE_SHARE = 0.25
"""If reading one value after `synchronize` takes this share of a timing, `synchronize` did not wait."""

SPEED_ATTEMPTS = 3
"""Machines are noisy, so a speed is flagged only if it is suspicious this many times in a row."""
