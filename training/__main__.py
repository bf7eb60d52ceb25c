"""python -m training TEXT OUT.safetensors [--minutes M] [--polish-steps N]"""

import argparse
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from training.network import CHUNK, Weights, empty_state, forward, initial_weights
from training.repetition import repetition_loss

BATCH = 32
WINDOW = 96
RESTART_CHANCE = 0.2
"""Otherwise a row keeps its state and continues, so the model learns from both empty and old states."""

HELD_OUT_EVERY = 100
"""One paragraph in this many is kept for measuring the loss."""

MATRIX_RATE = 0.012
OTHER_RATE = 0.008
MOMENTUM = 0.92
WEIGHT_DECAY = 0.04
WARM_UP_STEPS = 30
COOLING_SHARE = 0.7

POLISH_RATE = 5e-4
POLISH_PROMPTS = 12
REPETITION_WEIGHT = 4.0


def read_text(path: Path) -> tuple[Tensor, Tensor]:
    """The training and held-out bytes: one paragraph per line, without headings or emphasis marks."""
    paragraphs = re.split(r"\n\s*\n", path.read_text(encoding="utf-8").replace("_", ""))
    lines = [" ".join(words) + "\n" for paragraph in paragraphs if len(words := paragraph.split()) > 3]
    held_out = lines[::HELD_OUT_EVERY]
    del lines[::HELD_OUT_EVERY]
    return torch.tensor(list("".join(lines).encode())), torch.tensor(list("".join(held_out).encode()))


def windows(text: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each row's next bytes, and whether they continue its previous ones. A row starts at a sentence."""
    stops = (text[:-2] == ord(".")) & (text[1:-1] <= ord(" "))
    sentences = stops.nonzero()[:, 0] + 2
    places, follows = torch.zeros(BATCH, dtype=torch.long), torch.zeros(BATCH, dtype=torch.bool)
    while True:
        places = torch.where(follows, places + WINDOW, sentences[torch.randint(len(sentences), [BATCH])])
        yield text[(places[:, None] + torch.arange(WINDOW + 1)) % len(text)], follows
        follows = torch.rand(BATCH) > RESTART_CHANCE


class Muon:
    """Momentum, with each matrix's step made nearly orthogonal. Matrices of one shape are batched."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self._groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            self._groups[matrix.shape].append(matrix)
        self._momenta = {shape: torch.zeros(len(group), *shape) for shape, group in self._groups.items()}

    def step(self, rate: float) -> None:
        for (rows, columns), group in self._groups.items():
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            x = gradients.lerp(self._momenta[group[0].shape].lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            x = functional.normalize(x.mT if rows > columns else x, dim=(1, 2))  # type: ignore[arg-type]
            for _ in range(5):  # Keller Jordan's coefficients for the Newton–Schulz iteration.
                gram = x @ x.mT
                x = torch.baddbmm(
                    x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
                )
            for matrix, change in zip(group, x.mT if rows > columns else x, strict=True):
                matrix.detach().mul_(1 - rate * WEIGHT_DECAY).sub_(
                    change, alpha=rate * max(1, rows / columns) ** 0.5
                )
                matrix.grad = None


def train(text: Tensor, seconds: float) -> Weights:
    weights = initial_weights()
    inner = [
        name for name, value in weights.items() if value.dim() == 2 and re.search(r"(att|ffn).*weight", name)
    ]
    muon = Muon([weights[name] for name in inner])
    adam = torch.optim.Adam(
        [value for name, value in weights.items() if name not in inner], betas=(0.9, 0.98)
    )
    state = empty_state(BATCH)
    start, losses = time.monotonic(), []
    for step, (tokens, follows) in enumerate(windows(text), 1):
        left = 1 - (time.monotonic() - start) / seconds
        if left <= 0:
            break
        kept = follows[:, None, None]
        state = [
            (att.detach() * kept, s.detach() * kept[..., None], ffn.detach() * kept) for att, s, ffn in state
        ]
        logits, state = forward(weights, tokens[:, :-1], state)
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        share = min(1, step / WARM_UP_STEPS, left / COOLING_SHARE)
        adam.param_groups[0]["lr"] = OTHER_RATE * share
        adam.step()
        adam.zero_grad()
        muon.step(MATRIX_RATE * share)
        losses.append(loss.item())
        if step % 50 == 0:
            print(
                f"step {step}, {time.monotonic() - start:.0f} s: loss {sum(losses[-50:]) / 50:.3f}",
                flush=True,
            )
    print(f"{len(losses)} steps, {len(losses) * BATCH * WINDOW:,} bytes, from a text of {len(text):,}")
    return weights


def polish(weights: Weights, text: Tensor, steps: int) -> Weights:
    """A short second stage, against repetition."""
    torch.manual_seed(0)
    weights = {name: value.detach().half().float().requires_grad_() for name, value in weights.items()}
    adam = torch.optim.Adam(weights.values(), betas=(0.8, 0.98))
    for step in range(steps):
        tokens, _ = next(windows(text))
        prompts, tokens = tokens[:POLISH_PROMPTS, :CHUNK], tokens[POLISH_PROMPTS:]
        logits, _ = forward(weights, tokens[:, :-1], empty_state(len(tokens)))
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        (loss + REPETITION_WEIGHT * repetition_loss(weights, prompts)).backward()
        adam.param_groups[0]["lr"] = POLISH_RATE * min((step + 1) / 5, 1 - step / steps)
        adam.step()
        adam.zero_grad()
    return weights


@torch.no_grad()
def measure(weights: Weights, text: Tensor) -> float:
    """The loss in nats per byte, on the text as one sequence."""
    length = (len(text) - 1) // WINDOW * WINDOW
    logits, _ = forward(weights, text[None, :length], empty_state(1))
    return functional.cross_entropy(logits[0], text[1 : length + 1]).item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description="Trains a byte-level RWKV-7.")
    parser.add_argument("text", type=Path, help="UTF-8 prose, with blank lines between paragraphs")
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    parser.add_argument("--minutes", type=float, default=28, help="how long to train (default: 28)")
    parser.add_argument("--polish-steps", type=int, default=80, help="steps against repetition (default: 80)")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    text, held_out = read_text(options.text)
    weights = polish(train(text, 60 * options.minutes), text, options.polish_steps)
    stored = {name: value.detach().half() for name, value in weights.items()}
    save_file(stored, str(options.out))
    loss = measure({name: value.float() for name, value in stored.items()}, held_out)
    print(f"Held-out loss, on {len(held_out):,} bytes: {loss:.3f} nats per byte")


if __name__ == "__main__":
    main()
