"""RWKV-6 in torch."""

import torch
from torch import Tensor

from harness.backends.pytorch import stages, v5
from harness.backends.pytorch.stages import Projected, Recorded, Weights, keep, linear, low_rank

initial_state = v5.initial_state
step = v5.step
attend = v5.attend


def project(x: Tensor, last_x: Tensor, first: Tensor, heads: int, w: Weights, t: Recorded) -> Projected:
    x = stages.layer_norm("ln1", x, w, t)
    change = stages.shift("att.shift", x, last_x, t) - x
    down = low_rank("att.time_maa_w1", stages.mix_change("att.time_maa_x", x, change, w, t), w, t)
    down = keep("att.time_maa_w1.tanh", torch.tanh(down), t)
    offsets = torch.bmm(down.view(x.size(0), 5, -1).transpose(0, 1), w["att.time_maa_w2"])
    mixed: list[Tensor] = []
    for index, name in enumerate(["w", "k", "v", "r", "g"]):
        site = "att.time_maa_" + name
        amount = keep(site + ".amount", w[site] + keep("att.time_maa_w2." + name, offsets[index], t), t)
        mixed.append(keep(site, x + change * amount, t))
    xw, xk, xv, xr, xg = mixed

    r = linear("att.receptance", xr, w, t)
    k = linear("att.key", xk, w, t)
    v = linear("att.value", xv, w, t)
    gate = v5.silu_gate(xg, w, t)
    decay = keep("att.time_decay_w1.tanh", torch.tanh(low_rank("att.time_decay_w1", xw, w, t)), t)
    decay = w["att.time_decay"] + low_rank("att.time_decay_w2", decay, w, t).float()
    decay = keep("att.decay", torch.exp(-torch.exp(keep("att.time_decay", decay, t))), t)
    bonus = v5.per_position(w["att.time_faaaa"], x)
    return x[-1:], v5.step_inputs(r, k, v, decay, bonus, heads), [gate], first, t


def channel_mix(x: Tensor, last_x: Tensor, w: Weights, t: Recorded) -> tuple[Tensor, Tensor, Recorded]:
    normed = stages.layer_norm("ln2", x, w, t)
    change = stages.shift("ffn.shift", normed, last_x, t) - normed
    xk = stages.mix_change("ffn.time_maa_k", normed, change, w, t)
    xr = stages.mix_change("ffn.time_maa_r", normed, change, w, t)
    return keep("ffn.residual", x + stages.gated_feed_forward(xk, xr, w, t), t), normed[-1:], t
