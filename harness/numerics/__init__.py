"""The judge: tolerances, comparison, and the cause of an error. It knows no backend."""

from harness.numerics.arithmetic import RESCALE_EVERY, port_arithmetic, upload_scale, usual_arithmetic
from harness.numerics.casting import round_to, stored_format
from harness.numerics.declared import Arithmetic, Shortcut, layer_of, within_block
from harness.numerics.diagnosis import Cause, Mask, OutOfTolerance, StepValues, diagnose
from harness.numerics.plausibility import Plausibility
from harness.numerics.quantised import Quantised, as_quantised
from harness.numerics.rounding import A, Rounding
from harness.numerics.sampling import TokenIds, apply_filters, objection
from harness.numerics.thresholds import (
    ABOVE_LATENCY,
    BEYOND_LUCK,
    BRIDGE_DRAWS,
    CEILING_MARGIN,
    DECISIVE_SHARE,
    DRAW_ALARM_RATE,
    DRIFT_LIMIT,
    EXP_ULPS,
    FALSE_ALARM_RATE,
    FAST_MATH_ERROR,
    LATE_SHARE,
    LEAST_GROWTH,
    MEAN_TRUNCATION,
    MUCH_FASTER,
    OWN_ERROR_LIMIT,
    SIMULATIONS,
    SPEED_ATTEMPTS,
    STUCK_POSITIONS,
    SUREST_TOKEN,
    TRUNCATING_ADDS,
    WILD_VALUE,
)
from harness.numerics.tolerances import WITH_FUNCTIONS, shortcuts_in, taking_all, tolerance, with_tolerance
from harness.numerics.tolerances.common import exp_error, stored
