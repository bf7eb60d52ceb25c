"""RWKV-6 in OpenCL."""

from harness.backends.opencl import v4, v5
from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.plan import LaunchPlan

initial_state = v5.initial_state


def time_mix(p: LaunchPlan, x: Buffer, last: Buffer, state: Buffer) -> Buffer:
    down = p.linear("att.time_maa_w1", p.blend("att.time_maa_x", x, last))
    down = p.elementwise("att.time_maa_w1.tanh", "hyperbolic_tangent", down)
    mixed = {}
    for number, name in enumerate("wkvrg"):
        site = f"att.time_maa_{name}"
        offset = p.linear(f"att.time_maa_w2.{name}", down, start=number * down.width // 5)
        mixed[name] = p.blend(site, x, last, p.add(f"{site}.amount", p.weight(site), offset))

    rkv = [p.linear(f"att.{name}", mixed[name[0]]) for name in ("receptance", "key", "value")]
    gate = v5.silu_gate(p, mixed["g"])
    down = p.linear("att.time_decay_w1", mixed["w"])
    decay = p.linear("att.time_decay_w2", p.elementwise("att.time_decay_w1.tanh", "hyperbolic_tangent", down))
    decay = p.elementwise("att.time_decay", "add_wide", p.weight("att.time_decay"), decay)
    decay = p.elementwise("att.decay", "decay5", decay, decay.width)
    return v5.attend(p, state, rkv, gate, decay, p.weight("att.time_faaaa"))


def channel_mix(p: LaunchPlan, x: Buffer, last: Buffer) -> Buffer:
    return v4.gated_feed_forward(p, p.blend("ffn.time_maa_k", x, last), p.blend("ffn.time_maa_r", x, last))
