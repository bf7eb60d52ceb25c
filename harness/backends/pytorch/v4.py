"""RWKV-4 in torch."""

import torch
from torch import Tensor

from harness.backends.pytorch import stages
from harness.backends.pytorch.stages import Output, Projected, Recorded, Weights, keep, linear


def initial_state(width: int, heads: int) -> list[Tensor]:
    return [torch.zeros(width), torch.zeros(width), torch.full((width,), -1e30)]


def project_rkv(x: Tensor, last: Tensor, w: Weights, t: Recorded) -> tuple[Tensor, Tensor, Tensor]:
    r = linear("att.receptance", stages.mix("att.time_mix_r", x, last, w, t), w, t)
    k = linear("att.key", stages.mix("att.time_mix_k", x, last, w, t), w, t)
    return r, k, linear("att.value", stages.mix("att.time_mix_v", x, last, w, t), w, t)


def project(x: Tensor, last_x: Tensor, first: Tensor, heads: int, w: Weights, t: Recorded) -> Projected:
    x = stages.layer_norm("ln1", x, w, t)
    r, k, v = project_rkv(x, stages.shift("att.shift", x, last_x, t), w, t)
    gate = keep("att.receptance.sigmoid", torch.sigmoid(r), t)
    decay = keep("att.time_decay", torch.exp(w["att.time_decay"]).expand_as(k), t)
    return x[-1:], [k.float(), v.float(), decay, w["att.time_first"] + k.float()], [gate], first, t


def step(row: list[Tensor], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    k, v, decay, boosted = row
    aa, bb, pp = state
    top = torch.maximum(pp, boosted)
    past, now = torch.exp(pp - top), torch.exp(boosted - top)
    wkv = torch.addcmul(past * aa, now, v) / torch.addcmul(now, past, bb)
    aged = pp - decay
    top = torch.maximum(aged, k)
    past, now = torch.exp(aged - top), torch.exp(k - top)
    return wkv, [torch.addcmul(past * aa, now, v), torch.addcmul(now, past, bb), top]


def attend(
    x: Tensor, wkv: Tensor, saved: list[Tensor], heads: int, eps: float, w: Weights, t: Recorded
) -> Output:
    return stages.add_attention(x, keep("att.gated", saved[0] * keep("att.wkv", wkv.to(x.dtype), t), t), w, t)


def channel_mix(x: Tensor, last_x: Tensor, w: Weights, t: Recorded) -> tuple[Tensor, Tensor, Recorded]:
    normed = stages.layer_norm("ln2", x, w, t)
    last = stages.shift("ffn.shift", normed, last_x, t)
    xk = stages.mix("ffn.time_mix_k", normed, last, w, t)
    xr = stages.mix("ffn.time_mix_r", normed, last, w, t)
    return keep("ffn.residual", x + stages.gated_feed_forward(xk, xr, w, t), t), normed[-1:], t
