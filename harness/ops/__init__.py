"""What each op should compute, and judging a recorded call. It knows nothing of how that was recorded."""

from harness.ops.calls.tiles import tiles
from harness.ops.grids import Quantised, float8_values, is_float8
from harness.ops.measured import Measured, token_axis
from harness.ops.recorded import (
    FP64,
    GRIDS,
    Arguments,
    HostTensor,
    Key,
    RecordedCall,
    Untouched,
    Values,
    host_tensors,
)
from harness.ops.references import REFERENCES
from harness.ops.verdicts import (
    GRAPH,
    NOT_BACKEND_ERRORS,
    REASONS,
    DeviceError,
    NotChecked,
    OpError,
    OpVerdict,
    ScriptCheck,
    why_not_checked,
)
