"""RWKV-5.0, 5.1 and 5.2 in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.pytorch import stages, v4
from harness.backends.pytorch.stages import Output, Projected, Recorded, Weights, keep, linear

channel_mix = v4.channel_mix


def initial_state(width: int, heads: int) -> list[Tensor]:
    return [torch.zeros(heads, width // heads, width // heads)]


def per_position(constant: Tensor, x: Tensor) -> Tensor:
    return constant.expand([x.size(0)] + list(constant.shape))  # noqa: RUF005 - TorchScript cannot unpack.


def silu_gate(x: Tensor, w: Weights, t: Recorded) -> Tensor:
    return keep("att.gate.silu", F.silu(linear("att.gate", x, w, t)), t)


def step_inputs(r: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, heads: int) -> list[Tensor]:
    rows = [part.float().reshape(r.size(0), heads, 1, -1) for part in [r, v]]
    return rows + [part.float().reshape(r.size(0), heads, -1, 1) for part in [k, decay, bonus]]


def project(x: Tensor, last_x: Tensor, first: Tensor, heads: int, w: Weights, t: Recorded) -> Projected:
    x = stages.layer_norm("ln1", x, w, t)
    last = stages.shift("att.shift", x, last_x, t)
    r, k, v = v4.project_rkv(x, last, w, t)
    gate: list[Tensor] = []
    if "att.gate.weight" in w:
        gate.append(silu_gate(stages.mix("att.time_mix_g", x, last, w, t), w, t))
    decay = keep("att.time_decay", per_position(torch.exp(-torch.exp(w["att.time_decay"])), x), t)
    if "att.time_faaaa" in w:
        bonus = per_position(w["att.time_faaaa"], x)
    else:
        bonus = keep("att.time_first", per_position(torch.exp(w["att.time_first"]), x), t)
    return x[-1:], step_inputs(r, k, v, decay, bonus, heads), gate, first, t


def step(row: list[Tensor], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    r, v, k, decay, bonus = row
    kv = k * v
    return (r @ (bonus * kv + state[0])).flatten(), [kv + decay * state[0]]


def attend(
    x: Tensor, wkv: Tensor, saved: list[Tensor], heads: int, eps: float, w: Weights, t: Recorded
) -> Output:
    out = keep("att.ln_x", stages.group_norm(keep("att.wkv", wkv, t), heads, eps, w).to(x.dtype), t)
    if len(saved) > 0:
        out = keep("att.gated", saved[0] * out, t)
    return stages.add_attention(x, out, w, t)
