"""RWKV-4 in OpenCL."""

import numpy as np

from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.plan import LaunchPlan
from reference import Floats


def initial_state(width: int, head_size: int) -> Floats:
    return np.repeat(np.array([0, 0, -1e30], np.float32), width)


def project(p: LaunchPlan, x: Buffer, last: Buffer) -> list[Buffer]:
    names = ("receptance", "key", "value")
    return [p.linear(f"att.{name}", p.blend(f"att.time_mix_{name[0]}", last, x)) for name in names]


def time_mix(p: LaunchPlan, x: Buffer, last: Buffer, state: Buffer) -> Buffer:
    r, k, v = project(p, x, last)
    gate = p.elementwise("att.receptance.sigmoid", "sigmoid", r)
    decay = p.elementwise("att.time_decay", "exponential", p.weight("att.time_decay"))
    wkv = p.scan("wkv4", state, k, v, decay, p.weight("att.time_first"))
    return p.linear("att.output", p.multiply("att.gated", gate, wkv))


def channel_mix(p: LaunchPlan, x: Buffer, last: Buffer) -> Buffer:
    return gated_feed_forward(p, p.blend("ffn.time_mix_k", last, x), p.blend("ffn.time_mix_r", last, x))


def feed_forward(p: LaunchPlan, x: Buffer) -> Buffer:
    return p.linear("ffn.value", p.elementwise("ffn.key.relu2", "squared_relu", p.linear("ffn.key", x)))


def gated_feed_forward(p: LaunchPlan, xk: Buffer, xr: Buffer) -> Buffer:
    gate = p.elementwise("ffn.receptance.sigmoid", "sigmoid", p.linear("ffn.receptance", xr))
    return p.multiply("ffn.gated", gate, feed_forward(p, xk))
