"""Checks a recorded call: gives each of its results to the judge, and looks for writes to other memory."""

from harness.ops.calls.check import check_call
from harness.ops.calls.draws import DrawPool
from harness.ops.calls.tiles import tiles_at_once
from harness.ops.calls.together import PRODUCTS, can_be_stacked, is_attention, own_errors
from harness.ops.calls.tolerances import rounding_of, tolerance
