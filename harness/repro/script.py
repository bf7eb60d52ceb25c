"""Writes an `OpCall` as Python source. The shrinker runs the same lines that the repro will contain."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.ops import GETITEM, Node, OpCall, OpError, ScriptCheck, Storage, dense_strides

DATA_FILE = "data.npz"
MOST_LITERALS = 128
"""An input with more values than this goes to the data file."""
HANG_SECONDS = 60
EXPECTED_LABEL = "expected:"
"""A script prints this only if it reached its comparison."""
_WIDTH = 110
_GRAPH_RTOL = {"bf16": 0.05, "fp16": 0.01}
"""Eager and compiled code round at different steps, so even their correct elements differ."""


@dataclass(frozen=True)
class ScriptParts:
    setup: str
    action: str
    """The code that is checked. It sets `result`, and runs `repeats` times."""
    data: dict[str, NDArray[Any]]


def literal(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, (float, np.floating)) and not math.isfinite(value):
        return "-np.inf" if value < 0 else f"np.{value}"
    # NumPy prints the fewest digits that give the same number in its dtype.
    return str(value) if isinstance(value, np.generic) else repr(value)


def _wrapped(line: str) -> str:
    return textwrap.fill(
        line, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def _indented(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def _values(storage: Storage, number: int, data: dict[str, NDArray[Any]]) -> str:
    if storage.recipe:
        return storage.recipe.format(n=storage.size).replace("rng.", f"np.random.RandomState({number}).")
    assert storage.values is not None
    may_be_prompt = "int" in storage.dtype and storage.size > 2  # A prompt's tokens must not be published.
    if not may_be_prompt:
        if storage.size <= MOST_LITERALS:
            return f"np.array({literal(list(storage.values))})"
        used = np.flatnonzero(storage.values)
        first, end = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 1)
        if end - first <= MOST_LITERALS:
            return f"np.pad({literal(list(storage.values[first:end]))}, ({first}, {storage.size - end}))"
    data[f"memory{number}"] = storage.values
    return f'data["memory{number}"]'


def _inputs(op_call: OpCall, data: dict[str, NDArray[Any]]) -> list[str]:
    lines, names = [], {}
    for number, x in enumerate(op_call.inputs):
        storage, shape = x.storage, list(x.shape)
        if storage not in names:
            names[storage] = f"memory{number}"
            flat = f"torch.tensor({_values(storage, number, data)}).to({storage.dtype})"
            flat += "" if storage.on_host else ".to(device)"
            fills_storage = x.offset == 0 and storage.size == math.prod(shape)
            if fills_storage and x.strides == dense_strides(x.shape) and not op_call.is_aliased(x):
                reshape = "" if len(shape) == 1 else f".reshape({shape})"
                lines.append(_wrapped(f"x{number} = {flat}{reshape}"))
                continue
            lines.append(_wrapped(f"memory{number} = {flat}"))
        lines.append(f"x{number} = {names[storage]}.as_strided({shape}, {list(x.strides)}, {x.offset})")
    return lines


def _call(node: Node, rename: dict[str, str] | None = None) -> str:
    def source(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(source, value))}]"
        return (rename or {}).get(literal(value), literal(value))

    if node.op == GETITEM:
        return f"{node.args[0]}[{node.args[1]}]"
    arguments = [*map(source, node.args), *(f"{key}={source(value)}" for key, value in node.kwargs.items())]
    return f"torch.ops.{node.op.removesuffix('.default')}({', '.join(arguments)})"


def parts_of(op_call: OpCall) -> ScriptParts:
    data: dict[str, NDArray[Any]] = {}
    lines, names = _inputs(op_call, data), ", ".join(op_call.input_names)
    if op_call.returned is not None:
        inputs = _indented(*lines, f"return [{names}]")
        steps = [f"{node.name} = {_call(node)}" for node in op_call.nodes]
        body = _indented(*steps, f"return [{', '.join(op_call.returned)}]")
        setup = f"\ndef inputs():\n{inputs}\n\n\ndef f({names}):\n{body}\n\n"
        return ScriptParts(setup, "given = inputs()\nresult = torch.compile(f)(*given) + given", data)
    if op_call.earlier:
        floats = [number for number, x in enumerate(op_call.inputs) if x.storage.is_float]
        others = {f"x{n}": f"x{n} * 0.5" for n in (floats[:1] if op_call.earlier == "first" else floats)}
        lines.append(f"{_call(op_call.nodes[0], others)}  # The bug needs this earlier call.")
    if op_call.is_random:
        lines.append("torch.manual_seed(0)")
    return ScriptParts("\n".join(lines), f"result = {_call(op_call.nodes[0])}", data)


_WAIT = "result[0].cpu() if isinstance(result, (tuple, list)) else result.cpu()"
_HOST = "\n\ndef host(tensor):\n    return np.array(tensor.cpu().tolist())\n\n"

_COMPARE = """\
{action}
observed = {observed}
wrong = not np.allclose(observed, expected, rtol={rtol}, atol={atol:.2g}, equal_nan=True)"""

_REPORT = f"""\
print("observed:", observed)
print("{EXPECTED_LABEL}", expected)
raise SystemExit(1 if wrong else 0)"""

_CATCH_EXCEPTION = """\
try:
{body}
    observed = "a result"
except Exception as error:
    observed = repr(error)
expected = "{expected}"
wrong = (observed == "a result") != (expected == "a result")"""

_RUN_IN_CHILD = """\
if sys.argv[1:] == ["child"]:
{body}
    raise SystemExit

# The call may crash or hang, so it runs in a child process.
try:
    observed = f"status {{subprocess.run([sys.executable, __file__, 'child'], timeout={seconds}).returncode}}"
except subprocess.TimeoutExpired:
    observed = "timed out after {seconds} s"
expected = "status 0"
wrong = observed != expected"""


def script_of(op_call: OpCall, wrong: OpError, title: str) -> tuple[str, dict[str, NDArray[Any]]]:
    """Returns the whole script, and the arrays for its data file."""
    parts, check = parts_of(op_call), wrong.script_check
    in_child = wrong.code in ("crash", "timeout")
    lines = [f'"""{title}. Exits 1 until that is fixed."""', ""]
    if in_child:
        lines += ["import subprocess", "import sys", ""]
    lines += ["import numpy as np", "import torch", "", f'device = "{op_call.device}"']
    if parts.data:
        lines += [f'data = np.load(__file__.removesuffix("repro.py") + "{DATA_FILE}")']
    if in_child:
        body = _indented(parts.setup, parts.action, _WAIT)
        lines += [_RUN_IN_CHILD.format(body=body, seconds=HANG_SECONDS)]
    elif op_call.returned is not None:
        rtol, atol = _GRAPH_RTOL.get(op_call.dtype, 1e-4), 2 * check.tolerance if check else 0
        read = f"[{wrong.result}].cpu().double().numpy()"
        lines += [parts.setup, "given = inputs()", f"expected = (f(*given) + given){read}  # In eager mode."]
        lines += [_COMPARE.format(action=parts.action, observed=f"result{read}", rtol=rtol, atol=atol)]
    elif check is None:
        expected = "an error" if wrong.code == "bad_call_accepted" else "a result"
        body = _indented(parts.action, _WAIT)
        lines += [parts.setup, _CATCH_EXCEPTION.format(body=body, expected=expected)]
    else:
        atol = check.tolerance * 1.05  # The script rounds it to two digits.
        compare = _COMPARE.format(action=parts.action, observed=check.observed, rtol=0, atol=atol)
        if op_call.repeats > 1:
            compare = f"for _ in range({op_call.repeats}):\n" + _indented(compare, "if wrong:", "    break")
        origin = "" if wrong.code in ("impossible_result", "stray_write") else "  # From fp64 on the CPU."
        lines += [parts.setup, _HOST, f"expected = np.array({_expected(check)}){origin}", compare]
    return "\n".join([*lines, _REPORT, ""]), parts.data


def _expected(check: ScriptCheck) -> str:
    """An exact comparison needs every digit. Any other needs only ten."""
    return literal([float(f"{value:.10g}") if check.tolerance else value for value in check.expected])
