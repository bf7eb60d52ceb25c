"""RWKV-5.0, 5.1 and 5.2 in OpenCL."""

import numpy as np

from harness.backends.opencl import v4
from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.plan import LaunchPlan
from reference import Floats

channel_mix = v4.channel_mix


def initial_state(width: int, head_size: int) -> Floats:
    return np.zeros(width * head_size, np.float32)


def time_mix(p: LaunchPlan, x: Buffer, last: Buffer, state: Buffer) -> Buffer:
    rkv = v4.project(p, x, last)
    gate = silu_gate(p, p.blend("att.time_mix_g", last, x)) if p.has("att.gate.weight") else None
    decay = p.elementwise("att.time_decay", "decay5", p.weight("att.time_decay"), 0)
    if p.has("att.time_faaaa"):
        bonus = p.weight("att.time_faaaa")
    else:
        bonus = p.elementwise("att.time_first", "exponential", p.weight("att.time_first"))
    return attend(p, state, rkv, gate, decay, bonus)


def silu_gate(p: LaunchPlan, x: Buffer) -> Buffer:
    return p.elementwise("att.gate.silu", "silu", p.linear("att.gate", x))


def attend(
    p: LaunchPlan, state: Buffer, rkv: list[Buffer], gate: Buffer | None, decay: Buffer, bonus: Buffer
) -> Buffer:
    wkv = p.scan("wkv5", state, p.head_size, *rkv, decay, bonus, decay.width == rkv[0].width)
    out = p.norm("att.ln_x", wkv, p.head_size, p.model.group_norm_eps)
    return p.linear("att.output", p.multiply("att.gated", gate, out) if gate else out)
