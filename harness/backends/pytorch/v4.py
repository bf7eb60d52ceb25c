"""RWKV-4 in torch."""

import torch
from torch import Tensor

from harness.backends.pytorch.stages import (
    Passed,
    Projected,
    Recorded,
    Weights,
    add_attention,
    blend,
    gated_feed_forward,
    keep,
    layer_norm,
    linear,
    shift,
)


def initial_state(width: int, heads: int) -> list[Tensor]:
    return [torch.zeros(width), torch.zeros(width), torch.full((width,), -1e30)]


def project(x: Tensor, carried: Tensor, first: Tensor, heads: int, w: Weights, t: Recorded) -> Projected:
    x = layer_norm("ln1", x, w, t)
    last = shift("att.shift", x, carried, t)
    r = linear("att.receptance", blend("att.time_mix_r", x, last, w, t), w, t)
    k = linear("att.key", blend("att.time_mix_k", x, last, w, t), w, t)
    v = linear("att.value", blend("att.time_mix_v", x, last, w, t), w, t)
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
    x: Tensor, wkv: Tensor, kept: list[Tensor], heads: int, eps: float, w: Weights, t: Recorded
) -> Passed:
    return add_attention(x, keep("att.gated", kept[0] * keep("att.wkv", wkv.to(x.dtype), t), t), w, t)


def channel_mix(x: Tensor, carried: Tensor, w: Weights, t: Recorded) -> tuple[Tensor, Tensor, Recorded]:
    normed = layer_norm("ln2", x, w, t)
    last = shift("ffn.shift", normed, carried, t)
    xk = blend("ffn.time_mix_k", normed, last, w, t)
    xr = blend("ffn.time_mix_r", normed, last, w, t)
    return keep("ffn.residual", x + gated_feed_forward(xk, xr, w, t), t), normed[-1:], t
