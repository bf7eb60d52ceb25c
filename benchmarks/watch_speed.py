"""What does `watch` cost? Plain and watched rounds take turns, and each ratio compares their medians.

python benchmarks/watch_speed.py [whisper] [sampled] [growth]

A watched round lasts until its last call has been checked. Loading and writing the report are left out.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers
from measuring import COMMAND, measure
from torch import nn
from watch_models import whisper as load_whisper

import crosscheck
import harness
from harness.watch.session import Session

ROUNDS = 5
TIME_BUDGET = 0.05


def generating():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The rain had stopped, and", return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return lambda: model.generate(**prompt, max_new_tokens=32, min_new_tokens=32, do_sample=False)


def training(steps):
    """A transformer of 10.5M parameters, with AdamW, on batches of 8 × 128 tokens."""
    vocab, width = 4096, 384
    layer = nn.TransformerEncoderLayer(width, 6, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(layer, 4, nn.LayerNorm(width), enable_nested_tensor=False)
    embed, head = nn.Embedding(vocab, width), nn.Linear(width, vocab)
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, blocks, head]).parameters(), 3e-4)
    mask = nn.Transformer.generate_square_subsequent_mask(128)

    def train():
        for _ in range(steps):
            tokens = torch.randint(vocab, (8, 129))
            logits = head(blocks(embed(tokens[:, :-1]), mask, is_causal=True))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizer.step()

    return train


def fine_tuning():
    """One step of GPT-2 on 1,024 tokens, with the optimizer that transformers' `Trainer` uses."""
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        tokens = torch.randint(model.config.vocab_size, (1, 1024))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def seconds_of(work):
    torch.manual_seed(0)  # Whisper's random audio decides how many tokens it generates.
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def watched_seconds(work, out=None, **options):
    """Also returns the runs."""
    seconds, watching = [], Session.watching
    torch.manual_seed(0)

    @contextlib.contextmanager
    def timed(session):
        start = time.perf_counter()
        with watching(session):
            yield
        seconds.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Session, "watching", timed):
        with crosscheck.watch(out or folder, repro=False, **options):
            work()
        return seconds[0], harness.load_results(out or folder).runs


def compare(title, work, count=ROUNDS):
    rounds = [(seconds_of(work), *watched_seconds(work)) for _ in range(count)]
    show(title, *(statistics.median(each[side] for each in rounds) for side in (0, 1)), *rounds[-1][2])


def sampled():
    """One round, as it is long. Half of the plain steps come before it, and half after."""
    before = seconds_of(training(250))
    watched, (run,) = watched_seconds(training(500), time_budget=TIME_BUDGET)
    show("500 training steps, sampled", before + seconds_of(training(250)), watched, run)


def show(title, plain, watched, run):
    calls = sum(row.cases for row in run.ops)
    print(
        f"{title}: {watched:.2f} s, {watched / plain:.2f} × the plain {plain:.2f} s. {run.verdict}, with "
        f"{calls - run.calls_left_out:,} of {calls:,} calls checked and {len(run.findings)} findings",
        flush=True,
    )


def warm(work):
    work()
    return work


def growth():
    script = Path(tempfile.mkdtemp(), "script.py")
    script.write_text(
        "import sys, torch\n"
        "layers = torch.nn.Sequential(*[torch.nn.Linear(512, 512), torch.nn.Tanh()] * 4)\n"
        "with torch.no_grad():\n"
        "    for _ in range(int(sys.argv[1])):\n"
        "        layers(torch.randn(1, 512))\n"
    )
    for steps in (0, 3_000, 30_000):
        done = measure([*COMMAND, "watch", "--out", script.parent / str(steps), script, steps], memory=True)
        print(f"{steps:,} steps: {done.seconds:.1f} s, {done.anonymous_bytes / 1e9:.2f} GB", flush=True)


PARTS = {
    "whisper": lambda: compare("whisper-tiny", warm(load_whisper("cpu", torch.float32))),
    "sampled": sampled,
    "growth": growth,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
