"""What each op should compute, and how far from that it may be. An op that is not listed gets the default."""

import importlib
import pkgutil
from dataclasses import replace

from harness.ops.recorded import RecordedCall
from harness.ops.references import errors, pointwise, scatters
from harness.ops.references.base import (
    Cut,
    Exemption,
    Matmul,
    Picks,
    Reference,
    Step,
    Tile,
    axes_of,
    each,
    each_axis,
    operand_format,
    parameters,
)
from harness.ops.references.norms import NORMALIZE

REFERENCES: dict[str, Reference] = {
    name: entry
    for file in pkgutil.iter_modules(__path__)
    for name, entry in getattr(importlib.import_module(f"{__name__}.{file.name}"), "REFERENCES", {}).items()
}
"""Gathered from every file of this package, so a new file needs no registration."""

_DEFAULT = Reference(serial=True)


def reference_for(call: RecordedCall) -> Reference:
    reference = REFERENCES.get(call.op)
    if reference and reference.exact and (call.args.get("accumulate") or call.args.get("reduce")):
        return _DEFAULT if call.args.get("reduce") == "multiply" else scatters.ACCUMULATING
    if reference and reference.picks and "other" in call.args:  # `max` and `min` of two tensors.
        return replace(pointwise.DEFAULT, exact=True, rounds_constants=True)
    return reference or (pointwise.DEFAULT if call.pointwise else _DEFAULT)
