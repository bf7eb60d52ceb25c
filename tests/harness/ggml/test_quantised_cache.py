"""Nodes that write or read a quantised cache, and other kernels that these tests cannot run."""

import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from ggml_ops import tensor

from harness.core import BF16
from harness.ggml import GraphPasses, Kernels, Node, NodeChecker, why_unsupported
from harness.numerics import round_to
from reference.loading import GgufTensor, dequantise

CPU = Kernels("cpu", fp16=False)
VULKAN, METAL, CUDA = map(Kernels, ("vulkan", "metal", "cuda"))
TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def packed(x, type_name, **fields):
    """Quantised by the gguf package."""
    raw = gguf.quantize(np.asarray(x, np.float32), gguf.GGMLQuantizationType[type_name])
    blank = replace(tensor(x, **fields), type=type_name)
    return blank.holding(raw.reshape((1,) * (4 - raw.ndim) + raw.shape))


def node(op, sources, result, kernels=CPU, params=b"", **fields):
    return Node(op, op, params.ljust(64, b"\0"), tuple(sources), result, kernels, **fields)


def error_of(node, weights=()):
    verdict = NodeChecker(dict(weights), "test").check(node, 1).verdict
    assert not verdict.not_checked
    return verdict.wrong and verdict.wrong.code


@pytest.mark.parametrize("type_name", TYPES)
def test_a_quantised_write_must_have_the_right_levels_scale_and_rows(type_name):
    rows, ids = normal(40, 128), np.arange(40) + 2
    rows[0], rows[1, :32] = 0, np.arange(32) / 2  # An empty block, and one with ties.

    def write(stored, other_row=0.0):
        cache = np.zeros((50, 128), np.float32)
        before = packed(cache, type_name).data
        cache[ids], cache[49] = stored, other_row
        return error_of(node("SET_ROWS", map(tensor, (rows, ids)), packed(cache, type_name), before=before))

    assert write(rows) is None
    assert error_of(node("CPY", [tensor(rows)], packed(rows.ravel(), type_name))) is None
    assert write(rows * 1.005) == "wrong_values"
    assert write(rows, other_row=1.0) == "stray_write"
    one_level_off = packed(rows, type_name)
    one_level_off.data[-1] ^= 1
    assert error_of(node("CPY", [tensor(rows)], one_level_off)) == "wrong_values"


def test_only_the_simulated_pass_quantises_the_cache():
    rows, ids = normal(4, 64), np.arange(4)
    cache = replace(packed(np.zeros((6, 64)), "Q4_0"), kind="cache", owner_id=1, owner_size=6 * 64, data=None)
    # The second head of each of rows 1 to 3.
    view = replace(cache, shape=(1, 1, 3, 32), offset=36 + 18)
    nodes = [
        node("SET_ROWS", (tensor(rows, owner_id=2), tensor(ids, owner_id=3)), cache),
        node("CONT", [view], tensor(np.zeros((3, 32)), owner_id=4, owner_size=96)),
    ]
    exact, simulated = GraphPasses({}, None, [CPU], 0).run(nodes)
    assert np.array_equal(exact[0, 0], rows[1:, 32:])
    assert np.allclose(simulated[0, 0], packed(rows, "Q4_0").host().values()[0, 0, 1:, 32:], atol=1e-6)


def attention(kernels, key_type, round_queries, gain=1.0, q=None, keys=None, values=None):
    q = normal(1, 4, 9, 64) if q is None else q
    keys = normal(1, 2, 40, 64) if keys is None else keys
    k = tensor(keys.astype(np.float16)) if key_type == "F16" else packed(keys, key_type)
    v = packed(normal(1, 2, 41, 64)[:, :, 1:] if values is None else values, "Q8_0")
    wide_k, wide_v = (x.host().wide().repeat(2, 1) for x in (k, v))
    weights = np.exp(round_queries(q).astype(np.float64) @ wide_k.swapaxes(-1, -2) / 8)
    y = gain * (weights / weights.sum(-1, keepdims=True) @ wide_v).swapaxes(1, 2)
    return error_of(node("FLASH_ATTN_EXT", (tensor(q), k, v), tensor(y), kernels, struct.pack("f", 1 / 8)))


def in_8_bits(q):
    return packed(q, "Q8_0").host().values()


@pytest.mark.parametrize(("kernels", "gain"), [(CPU, 1.001), (VULKAN, 1.5), (CUDA, 1.5)])
def test_queries_may_be_rounded_to_8_bits_for_quantised_keys(kernels, gain):
    assert attention(kernels, "Q8_0", in_8_bits) is None
    assert attention(kernels, "Q8_0", in_8_bits, gain) == "wrong_values"


def test_but_not_for_other_keys_nor_otherwise():
    assert attention(CPU, "F16", in_8_bits) == "wrong_values"
    assert attention(CPU, "Q8_0", lambda q: round_to(BF16, q)) == "wrong_values"
    assert attention(Kernels("vulkan", False, False), "Q8_0", in_8_bits) == "wrong_values"


@pytest.mark.parametrize(("gain", "code"), [(1, None), (1.02, "wrong_values")])
def test_a_gpu_may_dequantise_values_in_fp16(gain, code):
    q, k, v = tensor(normal(8, 1, 64)), packed(normal(8, 1, 64), "Q8_0"), packed(normal(8, 1, 64), "Q5_1")
    values = v.host().wide().reshape(-1, 32)
    lowest = values.min(-1, keepdims=True)
    y = ((values - lowest).astype(np.float16) + lowest.astype(np.float16)).astype(np.float64)
    result = tensor(gain * y.reshape(1, 8, 64))
    assert error_of(node("FLASH_ATTN_EXT", (q, k, v), result, VULKAN, struct.pack("f", 1 / 8))) == code


@pytest.mark.parametrize("direction", [-1, 1])
def test_a_query_at_a_tie_moves_all_its_scores_at_once(direction):
    q, keys, values = np.zeros((1, 4, 1, 64), np.float32), *np.zeros((2, 1, 2, 400, 64), np.float32)
    q[..., :2] = 127 / 128, 0.5 / 128
    keys[..., 1] = values[..., 0] = np.resize([1, -1], 400)

    def rounded(q):
        return np.round(q * 128 + direction * 0.01) / 128

    assert attention(CPU, "Q8_0", rounded, 1, q, keys, values) is None
    assert attention(CPU, "Q8_0", lambda q: rounded(q) + 4 / 128, 1, q, keys, values) == "wrong_values"


@pytest.mark.parametrize(("kernels", "is_allowed"), [(CUDA, True), (METAL, False)])
def test_cuda_multiplies_one_token_with_experts_in_its_matrix_kernel(kernels, is_allowed):
    experts, x, ids = normal(1, 3, 32, 256), normal(1, 1, 1, 256), np.array([[2]], np.int32)

    def product(op, gain=1.0):
        tf32_w, tf32_x = ((a.view(np.uint32) & 0xFFFFE000).view(np.float32) for a in (experts[0, 2], x))
        y = tensor(gain * tf32_x.astype(np.float64) @ tf32_w.T)
        sources = (experts, x, ids) if op == "MUL_MAT_ID" else (experts[0, 2], x)
        return error_of(node(op, map(tensor, sources), y, kernels))

    assert (product("MUL_MAT_ID") is None) == is_allowed
    assert (product("MUL_MAT_ID", 1.02), product("MUL_MAT")) == ("wrong_values", "wrong_values")


def test_kleidiai_looks_rows_up_in_weights_with_one_scale_for_each_row():
    table, ids = packed(normal(8, 256), "Q8_0", kind="weight"), np.array([5, 1], np.int32)
    weights = {"x": GgufTensor("Q8_0", (8, 256), table.data)}
    rows = dequantise(table.host().raw, "Q8_0")[0, 0, ids]
    scales = np.abs(rows).max(-1, keepdims=True) / 127

    def lookup(buffer, gain=1.0):
        y = tensor(gain * np.round(rows / scales) * scales)
        return error_of(node("GET_ROWS", (replace(table, buffer=buffer), tensor(ids)), y), weights)

    assert lookup("CPU_KLEIDIAI") is None
    assert (lookup("CPU_KLEIDIAI", 1.02), lookup("CPU")) == ("wrong_values", "wrong_values")


@pytest.mark.parametrize("op", ["RWKV_WKV6", "RWKV_WKV7"])
def test_the_head_sizes_that_each_backend_can_run(op):
    def sizes(kernels):
        nodes = {size: node(op, [tensor(normal(3, 2, size))], None, kernels) for size in (8, 64, 128)}
        return [size for size, other in nodes.items() if not why_unsupported(other)]

    assert [sizes(kernels) for kernels in (METAL, CUDA, CPU)] == [[64], [64, 128], [8, 64, 128]]
