"""Teaches a small model not to loop when it writes greedily, by unlikelihood training."""

import re
from itertools import pairwise

import torch
from torch import Tensor

from training.network import CHUNK, Weights, empty_state, forward

WRITTEN = 4 * CHUNK


def repetition_loss(weights: Weights, prompts: Tensor) -> Tensor:
    """Generates from each prompt, and penalises each pair of words that the model repeats."""
    tokens = _greedy(weights, prompts)
    logits, _ = forward(weights, tokens, empty_state(len(tokens)))
    chances = logits[:, :-1].softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    repeats = torch.zeros_like(tokens, dtype=torch.bool)
    for row, text in enumerate(tokens.tolist()):
        repeats[row, _repeats(bytes(text))] = True
    repeats[:, : prompts.shape[1]] = False
    return -(1 - chances[repeats[:, 1:]]).clamp(min=1e-4).log().sum() / (len(tokens) * WRITTEN)


@torch.no_grad()
def _greedy(weights: Weights, prompts: Tensor) -> Tensor:
    parts, state = [prompts], empty_state(len(prompts))
    for _ in range(WRITTEN):
        logits, state = forward(weights, parts[-1], state)
        parts.append(logits[:, -1:].argmax(-1))
    return torch.cat(parts, 1)


def _repeats(text: bytes) -> list[int]:
    """The start of each repeated pair's second word. A penalty on later letters teaches misspelling."""
    pairs, places = set(), []
    for first, second in pairwise(re.finditer(rb"[A-Za-z']+", text)):
        if (first[0], second[0]) in pairs:
            places.append(second.start())
        pairs.add((first[0], second[0]))
    return places
