"""RWKV-7 in OpenCL."""

from harness.backends.opencl import v4, v5
from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.plan import LaunchPlan

initial_state = v5.initial_state


def time_mix(p: LaunchPlan, x: Buffer, last: Buffer, state: Buffer) -> Buffer:
    mixed = {name: p.blend(f"att.x_{name}", x, last) for name in "rwkvag"}
    r, k, v = (p.linear(f"att.{name}", mixed[name[0]]) for name in ("receptance", "key", "value"))

    decay = p.elementwise("att.w1.tanh", "hyperbolic_tangent", p.linear("att.w1", mixed["w"]))
    decay = p.elementwise("att.w0", "add_wide", p.weight("att.w0"), p.linear("att.w2", decay))
    decay = p.elementwise("att.decay", "decay7", decay)
    a = _rate(p, "att.a", mixed["a"])
    gate = p.linear("att.g2", p.elementwise("att.g1.sigmoid", "sigmoid", p.linear("att.g1", mixed["g"])))

    size = p.head_size
    kk = p.multiply("att.k_k", p.weight("att.k_k"), k)
    kk = p.by_group("att.k_k.normalize", "unit_length", k.width, size, kk)
    k = p.elementwise("att.k_a", "replacement_key", k, a, p.weight("att.k_a"))
    if p.first_value is None:
        p.first_value = v
    else:
        v = p.blend("att.value.residual", v, p.first_value, _rate(p, "att.v", mixed["v"]))

    out = p.norm("att.ln_x", p.scan("wkv7", state, size, r, k, v, decay, kk, a), size, p.model.group_norm_eps)
    weight = p.by_group("att.r_k", "bonus_weight", r.width // size, size, r, k, p.weight("att.r_k"))
    out = p.elementwise("att.bonus", "add_bonus", out, weight, v, size)
    return p.linear("att.output", p.multiply("att.gated", gate, out))


def channel_mix(p: LaunchPlan, x: Buffer, last: Buffer) -> Buffer:
    return v4.feed_forward(p, p.blend("ffn.x_k", x, last))


def _rate(p: LaunchPlan, name: str, x: Buffer) -> Buffer:
    offset = p.linear(f"{name}2", p.linear(f"{name}1", x))
    return p.elementwise(f"{name}0.sigmoid", "sigmoid", p.add(f"{name}0", p.weight(f"{name}0"), offset))
