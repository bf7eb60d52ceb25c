"""RWKV-7 in a form that trains quickly on a CPU. Weights have BlinkDL's names."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from reference.model import GROUP_NORM_EPS
from reference.versions import full_layout

LAYERS = 4
WIDTH = 128
HEAD = 64
HEADS = WIDTH // HEAD
SIZES = {"vocab": 256, "width": WIDTH, "att": WIDTH, "ffn": 4 * WIDTH, "heads": HEADS, "head": HEAD}
SIZES |= {"w_rank": 24, "a_rank": 24, "v_rank": 16, "g_rank": 32}

CHUNK = 32
"""Decay over a chunk is at least exp(-0.61 × CHUNK), so dividing by it is safe in fp32."""

Weights = dict[str, Tensor]
State = list[tuple[Tensor, Tensor, Tensor]]
"""For each layer: the time mix's last input, S[batch, head, key, value] and the channel mix's last input."""


def initial_weights() -> Weights:
    layout = full_layout("7", LAYERS)
    return {
        name: _initial(name, [SIZES[axis] for axis in axes]).requires_grad_() for name, axes in layout.items()
    }


def _initial(name: str, shape: list[int]) -> Tensor:
    last = name.rsplit(".", 1)[1]
    if last == "w0":
        return torch.linspace(-5, 2, HEAD).repeat(HEADS)
    if last.startswith("x_"):
        return torch.linspace(0.9, 0.05, WIDTH)
    if len(shape) == 1:
        return torch.full(shape, {"weight": 1.0, "k_k": 0.85, "k_a": 1.0}.get(last, 0.0))
    small = name.endswith(("att.output.weight", "ffn.value.weight", "head.weight", "r_k", "w1", "a1", "v1"))
    return torch.randn(shape) * (0.1 if small else 0.7) / math.sqrt(shape[1 if last == "weight" else 0])


def empty_state(batch: int) -> State:
    last = torch.zeros(batch, 1, WIDTH)
    return [(last, torch.zeros(batch, HEADS, HEAD, HEAD), last)] * LAYERS


def forward(weights: Weights, tokens: Tensor, state: State) -> tuple[Tensor, State]:
    """`tokens` is (batch, positions), with at most one chunk or a whole number of them."""
    x = functional.embedding(tokens, _norm(weights, "blocks.0.ln0", weights["emb.weight"]))
    first_value = None
    following = []
    for layer, (att_last, memory, ffn_last) in enumerate(state):
        prefix = f"blocks.{layer}."
        p = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        a = _norm(p, "ln1", x)
        out, memory, first_value = _time_mix(p, a, _change(att_last, a), memory, first_value)
        x = x + out
        f = _norm(p, "ln2", x)
        hidden = torch.addcmul(f, _change(ffn_last, f), p["ffn.x_k"]) @ p["ffn.key.weight"].T
        x = x + (hidden.relu() * hidden) @ p["ffn.value.weight"].T
        following.append((a[:, -1:], memory, f[:, -1:]))
    return _norm(weights, "ln_out", x) @ weights["head.weight"].T, following


def _norm(p: Weights, name: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, [WIDTH], p[f"{name}.weight"], p[f"{name}.bias"])


def _change(last: Tensor, x: Tensor) -> Tensor:
    return torch.cat([last, x[:, :-1]], 1) - x


def _time_mix(
    p: Weights, x: Tensor, change: Tensor, memory: Tensor, first_value: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    def mixed(part: str, matrix: Tensor) -> Tensor:
        return torch.addcmul(x, change, p[f"att.x_{part}"]) @ matrix

    def rate(part: str, hidden: Tensor) -> Tensor:
        return torch.sigmoid(hidden @ p[f"att.{part}2"] + p[f"att.{part}0"])

    r, k, v = (mixed(name[0], p[f"att.{name}.weight"].T) for name in ("receptance", "key", "value"))
    log_decay = -math.exp(-0.5) * rate("w", mixed("w", p["att.w1"]).tanh())
    a = rate("a", mixed("a", p["att.a1"]))
    gate = mixed("g", p["att.g1"]).sigmoid() @ p["att.g2"]
    if first_value is None:
        first_value = v
    else:
        v = torch.lerp(v, first_value, rate("v", mixed("v", p["att.v1"])))
    kk = k * p["att.k_k"]
    k = k * torch.addcmul(1 - p["att.k_a"], a, p["att.k_a"])

    r, k, v, log_decay, kk, a = (t.unflatten(-1, (HEADS, HEAD)) for t in (r, k, v, log_decay, kk, a))
    kk = kk * ((kk * kk).sum(-1, keepdim=True) + 1e-24).rsqrt()
    out, memory = _recurrence(memory, r, k, v, log_decay, kk, a)
    out = functional.layer_norm(out, [HEAD], eps=GROUP_NORM_EPS).flatten(-2)
    bonus = ((r * k * p["att.r_k"]).sum(-1, keepdim=True) * v).flatten(-2)
    out = torch.addcmul(p["att.ln_x.bias"], out, p["att.ln_x.weight"]) + bonus
    return (out * gate) @ p["att.output.weight"].T, memory, first_value


def _recurrence(memory: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Runs a chunk at a time. Inputs and the output are (batch, positions, heads, head).

    Each position writes `v` under `k`, and erases under `kk * a` the value recalled under `kk`. That value
    depends on the chunk's earlier erasures, which makes a triangular system.
    """
    chunk = min(CHUNK, inputs[0].shape[1])
    r, k, v, log_decay, kk, a = (t.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4) for t in inputs)
    total = torch.ones(chunk, chunk).tril() @ log_decay
    decay, growth = total.exp(), (-total).exp()
    reads, recalls = decay * r, (total - log_decay).exp() * kk
    writes, erases = (growth * k).mT, (growth * kk * a).mT
    v = v.contiguous()
    per_chunk = (
        reads,
        recalls,
        erases,
        (recalls @ erases).tril(-1),
        (reads @ erases).tril(),
        (recalls @ writes).tril(-1) @ v,
        (reads @ writes).tril() @ v,
        writes @ v,
        decay[..., -1:, :].mT,
    )
    outputs = []
    for read, recall, erase, system, read_erased, recalled_new, read_new, written, kept in zip(
        *per_chunk, strict=True
    ):
        recalled = torch.linalg.solve_triangular(
            system, recall @ memory + recalled_new, upper=False, unitriangular=True
        )
        outputs.append((read @ memory + read_new - read_erased @ recalled).transpose(1, 2))
        memory = (memory + written - erase @ recalled) * kept
    return torch.cat(outputs, 1), memory
