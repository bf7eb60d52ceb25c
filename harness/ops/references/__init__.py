"""What each op should compute, and how far from that it may be. An op that is not listed gets the default."""

from dataclasses import replace

from harness.ops.recorded import RecordedCall
from harness.ops.references import (
    attention,
    convolution,
    embeddings,
    errors,
    linalg,
    losses,
    movement,
    norms,
    optimizers,
    pointwise,
    pooling,
    resampling,
    softmax,
    sums,
)
from harness.ops.references.base import (
    Cut,
    Reference,
    Tile,
    axes_of,
    each,
    each_axis,
    operand_format,
    parameters,
)

_FAMILIES = (
    attention,
    convolution,
    embeddings,
    linalg,
    losses,
    movement,
    norms,
    optimizers,
    pointwise,
    pooling,
    resampling,
    softmax,
    sums,
)
REFERENCES: dict[str, Reference] = {
    name: entry for family in _FAMILIES for name, entry in family.REFERENCES.items()
}

# Torch replays the recurrent layers in plain ops. Their other results are each kernel's own workspace.
REFERENCES |= each("mkldnn_rnn_layer _cudnn_rnn _lstm_mps", Reference(products=True, ignored=range(3, 6)))
REFERENCES |= each(
    "mkldnn_rnn_layer_backward _cudnn_rnn_backward lstm_mps_backward", Reference(products=True)
)

_DEFAULT = Reference(serial=True)
_POINTWISE = Reference(cuts=each_axis, elementwise=True)


def reference_for(call: RecordedCall) -> Reference:
    reference = REFERENCES.get(call.op)
    if reference and reference.exact and (call.args.get("accumulate") or call.args.get("reduce")):
        return _DEFAULT if call.args.get("reduce") == "multiply" else movement.ACCUMULATING
    if reference and reference.picks and "other" in call.args:  # `max` and `min` of two tensors.
        return replace(_POINTWISE, exact=True)
    return reference or (_POINTWISE if call.pointwise else _DEFAULT)
