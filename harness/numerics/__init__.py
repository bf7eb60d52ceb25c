"""The judge: tolerances, comparison, and the cause of an error. It does not depend on any backend."""

from harness.numerics import thresholds
from harness.numerics.arithmetic import (
    RESCALE_EVERY,
    MlxArithmetic,
    port_arithmetic,
    upload_scale,
    usual_arithmetic,
)
from harness.numerics.bias import SIGN_SEEDS, Nudge, may_be_biased, rows_that_may_be_biased, sign_by_value
from harness.numerics.casting import round_to, stored_format
from harness.numerics.declared import Arithmetic, Shortcut, layer_of, looks_like, within_block
from harness.numerics.drift import judge_drift
from harness.numerics.error_shares import mean_share, shares
from harness.numerics.judge import Cause, Comparison, Mask, OutOfTolerance, common_factor, judge
from harness.numerics.plausibility import Plausibility
from harness.numerics.quantised import Quantised, as_packed, as_quantised, with_scales_in
from harness.numerics.rounding import A, Rounding
from harness.numerics.sampling import TokenIds, apply_filters, why_invalid
from harness.numerics.simulation import SimulatedRounding
from harness.numerics.thresholds import (
    CERTAIN_MASK,
    DRAW_ALARM_RATE,
    EXP_ULPS,
    MASK_SHARE,
    OWN_ERROR_LIMIT,
    SIMULATIONS,
    USUAL_MASK,
)
from harness.numerics.tolerances import (
    WITH_FUNCTIONS,
    shortcuts_in,
    step_error,
    taking_all,
    tolerance,
    with_tolerance,
)
from harness.numerics.tolerances.common import exp_error, mean_error, stored
from harness.numerics.tolerances.default import default_error, input_error, typical_size
from harness.numerics.tolerances.products import largest_partial_sums
from harness.numerics.tolerances.sums import (
    Sum,
    partial_products,
    partial_sums,
    repetition,
    rounded_sum_error,
    serial_bias,
    sum_error,
)
from harness.numerics.weights import TRANSPOSED, Precision, WeightMatch, match_weight, precision_of
from harness.numerics.wrong_weights import WrongWeight, running_order, weights_finding
