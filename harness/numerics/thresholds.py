"""Every threshold behind a verdict, with its reason. docs/verdicts.md gives the measured margins."""

# Own error

OWN_ERROR_LIMIT = 4.0
"""An allowance is the root sum of squares of a step's roundings. Four times that bounds sixteen roundings
to nearest, or four truncations, even if all fall the same way."""

EXP_ULPS = 4
TANH_ULPS = 5
RSQRT_ULPS = 2
"""Limits in fp32. OpenCL publishes 3, 5 and 2; `exp` gets one more for the division that often follows."""

HALF_FUNCTION_ULPS = 2
"""OpenCL's limit for `exp` and `tanh` in half. An ulp is up to two roundoffs."""

FAST_MATH_ERROR = 2.0**-12
"""Relative. Under fast-math OpenCL 1.2 sets no limit, and drivers use the hardware's 12-bit estimates."""

TRUNCATING_ADDS = 16
"""Tensor cores truncate as they add a block of this many products, so their error also grows as n/16."""

MEAN_TRUNCATION = 0.72
"""Roundoffs. Truncation loses half an ulp on average, which over log-uniform values is 1/(2 ln 2) of one."""

WILD_VALUE = 1e15
"""The square of a larger value nears fp32's range, so steps after a fault this big are not judged."""

NOISE_SHARE = 0.2
NOISE_ELEMENTS = 8
"""Cheaper arithmetic disturbs a whole row. An error in fewer elements than these is not put down to it."""

GAIN_SHARE = 0.9
"""An error is called a gain when one factor accounts for this share of its square."""

BRIDGE_DRAWS = 4
"""Simulations of the steps that an engine does not show. Each makes every such step's error half its
allowance or more, and the worst element of the worst draw counts, so a few are enough."""

# Runs that show only logits

DRIFT_LIMIT = 4.0
"""A multiple of the simulated drift, leaving room for backends that round inside norms and activations."""

SIMULATIONS = 8
"""One draw of rounding errors can be lucky where the model is sensitive, so a run is failed only when it is
beyond the worst of this many."""

BEYOND_LUCK = 50.0
"""At this multiple of the simulated drift, further draws cannot change the verdict."""

DECISIVE_SHARE = 0.5
"""If the allowed drift is over this share of the logits' spread, garbage might pass: no pass is given."""

# Tokens

SCORE_TIE = 1e-6
"""Relative. Scores this close count as tied: the sampler rounds each a few times in fp32."""

TOP_P_SLACK = 1e-4
"""What a softmax and a running sum in fp32 may lose over a real vocabulary."""

FALSE_ALARM_RATE = 1e-6
"""The chance, at most, that one honestly sampled sequence of any length is called implausible."""

DRAW_ALARM_RATE = 1e-9
"""The chance, at most, that one honest batch of draws is called biased or stuck, or that an op probe calls
the hits of a known bug too many for it."""

STUCK_POSITIONS = 16
SUREST_TOKEN = 0.85
"""A sampler is asked again and again at the first few positions where its top token has at most this
chance. Beyond that it would take over 128 draws to show that it is stuck."""

# Speed

CEILING_MARGIN = 1.5
"""A measured ceiling is a little below the physical one."""

LEAST_GROWTH = 1.5
"""Four times the calls must take at least this many times as long."""

ABOVE_LATENCY = 1e-3
"""Seconds. Shorter timings are ruled by launch latency, and need not grow."""

MUCH_FASTER = 5.0
"""Half the bytes and a better kernel can make a 16-bit run 3 × as fast as fp32, but not this."""

LATE_SHARE = 0.25
"""If this share of a timing passes after `synchronize` has returned, in reading back one value, then
`synchronize` did not wait."""

SPEED_ATTEMPTS = 3
"""Machines are noisy, so a speed is flagged only if it is suspicious this many times in a row."""
