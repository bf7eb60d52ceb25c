"""The cheaper arithmetic that each of ggml's backends uses on purpose.

A backend that is not known here is allowed what OpenCL is, which is the most. In ggml's source, see:
- CPU: `type_traits_cpu` (rounded activations), `ggml_vec_dot_f16` (fp16 sums on Arm and AVX-512),
  `GGML_GELU_FP16` (a table), `ggml_compute_forward_flash_attn_ext_f16_one_chunk`, and `kleidiai.cpp`.
- Vulkan: `ggml_vk_mul_mat` (16-bit operands and sums), `ggml_vk_should_use_mmvq` and `mul_mmq.comp` (8-bit
  activations), and `flash_attn.comp`.
- Metal: `kernel_mul_mm` and `dequantize_q4_K`. Only older builds keep attention's sums in fp16.
- CUDA: `quantize.cu`, `mmvf.cu`, `mmf.cu`, `fattn-common.cuh` and `ggml-cuda.cu`.
- OpenCL: the Adreno `gemm_noshuffle` kernels.
Every GPU also estimates sine, cosine, power and tanh, under fast-math or Vulkan's limits on precision.
"""

from harness.ggml.node import Node
from harness.ggml.products import LARGEST_LEVELS
from harness.numerics import Shortcut
from reference.loading import block_of

SHORTCUT_PHRASES: dict[Shortcut, str] = {
    "fp16 activations": "activations rounded to fp16",
    "bf16 activations": "activations rounded to bf16",
    "Q8_0 activations": "activations rounded to 8 bits in blocks of 32",
    "Q8_K activations": "activations rounded to 8 bits in blocks of 256",
    "Q8_1 activations": "activations rounded to 8 bits in blocks of 32",
    "unrounded block sums": "the weights' offsets applied to unrounded activations",
    "fp16 operands": "operands rounded to fp16",
    "bf16 products": "operands rounded to bf16",
    "fp16 scales": "the weights' scales divided in fp16",
    "TF32": "TF32",
    "16-bit sums": "sums in fp16",
    "fp16 lookup table": "a lookup table in fp16",
    "8-bit rows": "weights quantised again, with one scale for each row",
    "fast-math": "estimated functions",
    "fp16 flushing": "fp16 subnormals flushed to zero",
}

PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_TABLE_OPS = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")
_FAST_MATH_OPS = ("ROPE", "TANH", "GELU", "GEGLU")
_OFFSET_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
"""Types with unsigned levels. A kernel adds each block's offset times the sum of its activations."""
_VULKAN_VECTORS = 4
"""Up to this many tokens, Vulkan uses its matrix-vector kernels on every device."""
_FP32_SUMS, _BF16_SUMS = 10, 15
"""Values of `ggml_prec`, with which a model forbids sums in fp16."""

_RWKV_HEADS = {"metal": (64,), "cuda": (64, 128)}
"""These backends accept RWKV's recurrence with any head size, and then abort unless it is one of these."""

_ATTENTION_SUMS_IN_FP32 = ("opencl",)
"""The backends whose flash attention never sums in fp16."""

Choices = list[frozenset[Shortcut]]


def choices_for(node: Node) -> Choices:
    """Each set of shortcuts that this node's kernel may take, the most precise first."""
    on_cpu, steps = node.kernels.backend == "cpu", list[Shortcut]()
    if node.op in PRODUCTS:
        steps = _cpu_product(node) if on_cpu else _gpu_product(node)
    elif node.op == "FLASH_ATTN_EXT":
        steps = _cpu_attention(node) if on_cpu else _gpu_attention(node)
    elif node.op == "GET_ROWS" and "KLEIDIAI" in node.source(0).buffer and node.source(0).type == "Q8_0":
        steps = ["8-bit rows"]
    elif on_cpu and node.op in _TABLE_OPS:
        steps = ["fp16 lookup table"]
    elif not on_cpu and node.op in _FAST_MATH_OPS:
        steps = ["fast-math"]
    return [frozenset(steps[:count]) for count in range(len(steps) + 1)]


def _cpu_product(node: Node) -> list[Shortcut]:
    """The CPU's shortcuts in a matmul. BLAS takes none, but nothing shows whether BLAS ran a node."""
    weight = node.source(0)
    if weight.is_quantised:
        return ["Q8_K activations" if block_of(weight.type)[0] == 256 else "Q8_0 activations"]
    if weight.type == "F16":
        return ["fp16 activations", "16-bit sums"] if node.kernels.fp16 else ["fp16 activations"]
    return ["bf16 activations"] if weight.type == "BF16" else []


def _cpu_attention(node: Node) -> list[Shortcut]:
    """The keys' type decides how queries are rounded. Only F16 values are summed in fp16."""
    keys, values = node.source(1), node.source(2)
    steps: dict[Shortcut, bool] = {
        "Q8_0 activations": keys.is_quantised,
        "bf16 activations": keys.type == "BF16",
        "fp16 operands": "F16" in (keys.type, values.type),
        "16-bit sums": values.type == "F16" or (keys.type == "F16" and node.kernels.fp16),
    }
    return [shortcut for shortcut, is_used in steps.items() if is_used]


def _gpu_attention(node: Node) -> list[Shortcut]:
    keys, values, backend = node.source(1), node.source(2), node.kernels.backend
    in_fp16 = backend != "vulkan" or node.kernels.fp16
    eight_bit = keys.is_quantised and backend != "metal" and node.kernels.integer_dot
    steps: dict[Shortcut, bool] = {
        "fp16 operands": in_fp16,
        "16-bit sums": in_fp16 and backend not in _ATTENTION_SUMS_IN_FP32,
        "bf16 products": "BF16" in (keys.type, values.type),
        "Q8_1 activations": eight_bit,
        "unrounded block sums": eight_bit and backend != "vulkan" and keys.type in _OFFSET_TYPES,
    }
    return [shortcut for shortcut, is_used in steps.items() if is_used]


def _gpu_product(node: Node) -> list[Shortcut]:
    weight, x, kernels = node.source(0), node.source(1), node.kernels
    tokens, (precision,) = x.shape[2 if node.op == "MUL_MAT" else 1], node.unpack("i")
    is_matrix, wide_sums, eight_bit = tokens > 1, precision in (_FP32_SUMS, _BF16_SUMS), weight.is_quantised
    if kernels.backend == "vulkan":
        if node.op == "MUL_MAT":
            is_matrix = tokens > (_VULKAN_VECTORS if x.shape[:2] == (1, 1) else 1)
        else:
            is_matrix, wide_sums = is_matrix or weight.type == "BF16", wide_sums and not weight.is_quantised
        is_converted = weight.type == "BF16" or not (weight.is_contiguous and x.is_contiguous)
        in_16_bits, wide_sums = is_matrix and (kernels.fp16 or is_converted), wide_sums or not kernels.fp16
        eight_bit &= kernels.integer_dot
    elif kernels.backend == "metal":
        in_16_bits, wide_sums, eight_bit = is_matrix, True, False
    elif kernels.backend == "cuda":
        # On NVIDIA, only quantised experts have a matrix-vector kernel.
        is_matrix |= node.op == "MUL_MAT_ID" and not weight.is_quantised
        in_16_bits = weight.type == "F16" or (is_matrix and weight.type != "F32")
    else:
        in_16_bits, wide_sums = is_matrix or weight.type != "F32", False
    is_bf16 = weight.type == "BF16" or (kernels.backend, precision) == ("cuda", _BF16_SUMS)
    steps: dict[Shortcut, bool] = {
        "TF32": kernels.backend == "cuda" and weight.type == "F32" and is_matrix,
        "fp16 operands": in_16_bits and not is_bf16,
        "bf16 products": in_16_bits and is_bf16,
        "16-bit sums": in_16_bits and not wide_sums and not is_bf16,
        "fp16 scales": kernels.backend == "metal" and is_matrix and weight.type in LARGEST_LEVELS,
        "Q8_1 activations": eight_bit,
        "unrounded block sums": eight_bit and kernels.backend != "vulkan" and weight.type in _OFFSET_TYPES,
    }
    return [shortcut for shortcut, is_used in steps.items() if is_used]


def why_unsupported(node: Node) -> str | None:
    """For a node that its backend accepts but cannot run. It completes a sentence about the device."""
    sizes = _RWKV_HEADS.get(node.kernels.backend)
    if not (sizes and node.op.startswith("RWKV_WKV")) or (size := node.source(0).shape[-1]) in sizes:
        return None
    return (
        f"runs RWKV only with heads of {' or '.join(map(str, sizes))}, and this model's have {size}. "
        "Use --device cpu, or another model."
    )


def may_requantise(node: Node) -> bool:
    """Whether the kernel may quantise again: weights by row (KleidiAI), activations to 4 bits (Blackwell)."""
    if node.op not in PRODUCTS:
        return False
    weight = node.source(0)
    return "KLEIDIAI" in weight.buffer or (node.kernels.backend == "cuda" and weight.type.endswith("FP4"))
