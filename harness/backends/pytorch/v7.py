"""RWKV-7 in torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.pytorch import stages, v5
from harness.backends.pytorch.stages import Output, Projected, Recorded, Weights, keep, linear, low_rank

initial_state = v5.initial_state


def rate(name: str, x: Tensor, w: Weights, t: Recorded) -> Tensor:
    total = keep(name + "0", w[name + "0"] + low_rank(name + "2", low_rank(name + "1", x, w, t), w, t), t)
    return keep(name + "0.sigmoid", torch.sigmoid(total), t)


def project(x: Tensor, last_x: Tensor, first: Tensor, heads: int, w: Weights, t: Recorded) -> Projected:
    x = stages.layer_norm("ln1", x, w, t)
    change = stages.shift("att.shift", x, last_x, t) - x
    sites = ["att.x_r", "att.x_w", "att.x_k", "att.x_v", "att.x_a", "att.x_g"]
    mixed = (x + change * torch.stack([w[site] for site in sites]).unsqueeze(1)).unbind()
    xr, xw, xk, xv, xa, xg = [keep(sites[index], mixed[index], t) for index in range(6)]
    r = linear("att.receptance", xr, w, t)
    k = linear("att.key", xk, w, t)
    v = linear("att.value", xv, w, t)

    decay = keep("att.w1.tanh", torch.tanh(low_rank("att.w1", xw, w, t)), t)
    decay = keep("att.w0", w["att.w0"] + low_rank("att.w2", decay, w, t).float(), t)
    decay = keep("att.decay", torch.exp(torch.sigmoid(decay) * -math.exp(-0.5)), t)
    a = rate("att.a", xa, w, t)
    gate = low_rank("att.g2", keep("att.g1.sigmoid", torch.sigmoid(low_rank("att.g1", xg, w, t)), t), w, t)

    # In fp16, normalize's eps rounds to zero and a zero key would give NaN.
    kk = keep("att.k_k", k * w["att.k_k"], t).float().view(x.size(0), heads, -1)
    kk = keep("att.k_k.normalize", F.normalize(kk, p=2.0, dim=-1).flatten(1).to(x.dtype), t)
    k = keep("att.k_a", k * (1 + (a - 1) * w["att.k_a"]), t)
    if "att.v0" in w:
        v = keep("att.value.residual", v + (first - v) * rate("att.v", xv, w, t), t)
    else:
        first = v

    columns = [part.float().reshape(x.size(0), heads, -1, 1) for part in [r, v, kk]]
    rows = [part.float().reshape(x.size(0), heads, 1, -1) for part in [k, decay, kk.float() * a.float()]]
    return x[-1:], columns + rows, [gate, r, k, v], first, t


def step(row: list[Tensor], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    r, v, kk, k, decay, removal = row
    decayed = torch.addcmul(state[0] * decay, torch.bmm(state[0], kk), removal, value=-1)
    updated = torch.addcmul(decayed, v, k)
    return torch.bmm(updated, r).flatten(), [updated]


def attend(
    x: Tensor, wkv: Tensor, saved: list[Tensor], heads: int, eps: float, w: Weights, t: Recorded
) -> Output:
    gate, r, k, v = saved
    out = keep("att.ln_x", stages.group_norm(keep("att.wkv", wkv.to(x.dtype), t), heads, eps, w), t)
    weight = keep("att.r_k", ((r * k).view(x.size(0), heads, -1) * w["att.r_k"]).sum(-1), t)
    out = keep("att.bonus", out + (weight.unsqueeze(-1) * v.view(x.size(0), heads, -1)).flatten(1), t)
    return stages.add_attention(x, keep("att.gated", gate * out, t), w, t)


def channel_mix(x: Tensor, last_x: Tensor, w: Weights, t: Recorded) -> tuple[Tensor, Tensor, Recorded]:
    normed = stages.layer_norm("ln2", x, w, t)
    change = stages.shift("ffn.shift", normed, last_x, t) - normed
    out = stages.feed_forward(stages.mix_change("ffn.x_k", normed, change, w, t), w, t)
    return keep("ffn.residual", x + out, t), normed[-1:], t
