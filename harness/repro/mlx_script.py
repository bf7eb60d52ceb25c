"""Writes a wrong MLX op as a script that needs only MLX."""

import inspect
import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness.mlx_ops import FUSED, MlxCall, MlxTensor, Named, WrongOp, mapped, tensors_in
from harness.numerics import OWN_ERROR_LIMIT
from harness.repro.script import CATCH_EXCEPTION, DATA_FILE, FATAL, HANG_SECONDS, RUN_IN_CHILD, from_template

_KEPT_OUTPUTS = 256
"""Of a product. Fewer would take Metal to other kernels."""
_ORDERS = {"mx.argmax": "max", "mx.argmin": "min", "mx.argsort": "sort", "mx.argpartition": "partition"}


def is_misordered(values, indices, order, kth=None):  # type: ignore[no-untyped-def]
    if not all(0 <= index < len(values) for index in indices) or len(set(indices)) < len(indices):
        return True
    picked = [values[index] for index in indices]
    if order == "partition":
        picked = [*sorted(picked[:kth]), picked[kth], *sorted(picked[kth:][1:])]
    return picked != sorted(values, reverse=order == "max")[: len(picked)]


def _source(value: Any) -> str:
    if isinstance(value, (MlxTensor, Named)):
        return value.source
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_source, value))}{',' * (len(value) == 1)})"
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        return ":".join("" if end is None else _source(end) for end in ends).removesuffix(":")
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    return "..." if value is ... else repr(value)


def _statement(call: MlxCall) -> str:
    names = ", ".join(y.source for y in call.results) or "y"
    words = [*map(_source, call.args), *(f"{name}={_source(x)}" for name, x in call.kwargs.items())]
    if call.op.endswith("item__"):
        index = ", ".join(map(_source, call.args[1])) if isinstance(call.args[1], tuple) else words[1]
        if call.op.endswith("__getitem__"):
            return f"{names} = {words[0]}[{index or ()}]"
        return f"{names} = mx.array({words[0]})\n{names}[{index or ()}] = {words[2]}"
    if call.is_method:
        return f"{names} = {words[0]}.{call.op.removeprefix('mx.')}({', '.join(words[1:])})"
    return f"{names} = {call.op}({', '.join(words)})"


def _loaded(x: MlxTensor, data: dict[str, Any]) -> str:
    """Lays the values out as they were, with zeros in any gaps."""
    source, lengths = f'data["{x.source}"]{".view(mx.bfloat16)" * (x.dtype == "bf16")}', np.array(x.shape)
    dense = np.cumprod([1, *lengths[:0:-1]])[::-1]
    if not (x.size and x.strides) or min(x.strides) < 0 or (dense == x.strides)[lengths > 1].all():
        data[x.source] = np.array(x.raw, order="C")
        return f"{x.source} = {source}  # {x.dtype}, {x.shape}"
    memory = data[x.source] = np.zeros(1 + np.dot(lengths - 1, x.strides), x.raw.dtype)
    np.lib.stride_tricks.as_strided(memory, x.shape, np.multiply(x.strides, x.raw.itemsize))[...] = x.raw
    return f"{x.source} = mx.as_strided({source}, {x.shape}, {x.strides})  # {x.dtype}"


def _comparison(wrong: WrongOp, run: str, allow_tf32: bool) -> str | None:
    """The lines that set `observed`, `expected` and `wrong`. None if a script cannot see the error."""
    error, call = wrong.verdict.wrong, wrong.calls[0]
    assert error
    if error.code in FATAL:
        return RUN_IN_CHILD.format(body=f"    mx.eval({run})", seconds=HANG_SECONDS)
    if error.code in ("raised", "unsupported"):
        return CATCH_EXCEPTION.format(body=f"    mx.eval({run})", expected="a result")
    if order := _ORDERS.get(wrong.verdict.op):
        names = ("a", "kth", "axis") if order == "partition" else ("a", "axis")
        given = dict(zip(names, call.args, strict=False)) | call.kwargs
        x, axis = given["a"], given.get("axis", None if order in ("max", "min") else -1)
        values, indices = f"[{x.source}.flatten().tolist()]", f"[{run}.flatten().tolist()]"
        if axis is not None:
            length = x.shape[axis]
            values = f"mx.moveaxis({x.source}, {axis}, -1).reshape(-1, {length}).tolist()"
            indices = f"{run}.reshape(-1, 1).tolist()"
            if order not in ("max", "min"):
                indices = f"mx.moveaxis({run}, {axis}, -1).reshape(-1, {length}).tolist()"
        lines = [
            inspect.getsource(is_misordered).replace("  # type: ignore[no-untyped-def]", "") + "\n",
            f"rows = zip({values}, {indices})",
            f'count = sum(is_misordered(*row, "{order}", {given.get("kth")}) for row in rows)',
            'observed, expected, wrong = f"{count} wrong rows", "0 wrong rows", count > 0',
        ]
        return "\n".join(lines)
    if not (check := error.script_check) or wrong.element is None:
        return None
    if wrong.verdict.op == "mx.topk":  # Its order is not specified.
        run = f"mx.sort({run}, {(call.args[2:] or [call.kwargs.get('axis', -1)])[0]})"
    if wrong.returned[1:]:
        run += f"[{wrong.returned.index(wrong.result)}]"
    expected, tolerance = check.expected[0], check.tolerance
    if allow_tf32 and error.own_error:  # The judge's tolerance leaves TF32 out. This is half of the error.
        tolerance *= max(1, error.own_error / OWN_ERROR_LIMIT / 2)
    test = f"not abs(observed - expected) <= {tolerance * 1.05:.2g}"  # Enough for its two digits.
    if not math.isfinite(expected):
        test = "str(observed) != str(expected)"
    return (
        f"observed = {run}.flatten()[{wrong.element}].item()\nexpected = {_source(expected)}\nwrong = {test}"
    )


def script_of(wrong: WrongOp, allow_tf32: bool = False) -> tuple[str, dict[str, Any]] | None:
    """Returns the script, and the arrays for its data file. None if a script cannot see the error."""
    made = {y.source for call in wrong.calls for y in call.results}
    read = tensors_in([[call.args, call.kwargs] for call in wrong.calls])
    inputs = {x.source: x for x in read if x.source not in made}
    names, is_fused = ", ".join(inputs), wrong.verdict.op == FUSED
    if not wrong.calls or not (body := _comparison(wrong, f"f({names})", allow_tf32)):
        return None
    data: dict[str, Any] = {}
    setup = [_loaded(x, data) for x in inputs.values()]
    if data:
        setup.insert(0, f'data = mx.load(__file__.removesuffix("repro.py") + "{DATA_FILE}")')
    returned = wrong.returned or [wrong.result or "y"]
    steps = "\n".join([*map(_statement, wrong.calls), f"return {', '.join(returned)}"])
    imports = "import subprocess\nimport sys\n" * ("subprocess" in body)
    if wrong.verdict.device == "gpu":
        imports = f'import os\n{imports}\nos.environ["MLX_ENABLE_TF32"] = "{allow_tf32:d}"\n'
    script = from_template(
        "mlx_repro.txt",
        title=wrong.verdict.headline,
        imports=f"{imports}\nimport mlx.core as mx".lstrip(),
        device=wrong.verdict.device,
        setup="\n".join(setup),
        function="@mx.compile\n" * is_fused + f"def f({names}):\n{textwrap.indent(steps, '    ')}",
        body=body,
    )
    return re.sub(r"\n{4,}", "\n\n\n", script), data


def smaller_cases(wrong: WrongOp) -> Iterator[WrongOp]:
    """Yields the call with less of its weights: the outputs near the worst, or the rows that it looks up."""
    if wrong.verdict.op == FUSED or wrong.element is None:
        return
    call = wrong.calls[0]
    if call.op.endswith("__getitem__") and isinstance(ids := call.args[1], MlxTensor) and ids.dtype != "bool":
        table = np.zeros_like(call.args[0].raw)
        table[ids.raw] = call.args[0].raw[ids.raw]
        yield replace(wrong, calls=(replace(call, args=(replace(call.args[0], raw=table), ids)),))
    is_quantised = call.op in ("mx.quantized_matmul", "mx.gather_qmm") and call.kwargs.get("transpose", True)
    is_plain = call.op in ("mx.matmul", "mx.gather_mm") and len(call.args[1].shape) > 1
    if not (is_quantised or is_plain) or (outputs := call.results[0].shape[-1]) < 3 * _KEPT_OUTPUTS:
        return
    row, column = divmod(wrong.element, outputs)
    # A partial last tile stays partial, and stays behind whole ones.
    first = min(column // _KEPT_OUTPUTS, outputs // _KEPT_OUTPUTS - 1) * _KEPT_OUTPUTS
    end = outputs if first + 2 * _KEPT_OUTPUTS > outputs else first + _KEPT_OUTPUTS
    axis = -2 if is_quantised else -1

    def cut(x: Any) -> Any:
        if (
            not isinstance(x, MlxTensor)
            or x.shape[axis:][:1] != (outputs,)
            or len(x.shape) < len(call.args[1].shape)
        ):
            return x
        # It keeps its order of axes, and loses the gaps.
        order = np.argsort(x.strides)[::-1]
        raw = np.ascontiguousarray(x.raw.take(range(first, end), axis).transpose(order)).transpose(
            order.argsort()
        )
        return replace(x, raw=raw, strides=tuple(stride // raw.itemsize for stride in raw.strides))

    args, kwargs = mapped(cut, (call.args[1:], call.kwargs))
    smaller = replace(call, args=(call.args[0], *args), kwargs=kwargs)
    yield replace(wrong, calls=(smaller,), element=row * (end - first) + column - first)
