"""What does `watch` report for real models, and what does it cost?

Runs transformers' `generate` on distilgpt2 and a ResNet-50 from the Hugging Face hub, plain and watched.

    python benchmarks/watch_models.py [DEVICE]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

import harness

REPEATS = 3
NEW_TOKENS = 32
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def timed(work: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    torch.manual_seed(0)
    start = time.perf_counter()
    result = work().cpu()
    return time.perf_counter() - start, result


def compare(name: str, work: Callable[[], torch.Tensor]) -> None:
    timed(work)
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(REPEATS):
            plain_seconds, plain = timed(work)
            with harness.watch(folder, repro=False):
                seconds, watched = timed(work)
            ratios.append(seconds / plain_seconds)
        runs = harness.load_results(folder).runs
    ops = [op for run in runs for op in run.ops]
    calls, checked = sum(op.cases for op in ops), sum(op.cases for op in ops if op.status != "unchecked")
    print(
        f"{name}: {checked:,} of {calls:,} calls checked, {sum(len(run.findings) for run in runs)} findings, "
        f"{'the same' if torch.equal(plain, watched) else 'A DIFFERENT'} result, "
        f"{statistics.median(ratios):.1f} × the time of {plain_seconds:.2f} s",
        *(f"\n  {op.op}: {op.detail}" for op in ops if op.status == "unchecked"),
        flush=True,
    )


def main(device: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    prompt = tokenizer("The rain had stopped, and", return_tensors="pt").to(device)
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    for dtype in DTYPES:
        gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device, dtype)
        settings = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "top_p": 0.9, "pad_token_id": 0}
        compare(f"distilgpt2 {dtype}", lambda gpt=gpt, settings=settings: gpt.generate(**prompt, **settings))
    for dtype in DTYPES:
        net = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").to(
            device, dtype
        )
        with torch.inference_mode():
            compare(f"ResNet-50 {dtype}", lambda net=net, dtype=dtype: net(image.to(device, dtype)).logits)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
