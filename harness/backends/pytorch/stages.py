"""The stages that all versions share.

A forward pass is a chain of stages. A stage is a pure function that TorchScript and `torch.compile` both
accept. It works for every layer, because the weights `w` are an argument. A version module adds `project`
(before the recurrence), `step` (one position of it), `attend` (after it) and `channel_mix`. A stage records
its sites in the trace `t`, unless that is None. It returns `t` last, because TorchScript works on a copy.
"""

from typing import Dict, List, Optional, Tuple  # noqa: UP035

import torch
import torch.nn.functional as F
from torch import Tensor

# TorchScript in torch 2.0 accepts a type alias only if it uses the names from `typing`.
Weights = Dict[str, Tensor]  # noqa: UP006
Recorded = Optional[Weights]  # noqa: UP045
Output = Tuple[Tensor, Recorded]  # noqa: UP006
Projected = Tuple[Tensor, List[Tensor], List[Tensor], Tensor, Recorded]  # noqa: UP006
"""The next token shift, the recurrence's inputs, what `attend` needs, the first layer's value, and `t`."""


def keep(site: str, value: Tensor, t: Recorded) -> Tensor:
    if t is not None:
        t[site] = value
    return value


def linear(site: str, x: Tensor, w: Weights, t: Recorded) -> Tensor:
    return keep(site, F.linear(x, w[site + ".weight"]), t)


def low_rank(site: str, x: Tensor, w: Weights, t: Recorded) -> Tensor:
    return keep(site, x @ w[site], t)


def layer_norm(site: str, x: Tensor, w: Weights, t: Recorded) -> Tensor:
    return keep(site, F.layer_norm(x, [x.size(1)], w[site + ".weight"], w[site + ".bias"], 1e-5), t)


def group_norm(x: Tensor, heads: int, eps: float, w: Weights) -> Tensor:
    # F.group_norm refuses one position with heads of size 1.
    return torch.group_norm(x, heads, w["att.ln_x.weight"], w["att.ln_x.bias"], eps)


def shift(site: str, x: Tensor, last_x: Tensor, t: Recorded) -> Tensor:
    return keep(site, last_x if x.size(0) == 1 else torch.cat([last_x, x[:-1]]), t)


def mix(site: str, x: Tensor, last: Tensor, w: Weights, t: Recorded) -> Tensor:
    """In RWKV-4 and 5, the weight is the share of the current token."""
    return keep(site, x * w[site] + last * (1 - w[site]), t)


def mix_change(site: str, x: Tensor, change: Tensor, w: Weights, t: Recorded) -> Tensor:
    """In RWKV-6 and 7, it is the share of the previous token. `change` is that token minus `x`."""
    return keep(site, x + change * w[site], t)


def feed_forward(x: Tensor, w: Weights, t: Recorded) -> Tensor:
    hidden = torch.relu(linear("ffn.key", x, w, t)) ** 2
    return linear("ffn.value", keep("ffn.key.relu2", hidden, t), w, t)


def gated_feed_forward(xk: Tensor, xr: Tensor, w: Weights, t: Recorded) -> Tensor:
    gate = keep("ffn.receptance.sigmoid", torch.sigmoid(linear("ffn.receptance", xr, w, t)), t)
    return keep("ffn.gated", gate * feed_forward(xk, w, t), t)


def add_attention(x: Tensor, attended: Tensor, w: Weights, t: Recorded) -> Output:
    return keep("att.residual", x + linear("att.output", attended, w, t), t), t


def embed(tokens: Tensor, w: Weights, t: Recorded) -> Output:
    return layer_norm("blocks.0.ln0", keep("emb", F.embedding(tokens, w["emb.weight"]), t), w, t), t


def head(x: Tensor, w: Weights, t: Recorded) -> Output:
    return linear("head", layer_norm("ln_out", x, w, t), w, t), t
