"""The repro for a llama.cpp finding: the one ggml node that went wrong, on its real inputs."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from harness.backends import SavedNode, operand_of
from harness.core import Finding, Run
from harness.ggml import NodeTensor
from harness.repro.bundle import Draft, ReproJob, with_bundle
from harness.repro.script import HANG_SECONDS, from_template
from harness.repro.statements import literal

_NOTE = (
    "The expected value was computed in NumPy fp64 from the same inputs, with the weights dequantised by the "
    "gguf package. The tolerance allows for the rounding that this backend's kernels do on purpose."
)
_IN_A_CHILD = f"""if sys.argv[3:]:
    run()
    sys.exit()
try:
    child = subprocess.run([sys.executable, __file__, build, device, "child"], timeout={HANG_SECONDS:g})
    observed = f"exit status {{child.returncode}}"
    if child.returncode == 2:
        sys.exit(2)
except subprocess.TimeoutExpired:
    observed = "a hang"
expected = "exit status 0"
wrong = observed != expected"""
_KEPT_ROWS = 256
"""Of a weight. Fewer would take some backends to other kernels."""


def with_node_repro(run: Run, finding: Finding, saved: SavedNode, job: ReproJob) -> Run:
    if finding.op != f"ggml.{saved.node.op}" or not (
        saved.error.script_check or saved.node.result.data is None
    ):
        return run
    return with_bundle(run, finding, finding.op, (_draft(run, finding, case) for case in _cases(saved)), job)


def _cases(saved: SavedNode) -> Iterator[SavedNode]:
    """A product is first tried with only the rows of its weight that are near the worst value."""
    node, check = saved.node, saved.error.script_check
    prefix = "host(result).ravel()[["
    if node.op == "MUL_MAT" and check and check.observed.startswith(prefix):
        weight, rows = node.source(0), node.result.shape[-1]
        token, row = divmod(int(check.observed.removeprefix(prefix).removesuffix("]]")), rows)
        if rows > 2 * _KEPT_ROWS and math.prod(weight.shape[:2]) == 1 and weight.is_contiguous:
            first = min(row - row % _KEPT_ROWS, rows - _KEPT_ROWS)
            weight = weight.holding(weight.host().raw[:, :, first : first + _KEPT_ROWS])
            result = node.result.holding(node.result.host().raw[..., :_KEPT_ROWS])
            check = replace(check, observed=f"{prefix}{token * _KEPT_ROWS + row - first}]]")
            smaller = replace(node, sources=(weight, node.sources[1]), result=result)
            yield replace(saved, node=smaller, error=replace(saved.error, script_check=check))
    yield saved


def _draft(run: Run, finding: Finding, saved: SavedNode) -> Draft:
    node, check = saved.node, saved.error.script_check
    data: dict[str, Any] = {}

    def source_of(name: str, x: NodeTensor | None) -> str:
        if x is None:
            return "None"
        operand, values = operand_of(x), "None"
        if x.data is not None:
            data[name], values = x.data[: _span(x)], f'data["{name}"]'
        return f'Operand("{x.type}", {operand.ne}, {operand.nb}, {values}, "{operand.buffer}")'

    body, values, result = _IN_A_CHILD, "node.result()", node.result
    if check:
        values = (
            f"np.ndarray({result.shape}, np.{result.host().raw.dtype.name}, {values}, 0, {result.strides})"
        )
        if result.is_quantised:
            values = f'ggml.dequantised("{result.type}", node.result()).reshape({result.shape})'
        body = "\n".join(
            (
                "result, host = run(), np.asarray",
                f"observed, expected = np.ravel({check.observed}), np.array({literal(check.expected)})",
                f"wrong = not np.isclose(observed, expected, 0, {check.tolerance:.3g}, equal_nan=True).all()",
            )
        )
    problem = {"crash": "crashes", "timeout": "hangs"}.get(saved.error.code, "is wrong")
    types = " × ".join(x.type for x in node.sources[:2] if x)
    title = f"{node.op} ({types}) {problem} on {saved.device}"
    script = from_template(
        "node_repro.txt",
        title=title,
        build=repr(str(saved.library.parent)),
        device=repr(saved.device),
        sources="".join(f"        {source_of(f'src{n}', x)},\n" for n, x in enumerate(node.sources)),
        result=source_of("before", replace(node.result, data=node.before)),
        op=node.ggml_op,
        params=node.params.rstrip(b"\0").hex(),
        threads=run.settings.get("threads"),
        values=values,
        body=body,
    )
    runner = inspect.getsource(inspect.getmodule(type(operand_of(node.result))))  # type: ignore[arg-type]
    note = _NOTE if check else ""
    return Draft(
        title, finding.message, note, script, data, {"ggml.py": runner}, template="llama_cpp_issue.md"
    )


def _span(x: NodeTensor) -> int:
    """The number of bytes from the start of the tensor's first element to the end of its last."""
    raw = x.host().raw
    return int(np.dot(np.subtract(raw.shape, 1), raw.strides)) + raw.itemsize
