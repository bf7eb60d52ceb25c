"""Writes a `OpCall` as Python source. The shrinker tries the very lines that the repro will hold."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.ops import GETITEM, Input, Node, OpCall, OpError, ScriptCheck, Storage, dense_strides

DATA_FILE = "data.npz"
MOST_LITERALS = 128
"""In one input. More than that go to the data file."""
HANG_SECONDS = 60
EXPECTED_LABEL = "expected:"
"""A script prints this only if it reached its comparison."""
_WIDTH = 110


@dataclass(frozen=True)
class ScriptParts:
    setup: str
    action: str
    """Leaves `result`. It is what gets judged, and is run `repeats` times."""
    data: dict[str, NDArray[Any]]


def literal(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, (float, np.floating)) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    # NumPy prints the fewest digits that give the same number in its dtype.
    return str(value) if isinstance(value, np.generic) else repr(value)


def _wrapped(line: str) -> str:
    return "\n".join(
        textwrap.wrap(line, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    )


def _values(memory: Storage, number: int, data: dict[str, NDArray[Any]]) -> str:
    if memory.recipe:
        return memory.recipe.format(n=memory.size).replace("rng.", f"np.random.RandomState({number}).")
    assert memory.values is not None
    if "int" in memory.dtype and memory.size > 2:  # They may be a prompt's tokens.
        data[f"memory{number}"] = memory.values
        return f'data["memory{number}"]'
    if memory.size <= MOST_LITERALS:
        return f"np.array({literal(list(memory.values))})"
    used = np.flatnonzero(memory.values)
    first, end = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 1)
    if end - first <= MOST_LITERALS:
        return f"np.pad({literal(list(memory.values[first:end]))}, ({first}, {memory.size - end}))"
    data[f"memory{number}"] = memory.values
    return f'data["memory{number}"]'


def _is_whole(each: Input) -> bool:
    return (
        each.offset == 0
        and each.memory.size == math.prod(each.shape)
        and each.strides == dense_strides(each.shape)
    )


def _inputs(op_call: OpCall, data: dict[str, NDArray[Any]]) -> list[str]:
    lines, names = [], {}
    for number, each in enumerate(op_call.inputs):
        memory = each.memory
        if memory not in names:
            names[memory] = f"memory{number}"
            made = f"torch.tensor({_values(memory, number, data)}).to({memory.dtype})"
            made += "" if memory.on_host else ".to(device)"
            if _is_whole(each) and sum(other.memory is memory for other in op_call.inputs) == 1:
                lines.append(
                    _wrapped(f"x{number} = {made}" + f".reshape({list(each.shape)})" * (len(each.shape) != 1))
                )
                continue
            lines.append(_wrapped(f"memory{number} = {made}"))
        lines.append(
            f"x{number} = {names[memory]}.as_strided({list(each.shape)}, {list(each.strides)}, {each.offset})"
        )
    return lines


def _call(node: Node, rename: dict[str, str] | None = None) -> str:
    def written(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(written, value))}]"
        return (rename or {}).get(literal(value), literal(value))

    if node.op == GETITEM:
        return f"{node.args[0]}[{node.args[1]}]"
    arguments = [*map(written, node.args), *(f"{key}={written(value)}" for key, value in node.kwargs.items())]
    return f"torch.ops.{node.op.removesuffix('.default')}({', '.join(arguments)})"


def parts_of(op_call: OpCall) -> ScriptParts:
    data: dict[str, NDArray[Any]] = {}
    lines = _inputs(op_call, data)
    names = ", ".join(f"x{number}" for number in range(len(op_call.inputs)))
    if op_call.returned is not None:
        body = [f"{node.name} = {_call(node)}" for node in op_call.nodes] + [
            f"return [{', '.join(op_call.returned)}]"
        ]
        making = textwrap.indent("\n".join([*lines, f"return [{names}]"]), "    ")
        setup = (
            f"\ndef inputs():\n{making}\n\n\ndef f({names}):\n"
            + textwrap.indent("\n".join(body), "    ")
            + "\n\n"
        )
        return ScriptParts(setup, "given = inputs()\nresult = torch.compile(f)(*given) + given", data)
    if op_call.earlier:
        floats = [number for number, each in enumerate(op_call.inputs) if each.memory.is_float]
        others = {f"x{n}": f"x{n} * 0.5" for n in (floats[:1] if op_call.earlier == "first" else floats)}
        lines.append(f"{_call(op_call.nodes[0], others)}  # The fault needs this earlier call.")
    if op_call.draws:
        lines.append("torch.manual_seed(0)")
    return ScriptParts("\n".join(lines), f"result = {_call(op_call.nodes[0])}", data)


_COMPARING = """\
{action}
observed = {observed}
wrong = not np.allclose(observed, expected, rtol=0, atol={tolerance:.2g}, equal_nan=True)"""

_REPORTING = f"""\
print("observed:", observed)
print("{EXPECTED_LABEL}", expected)
raise SystemExit(1 if wrong else 0)"""

_REFUSING = """\
try:
    {action}
    result[0].cpu() if isinstance(result, (tuple, list)) else result.cpu()
    observed = "a result"
except Exception as error:
    observed = repr(error)
expected = "{expected}"
wrong = (observed == "a result") != (expected == "a result")"""

_DYING = """\
if sys.argv[1:] == ["child"]:
{body}
    raise SystemExit

# The call may take its process down, so it gets one of its own.
try:
    observed = f"status {{subprocess.run([sys.executable, __file__, 'child'], timeout={seconds}).returncode}}"
except subprocess.TimeoutExpired:
    observed = "no end in {seconds} s"
expected = "status 0"
wrong = observed != expected"""


def script_of(op_call: OpCall, wrong: OpError, title: str) -> tuple[str, dict[str, NDArray[Any]]]:
    """The whole repro, and what goes into its data file."""
    parts, evidence = parts_of(op_call), wrong.evidence
    head = [f'"""{title}. Exits 1 until that is fixed."""', ""]
    dies = wrong.code in ("crash", "timeout")
    head += ["import subprocess", "import sys", ""] * dies + [
        "import numpy as np",
        "import torch",
        "",
        f'device = "{op_call.device}"',
    ]
    head += [f'data = np.load(__file__.removesuffix("repro.py") + "{DATA_FILE}")'] * bool(parts.data)
    if dies:
        waiting = "result[0].cpu() if isinstance(result, (tuple, list)) else result.cpu()"
        body = [
            _DYING.format(
                body=textwrap.indent(f"{parts.setup}\n{parts.action}\n{waiting}", "    "),
                seconds=HANG_SECONDS,
            )
        ]
    elif op_call.returned is not None:
        tolerance = 2 * evidence.tolerance if evidence else 0
        reading = f"[{wrong.result}].cpu().double().numpy()"
        eager = f"given = inputs()\nexpected = (f(*given) + given){reading}  # In eager mode."
        observed = f"result{reading}"
        comparing = _COMPARING.format(action=parts.action, observed=observed, tolerance=tolerance)
        body = [parts.setup, eager, comparing.replace("rtol=0", f"rtol={_relative(op_call)}")]
    elif evidence is None:
        expected = "an error" if wrong.code == "bad_call_accepted" else "a result"
        body = [parts.setup, _REFUSING.format(action=parts.action, expected=expected)]
    else:
        comparing = _COMPARING.format(
            action=parts.action, observed=evidence.observed, tolerance=evidence.tolerance * 1.05
        )
        if op_call.repeats > 1:
            comparing = f"for _ in range({op_call.repeats}):\n" + textwrap.indent(
                f"{comparing}\nif wrong:\n    break", "    "
            )
        reading = "\ndef host(tensor):\n    return np.array(tensor.cpu().tolist())\n\n"
        origin = "" if wrong.code in ("impossible_result", "stray_write") else "  # From fp64 on the CPU."
        body = [
            parts.setup,
            "",
            reading,
            f"expected = np.array({literal(_short(evidence))}){origin}",
            comparing,
        ]
    return "\n".join([*head, *body, _REPORTING, ""]), parts.data


def _short(evidence: ScriptCheck) -> list[float]:
    """An exact comparison needs every digit."""
    return [float(f"{each:.10g}") if evidence.tolerance else each for each in evidence.expected]


def _relative(op_call: OpCall) -> float:
    """Eager and compiled code round at different places, in all the elements that were right too."""
    return {"bf16": 0.05, "fp16": 0.01}.get(op_call.dtype, 1e-4)
