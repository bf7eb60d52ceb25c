"""RWKV-4: the output is an average of past values, weighted by exp(key) and by age."""

from collections.abc import Collection, Mapping

import numpy as np

from reference import ops
from reference.shapes import Layout, named
from reference.steps import Recurrence, Steps
from reference.tensors import Array


def time_mix(s: Steps, x: Array, last: Array, state: Array) -> tuple[Array, Array]:
    r = s.linear("att.receptance", s.mix("att.time_mix_r", last, x))
    k = s.linear("att.key", s.mix("att.time_mix_k", last, x))
    v = s.linear("att.value", s.mix("att.time_mix_v", last, x))
    gate = s("att.receptance.sigmoid", ops.sigmoid, r)
    w = s("att.time_decay", ops.exp, s.repeated("att.time_decay", len(x)))
    wkv, state = s.scan(WKV, state, k, v, w, s.repeated("att.time_first", len(x)))
    return s.linear("att.output", s("att.gated", ops.multiply, gate, wkv)), state


def channel_mix(s: Steps, x: Array, last: Array) -> Array:
    return gated_ffn(s, s.mix("ffn.time_mix_k", last, x), s.mix("ffn.time_mix_r", last, x))


def ffn(s: Steps, xk: Array) -> Array:
    return s.linear("ffn.value", s("ffn.key.relu2", ops.squared_relu, s.linear("ffn.key", xk)))


def gated_ffn(s: Steps, xk: Array, xr: Array) -> Array:
    gate = s("ffn.receptance.sigmoid", ops.sigmoid, s.linear("ffn.receptance", xr))
    return s("ffn.gated", ops.multiply, gate, ffn(s, xk))


# The state's rows (a, b, p) represent the numerator a·exp(p) and the denominator b·exp(p).


def initial_state(sizes: Mapping[str, int]) -> Array:
    return np.repeat([[0.0], [0.0], [-1e30]], sizes["att"], axis=1)


def rows(state: Array) -> tuple[Array, Array, Array]:
    return state[..., 0, :], state[..., 1, :], state[..., 2, :]


def update(state: Array, k: Array, v: Array, w: Array, u: Array) -> Array:
    a, b, p = rows(state)
    q = np.maximum(p - w, k)
    old, new = np.exp(p - w - q), np.exp(k - q)
    return np.stack([old * a + new * v, old * b + new, q], axis=-2)


def read(state: Array, next_state: Array, k: Array, v: Array, w: Array, u: Array) -> Array:
    a, b, p = rows(state)
    q = np.maximum(p, u + k)
    old, new = np.exp(p - q), np.exp(u + k - q)
    return (old * a + new * v) / (old * b + new)


def comparable(state: Array, like: Array) -> Array:
    return state[..., :2, :] * np.exp(state[..., 2:, :] - like[..., 2:, :])


WKV = Recurrence(update, read, comparable)


def layout(version: str, layer: int, present: Collection[str]) -> Layout:
    return (
        named("att.time_mix_{}", "r k v", "width")
        | named("att.time_{}", "decay first", "att")
        | named("ffn.time_mix_{}", "k r", "width")
        | {"ffn.receptance.weight": ("width", "width")}
    )
