"""How fast does the OpenCL engine decode, beside the `rwkv` package on the same processor?

The two take turns, so that a noisy machine slows both. Every timed OpenCL call's logits are judged.

    python benchmarks/opencl_speed.py MODEL [DEVICE...]
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch

import reference
from harness._checks.logits import LogitJudge, distances
from harness._engines.base import Candidate
from harness._engines.opencl.engine import OpenCLEngine
from reference._model import Model

ROUNDS, TOKENS = 9, 12
SETTLE_SECONDS = 0.25
"""Idle worker threads spin for a while, which would slow whoever runs next."""


def load_peer(model: Model, dtype: str) -> Any:
    os.environ["RWKV_V7_ON"] = str(int(model.version == "7"))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        from rwkv.model import RWKV

        weights = {name: torch.tensor(tensor.read()) for name, tensor in model._tensors.items()}
        torch.save(weights, f"{folder}/model.pth")
        return RWKV(f"{folder}/model", f"cpu {dtype}")


def compare(model: Model, peer: Any, device: str, dtype: str) -> None:
    engine = OpenCLEngine()
    about = engine.start(Candidate(device, dtype, engine="opencl"))
    judge = LogitJudge(model, engine.load(model))
    rounds = np.random.default_rng(0).integers(model.vocab, size=(ROUNDS + 1, TOKENS)).tolist()
    outputs, theirs, state = [], [], None
    for tokens in rounds:
        time.sleep(SETTLE_SECONDS)
        outputs.append(engine.time("timed", [[token] for token in tokens]))
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        for token in tokens:
            _, state = peer.forward([token], state)
        theirs.append(TOKENS / (time.perf_counter() - start))

    size = sum(each.size for name, each in model._tensors.items() if name != "emb.weight")
    size *= 4 if dtype == "fp32" else 2
    ceiling = max(engine.ceilings(size).bytes_per_second for _ in range(3)) / size
    exact, _ = judge.advance([token for tokens in rounds for token in tokens], outputs[0].shortcuts)
    judge.record("Timed run", distances(np.concatenate([each.logits for each in outputs]), exact))
    # The first round is the warm-up.
    ours, peers = (
        statistics.median(TOKENS / each.seconds for each in outputs[1:]),
        statistics.median(theirs[1:]),
    )
    print(
        f"{about.platform} {about.driver}, {dtype} {engine.flags()['half'] or ''}: {ours:.1f} tokens/s, "
        f"{ours / peers:.2f} × the package's {peers:.1f}, {ours / ceiling:.0%} of the ceiling; "
        f"logits {'right' if judge.judge('Timed run').right else 'NOT RIGHT'}",
        flush=True,
    )


if __name__ == "__main__":
    subject = reference.load(sys.argv[1])
    for each_dtype in ("fp32", "fp16"):
        package = load_peer(subject, each_dtype)
        for each_device in sys.argv[2:] or ["opencl"]:
            compare(subject, package, each_device, each_dtype)
