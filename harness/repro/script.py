"""Writes an `OpCall` as Python source. The shrinker runs the same lines that the repro will contain."""

import math
import re
import string
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.ops import OpError, ScriptCheck
from harness.repro.statements import graph_statements, literal, mentions, rewritten, statement
from harness.saved_calls import OpCall, Storage, dense_strides

DATA_FILE = "data.npz"
MOST_LITERALS = 128
"""An input with more values than this goes to the data file."""
HANG_SECONDS = 60
COMPILED = "torch.compile(f)"
EXPECTED_LABEL = "expected:"
"""A script prints this only if it reached its comparison."""
_WIDTH = 110
FATAL = ("crash", "timeout")
_ABOUT_EXCEPTIONS = ("raised", "unsupported", "bad_call_accepted", "bad_index_accepted")
_GRAPH_RTOL = {"bf16": 0.05, "fp16": 0.01}
"""Eager and compiled code round at different steps, so even their correct elements differ."""


@dataclass(frozen=True)
class ScriptParts:
    setup: str
    action: str
    """The code that is checked. It sets `result`, and runs `repeats` times."""
    data: dict[str, NDArray[Any]]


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


def _inputs(op_call: OpCall, used_by: str, data: dict[str, NDArray[Any]]) -> list[str]:
    """Makes the inputs and storages that the source code `used_by` names."""
    lines, names = [], {}
    for number, x in enumerate(op_call.inputs):
        storage, shape, memory = x.storage, list(x.shape), f"memory{number}"
        if not mentions(used_by, f"x{number}") and not mentions(used_by, memory):
            continue
        conjugate = ".conj()" if x.conjugated else ""
        if storage not in names:
            names[storage] = memory
            flat = f"torch.tensor({_values(storage, number, data)}).to({storage.dtype})"
            flat += "" if storage.on_host else ".to(device)"
            fills_storage = x.offset == 0 and storage.size == math.prod(shape)
            is_plain = fills_storage and x.strides == dense_strides(x.shape) and not op_call.is_aliased(x)
            if is_plain and not mentions(used_by, memory):
                reshape = "" if len(shape) == 1 else f".reshape({shape})"
                lines.append(_wrapped(f"x{number} = {flat}{reshape}{conjugate}"))
                continue
            lines.append(_wrapped(f"{memory} = {flat}"))
        elif mentions(used_by, memory):
            lines.append(f"{memory} = {names[storage]}")
        view = f"as_strided({shape}, {list(x.strides)}, {x.offset})"
        lines.append(f"x{number} = {names[storage]}.{view}{conjugate}")
    return lines


def parts_of(op_call: OpCall, observed: str = "") -> ScriptParts:
    """`observed` is source code that will run after the call."""
    data: dict[str, NDArray[Any]] = {}
    if op_call.returned is not None:
        names = ", ".join(op_call.input_names)
        inputs = _indented(*_inputs(op_call, names, data), f"return [{names}]")
        body = _indented(*graph_statements(op_call.nodes, op_call.returned))
        setup = f"\ndef inputs():\n{inputs}\n\n\ndef f({names}):\n{body}\n\n"
        return ScriptParts(setup, f"given = inputs()\nresult = {COMPILED}(*given) + given", data)
    action = statement(op_call.nodes[0])
    lines = _inputs(op_call, f"{action} {observed}", data)
    if op_call.earlier:
        floats = [number for number, x in enumerate(op_call.inputs) if x.storage.is_float]
        others = {f"x{n}": f"x{n} * 0.5" for n in (floats[:1] if op_call.earlier == "first" else floats)}
        earlier = statement(op_call.nodes[0], others).removeprefix("result = ")
        lines.append(f"{earlier}  # The bug needs this earlier call.")
    if op_call.is_random:
        lines.append("torch.manual_seed(0)")
    elif op_call.is_in_place and op_call.repeats > 1:  # Every call must start from the same values.
        return ScriptParts("", "\n".join([*lines, action]), data)
    return ScriptParts("\n".join(lines), action, data)


_WAIT = "torch.empty(1, device=device).cpu()  # Waits for the device."
_HOST = """\
def host(value):
    return np.array(value.cpu().tolist() if torch.is_tensor(value) else value)"""

_COMPARE = """\
{action}
observed = {observed}
wrong = not np.allclose(observed, expected, rtol={rtol}, atol={atol:.2g}, equal_nan=True)"""

_REPORT = f"""\
print("observed:", observed)
print("{EXPECTED_LABEL}", expected)
raise SystemExit(1 if wrong else 0)"""

CATCH_EXCEPTION = """\
try:
{body}
    observed = "a result"
except Exception as error:
    observed = repr(error)
expected = "{expected}"
wrong = (observed == "a result") != (expected == "a result")"""

RUN_IN_CHILD = """\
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


def from_template(name: str, **values: object) -> str:
    """Fills a template in this folder. In a script, `$report` prints the comparison and exits."""
    text = Path(__file__).with_name(name).read_text(encoding="utf-8")
    return string.Template(text).substitute(values, report=_REPORT)


def can_show(op_call: OpCall, wrong: OpError) -> bool:
    """Whether a script that makes this call can tell the wrong result from a correct one."""
    if op_call.returned is not None or wrong.code in (*FATAL, *_ABOUT_EXCEPTIONS):
        return True
    return bool(wrong.script_check and rewritten(wrong.script_check.observed, op_call.nodes[0]))


def script_of(op_call: OpCall, wrong: OpError, title: str) -> tuple[str, dict[str, NDArray[Any]]]:
    """Returns the whole script, and the arrays for its data file."""
    lines = [f'"""{title}. Exits 1 until that is fixed."""', ""]
    if wrong.code in FATAL:
        lines += ["import subprocess", "import sys", ""]
        parts = parts_of(op_call)
        child = _indented(parts.setup, parts.action, _WAIT)
        body, data = RUN_IN_CHILD.format(body=child, seconds=HANG_SECONDS), parts.data
    else:
        body, data = comparison_of(op_call, wrong)
    lines += ["import numpy as np", "import torch"]
    if re.search(r"\bF\.", body):
        lines += ["import torch.nn.functional as F"]
    lines += ["", f'device = "{op_call.device}"']
    if data:
        lines += [f'data = np.load(__file__.removesuffix("repro.py") + "{DATA_FILE}")']
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join([*lines, body, _REPORT, ""])), data


def comparison_of(op_call: OpCall, wrong: OpError) -> tuple[str, dict[str, NDArray[Any]]]:
    """The lines that make the call in this process and set `wrong`, and the arrays that they read."""
    check = wrong.script_check
    if op_call.returned is not None and wrong.code not in FATAL:
        parts = parts_of(op_call)
        rtol, atol = _GRAPH_RTOL.get(op_call.dtype, 1e-4), 2 * check.tolerance if check else 0
        lines = ["", parts.setup, _HOST, "\n", "given = inputs()"]
        lines += [f"expected = host((f(*given) + given)[{wrong.result}])  # In eager mode."]
        observed = f"host(result[{wrong.result}])"
        lines += [_COMPARE.format(action=parts.action, observed=observed, rtol=rtol, atol=atol)]
    elif check is None:
        parts = parts_of(op_call)
        expected = "an error" if wrong.code.endswith("_accepted") else "a result"
        lines = [parts.setup, CATCH_EXCEPTION.format(body=_indented(parts.action, _WAIT), expected=expected)]
    else:
        observed = rewritten(check.observed, op_call.nodes[0]) or check.observed
        parts = parts_of(op_call, observed)
        atol = check.tolerance * 1.05  # The script rounds it to two digits.
        compare = _COMPARE.format(action=parts.action, observed=observed, rtol=0, atol=atol)
        if op_call.repeats > 1:
            compare = f"for _ in range({op_call.repeats}):\n" + _indented(compare, "if wrong:", "    break")
        functions = filter(None, (_HOST, getattr(check, "helper", "").strip()))
        lines = [parts.setup, *(f"\n\n{function}\n\n" for function in functions)]
        lines += [f"expected = np.array({_expected(check)})", compare]
    return "\n".join(lines), parts.data


def _expected(check: ScriptCheck) -> str:
    """Ten digits, unless the tolerance needs more."""

    def shortened(value: float) -> float:
        short = float(f"{value:.10g}")
        return short if abs(short - value) < check.tolerance / 1000 else value

    return literal(list(map(shortened, check.expected)))
