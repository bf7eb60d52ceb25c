"""The steps that RWKV is made of, in fp64. The first axis of an activation is the position."""

import numpy as np

from reference.matrix import Matrix
from reference.tensors import Array

LAYER_NORM_EPS = 1e-5
NORMALIZE_EPS = 1e-12


def by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, -1)


def copy(x: Array) -> Array:
    return x


def add(x: Array, y: Array) -> Array:
    return x + y


def multiply(x: Array, y: Array) -> Array:
    return x * y


def lerp(start: Array, end: Array, amount: Array) -> Array:
    return start + (end - start) * amount


def linear(x: Array, matrix: Matrix) -> Array:
    y = np.empty((len(x), matrix.outputs))
    matrix.for_each_tile(lambda outputs, tile: np.matmul(x, tile.T, out=y[:, outputs]))
    return y


def norm(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    """GroupNorm; with one group, LayerNorm."""
    g = by_head(x, groups)
    centred = g - g.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return (centred / np.sqrt(variance + eps)).reshape(x.shape) * weight + bias


def normalize(x: Array, heads: int) -> Array:
    g = by_head(x, heads)
    return (g / np.maximum(np.linalg.norm(g, axis=-1, keepdims=True), NORMALIZE_EPS)).reshape(x.shape)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def tanh(x: Array) -> Array:
    return np.tanh(x)


def exp(x: Array) -> Array:
    return np.exp(x)


def squared_relu(x: Array) -> Array:
    return np.maximum(x, 0) ** 2
