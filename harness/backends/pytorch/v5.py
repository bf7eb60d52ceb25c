"""RWKV-5.0, 5.1 and 5.2 in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.pytorch import v4
from harness.backends.pytorch.stages import (
    Passed,
    Projected,
    Recorded,
    Weights,
    add_attention,
    blend,
    group_norm,
    keep,
    layer_norm,
    linear,
    shift,
)

channel_mix = v4.channel_mix


def initial_state(width: int, heads: int) -> list[Tensor]:
    return [torch.zeros(heads, width // heads, width // heads)]


def each_position(constant: Tensor, x: Tensor) -> Tensor:
    return constant.expand([x.size(0)] + list(constant.shape))  # noqa: RUF005 - TorchScript has no *.


def silu_gate(x: Tensor, w: Weights, t: Recorded) -> Tensor:
    return keep("att.gate.silu", F.silu(linear("att.gate", x, w, t)), t)


def recurrence_inputs(
    r: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, heads: int
) -> list[Tensor]:
    rows = [part.float().reshape(r.size(0), heads, 1, -1) for part in [r, v]]
    return rows + [part.float().reshape(r.size(0), heads, -1, 1) for part in [k, decay, bonus]]


def project(x: Tensor, carried: Tensor, first: Tensor, heads: int, w: Weights, t: Recorded) -> Projected:
    x = layer_norm("ln1", x, w, t)
    last = shift("att.shift", x, carried, t)
    r = linear("att.receptance", blend("att.time_mix_r", x, last, w, t), w, t)
    k = linear("att.key", blend("att.time_mix_k", x, last, w, t), w, t)
    v = linear("att.value", blend("att.time_mix_v", x, last, w, t), w, t)
    gate: list[Tensor] = []
    if "att.gate.weight" in w:
        gate.append(silu_gate(blend("att.time_mix_g", x, last, w, t), w, t))
    decay = keep("att.time_decay", each_position(torch.exp(-torch.exp(w["att.time_decay"])), x), t)
    if "att.time_faaaa" in w:
        bonus = each_position(w["att.time_faaaa"], x)
    else:
        bonus = keep("att.time_first", each_position(torch.exp(w["att.time_first"]), x), t)
    return x[-1:], recurrence_inputs(r, k, v, decay, bonus, heads), gate, first, t


def step(row: list[Tensor], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    r, v, k, decay, bonus = row
    learned = k * v
    return (r @ (bonus * learned + state[0])).flatten(), [learned + decay * state[0]]


def attend(
    x: Tensor, wkv: Tensor, kept: list[Tensor], heads: int, eps: float, w: Weights, t: Recorded
) -> Passed:
    out = keep("att.ln_x", group_norm(keep("att.wkv", wkv, t), heads, eps, w).to(x.dtype), t)
    if len(kept) > 0:
        out = keep("att.gated", kept[0] * out, t)
    return add_attention(x, out, w, t)
