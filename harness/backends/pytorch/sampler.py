"""Picks a token on the device, with the ops that real samplers use."""

import torch
from torch import Tensor

from harness.core import Sampling
from harness.numerics import TokenIds


def penalised(logits: Tensor, sampling: Sampling, history: TokenIds) -> Tensor:
    scores, penalty = logits.float(), sampling.repetition_penalty
    if penalty == 1 or not len(history):
        return scores
    ids = torch.tensor(history).to(scores.device)
    old = scores.gather(0, ids)
    return scores.scatter(0, ids, torch.where(old > 0, old / penalty, old * penalty))


def choose(logits: Tensor, sampling: Sampling | None, history: TokenIds) -> int:
    if sampling is None:
        return int(torch.argmax(logits).cpu())
    scores = penalised(logits, sampling, history) / sampling.temperature

    if 0 < sampling.top_k < len(scores):
        ranked, ids = torch.topk(scores, sampling.top_k)
    else:
        ranked, ids = torch.sort(scores, descending=True)
    probabilities = torch.softmax(ranked, 0)
    if sampling.top_p < 1:
        ahead = torch.cumsum(probabilities, 0) - probabilities
        probabilities = probabilities.masked_fill(ahead >= sampling.top_p, 0)
    # The draw is over the whole vocabulary: some backends go wrong only on a long tail of zeros.
    return int(torch.multinomial(torch.zeros_like(scores).scatter(0, ids, probabilities), 1).cpu())
