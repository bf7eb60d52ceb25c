"""The repro for an OpenCL finding: the one launch that went wrong, on its real buffers. It is not shrunk."""

import contextlib
import string
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.backends import Candidate, EngineCall, EnginePool, Host, SavedLaunch
from harness.core import EngineFailure, Finding, Run
from harness.repro.bundle import Draft, ReproJob, with_bundle
from harness.repro.script import EXPECTED_LABEL, literal

_TRUTH = "The expected value is from Crosscheck's NumPy reference, in fp64, on this launch's own inputs."
_READERS = {
    "fp32": "bits.view(np.float32)",
    "fp16": "bits.view(np.float16)",
    "bf16": "(bits.astype(np.uint32) << 16).view(np.float32)",
}


def explain(
    run: Run,
    finding: Finding,
    candidate: Candidate,
    steps: Sequence[EngineCall],
    timeout: float,
    job: ReproJob,
) -> Run:
    if finding.kind == "build_error":
        source = (job.folder / finding.files[-1]).read_text(encoding="utf-8")
        title, truth, data, op = "The kernels do not build", "", {}, "clBuildProgram"
        body = 'expected = "a program"\nwrong = observed != expected'
    elif finding.site and (launched := _capture(finding, candidate, steps, timeout, job)):
        source, truth, op = (
            launched.source,
            _TRUTH if finding.expected is not None else "",
            launched.launches[0][0],
        )
        title, data, body = f"The kernel {op} is wrong", launched.buffers, _launching(launched, finding)
    else:
        return run
    template = string.Template(Path(__file__).with_name("kernel_repro.txt").read_text(encoding="utf-8"))
    options = source.partition("\n")[0].removeprefix("// Options: ")
    script = template.substitute(
        title=title,
        device=repr(run.device_name),
        options=repr(options),
        body=body,
        expected_label=EXPECTED_LABEL,
    )
    draft = Draft(
        f"{title} on {run.device_name}", finding.message, truth, script, data, {"kernels.cl": source}
    )
    # A planted fault is in the saved source already.
    return with_bundle(run, finding, op, [draft], replace(job, plant=None))


def _capture(
    finding: Finding, candidate: Candidate, steps: Sequence[EngineCall], timeout: float, job: ReproJob
) -> SavedLaunch | None:
    assert job.model and finding.site and finding.position is not None  # noqa: PT018
    with (
        contextlib.closing(EnginePool(timeout, reuse=True)) as pool,
        contextlib.suppress(EngineFailure),
        pool.worker(candidate.engine) as worker,
    ):
        host = worker.host()
        if not host.start(candidate).available:
            return None
        host.load(*job.model, job.plant)
        row = finding.position
        for stream, tokens, _ in (
            call.args for call in steps if call.method is Host.forward and call.args[2]
        ):
            if row < len(tokens):
                return host.launch_of(stream, tokens, finding.site, row)
            host.forward(stream, tokens, True)
            row -= len(tokens)
    return None


def _launching(launched: SavedLaunch, finding: Finding) -> str:
    def written(argument: Any) -> str:
        if isinstance(argument, str):
            return f'inner["{argument}"]'
        return f"np.float32({argument})" if isinstance(argument, float) else f"np.int32({int(argument)})"

    output, guard = launched.output, launched.guard
    lines = [
        f'data = np.load(folder / "data.npz")  # Each buffer lies between guards of {guard} bytes.',
        "flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR",
        "whole = {name: cl.Buffer(context, flags, hostbuf=data[name]) for name in data}",
        f"inner = {{name: b.get_sub_region({guard}, b.size - {2 * guard}) for name, b in whole.items()}}",
        *(
            f'cl.Kernel(program, "{name}")(queue, {grid}, {group}, {", ".join(map(written, arguments))})'
            for name, grid, group, arguments in launched.launches
        ),
        f'bits = np.empty_like(data["{output}"])',
        f'cl.enqueue_copy(queue, bits, whole["{output}"])',
    ]
    edge = guard // launched.buffers[output].itemsize
    if finding.expected is None:
        lines += [
            f'written = bits != data["{output}"]',
            f"inside = slice({edge}, len(bits) - {edge})",
            "stray, unwritten = written.sum() - written[inside].sum(), (~written[inside]).sum()",
            'observed = f"{stray} stray writes, {unwritten} unwritten"',
            'expected = "0 stray writes, 0 unwritten"',
            "wrong = observed != expected",
        ]
    else:
        index = edge + launched.start + (finding.element or 0)
        lines += [
            f"observed = float({_READERS[launched.stored]}[{index}])",
            f"expected = {literal(np.float64(finding.expected))}",
            f"wrong = not abs(observed - expected) <= {finding.tolerance or 1 + abs(finding.expected)}",
        ]
    return "\n".join(lines)
