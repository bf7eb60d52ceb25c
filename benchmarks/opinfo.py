"""How many ATen ops does the judge check, and where does it raise an alarm on stock torch?

Runs every sample of PyTorch's OpInfo database forward and backward, under the dispatch mode of `watch`. With
`--gain`, each op's first result is scaled, to count how often that is caught. It needs `expecttest`.

    python benchmarks/opinfo.py [--device D] [--dtype T]... [--op REGEX] [--samples N] [--shard I/N] [--out F]
    python benchmarks/opinfo.py --merge F...
"""

import argparse
import contextlib
import json
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch

from harness import capture
from harness.faults.base import Intercepting
from harness.ops.calls import tiles, tolerances

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MORE_DTYPES = {
    "fp64": torch.float64,
    "int64": torch.int64,
    "uint8": torch.uint8,
    "bool": torch.bool,
    "complex64": torch.complex64,
}
NO_ALARM = ("right", "overflow", "nan_in_fp64_too")


def with_gain(gain, changed):
    def scaled(op, *args, **kwargs):
        result = op(*args, **kwargs)
        first = next(iter(capture.tensors_in(result)), None)
        skipped = (
            op.is_view
            or torch.Tag.nondeterministic_seeded in op.tags
            or re.search("empty|unsafe_|zerotensor", str(op))
        )
        if first is not None and first.is_floating_point() and first.layout == torch.strided and not skipped:
            before = first.clone()
            changed.append(bool((first.mul_(gain) - before).nan_to_num(0, 0, 0).any()))
        return result

    return Intercepting(scaled)


def call(op, sample):
    results = capture.tensors_in(op(sample.input, *sample.args, **sample.kwargs))
    if outputs := [y for y in results if y.requires_grad and y.layout == torch.strided]:
        torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])


def spread_out(sample, decades):
    """Multiplies each input element by a random power of ten, as real activations differ in size."""
    for x in capture.tensors_in([sample.input, sample.args]):
        if x.is_floating_point() and x.layout == torch.strided:
            with contextlib.suppress(RuntimeError):  # An expanded tensor cannot be written to.
                x.data.mul_(10 ** (decades * (torch.rand(x.shape, device=x.device) * 4 / 3 - 1)))


def sweep(options):
    from torch.testing._internal.common_methods_invocations import op_db

    counts, examples, changed = Counter(), {}, []

    def record(verdict, _):
        was_changed, changed[:] = any(changed), []
        if options.gain and not was_changed:
            return
        outcome = verdict.not_checked or (verdict.wrong.code if verdict.wrong else "right")
        key = f"{verdict.op} {verdict.dtype or '-'} {'unchecked:' if verdict.not_checked else ''}{outcome}"
        counts[key] += 1
        if outcome not in NO_ALARM:
            size = f" [{verdict.wrong.own_error:.1f}]" if verdict.wrong and verdict.wrong.own_error else ""
            examples.setdefault(
                key, f"{name} #{number}{size} {verdict.wrong.detail if verdict.wrong else ''}"
            )

    shard, shards = map(int, options.shard.split("/"))
    for op in op_db[shard::shards]:
        if (
            not re.search(options.op, name := f"{op.name}.{op.variant_test_name}".rstrip("."))
            or "jiterator" in name
        ):
            continue
        for dtype in map((DTYPES | MORE_DTYPES).get, options.dtype or DTYPES):
            if dtype not in op.supported_dtypes(options.device):
                continue
            torch.manual_seed(options.seed)
            grad = op.supports_autograd and dtype in op.supported_backward_dtypes(options.device)
            samples = list(
                enumerate(op.sample_inputs(options.device, dtype, requires_grad=grad, set_seed=False))
            )
            for _, sample in samples if options.spread else ():
                spread_out(sample, options.spread)
            with (
                with_gain(options.gain, changed) if options.gain else contextlib.nullcontext(),
                capture.watching(record),
            ):
                for number, sample in samples[:: -max(1, len(samples) // options.samples)]:  # noqa: B007
                    with contextlib.suppress(Exception):  # The mode has recorded it.
                        call(op, sample)
        if options.out:
            Path(options.out).write_text(json.dumps([counts, examples]))
    return counts, examples


def report(counts, examples):
    by_op = defaultdict(Counter)
    for key, count in sorted(counts.items()):
        op, _, outcome = key.rsplit(" ", 2)
        if outcome != "unchecked:invalid_call":
            by_op[op][outcome] += count
            if outcome not in NO_ALARM:
                print(f"{key} × {count}: {examples[key]}")
    checked = [
        op for op, outcomes in by_op.items() if not any("unchecked" in outcome for outcome in outcomes)
    ]
    totals = sum(by_op.values(), Counter())
    print(
        f"\n{len(checked)} of {len(by_op)} ATen ops had every call checked ({len(checked) / len(by_op):.1%})."
    )
    print(f"{totals.total():,} calls: {dict(totals.most_common())}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", action="append", choices=DTYPES | MORE_DTYPES)
    parser.add_argument("--op", default="")
    parser.add_argument("--samples", type=int, default=10**6, help="about how many of each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gain", type=float)
    parser.add_argument("--spread", type=float, help="with 3, inputs are scaled by 0.001 to 10")
    parser.add_argument("--tile", type=int, help="a small tile size, to test the paths of large calls")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--out")
    parser.add_argument("--merge", nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.tile:
        tiles.TILE_ELEMENTS, tolerances._FEWEST_TO_SELECT = options.tile, 0
    if not options.merge:
        return report(*sweep(options))
    counts, examples = Counter(), {}
    for file in options.merge:
        more_counts, more_examples = json.loads(Path(file).read_text())
        counts, examples = counts + Counter(more_counts), more_examples | examples
    return report(counts, examples)


if __name__ == "__main__":
    main()
