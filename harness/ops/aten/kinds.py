"""Classifies ATen ops by how they can be checked."""

import functools
from typing import Any, Literal

import torch

OpKind = Literal[
    "passive", "moves", "pointwise", "matmul", "sum", "composite", "selects", "random", "unknown"
]
"""An op's kind sets its tolerance (see `tolerances.py`).

passive: computes no values, so there is nothing to check.
moves: copies or compares values, so its result is exact.
pointwise: elementwise. Only the ops that torch does not tag as pointwise are listed below.
matmul, sum: the error grows with the number of terms.
composite: several roundings in a row. The tolerance is measured by randomly rounding the operands.
selects: returns values or indices from its input. Ties may go either way.
"""

_NAMES: dict[OpKind, str] = {
    "passive": """
        empty empty_like empty_strided new_empty new_empty_strided empty_permuted resize resize_as set
        _unsafe_view _reshape_alias lift_fresh _local_scalar_dense record_stream is_pinned _pin_memory
        is_same_size _has_compatible_shallow_copy_type _assert_async _assert_scalar
        _assert_tensor_metadata _fused_sdp_choice sym_size sym_stride sym_numel sym_storage_offset
        unsafe_split unsafe_split_with_sizes t squeeze unsqueeze transpose as_strided detach""",
    "moves": """
        _to_copy copy clone cat stack embedding index _unsafe_index index_select gather scatter
        index_put _index_put_impl index_copy index_fill masked_fill masked_select masked_scatter where
        repeat repeat_interleave flip roll tril triu constant_pad_nd reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d fill zero zeros zeros_like new_zeros ones ones_like new_ones
        full full_like new_full scalar_tensor eye slice_scatter select_scatter lift_fresh_copy nonzero
        any all isin equal amax amin aminmax searchsorted bucketize _unique2 unique_consecutive
        count_nonzero im2col pixel_shuffle take diag_embed upsample_nearest1d upsample_nearest2d
        _upsample_nearest_exact2d""",
    "pointwise": """
        gelu silu mish softplus elu leaky_relu hardtanh hardswish hardsigmoid threshold floor_divide""",
    "matmul": """
        mm addmm bmm baddbmm mv addmv dot linear matmul convolution _convolution""",
    "sum": """
        sum mean cumsum avg_pool2d avg_pool3d _adaptive_avg_pool2d upsample_bilinear2d upsample_linear1d
        index_add scatter_add trace bincount""",
    "composite": """
        native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm
        _native_batch_norm_legit_no_training _native_batch_norm_legit _fused_rms_norm _softmax
        _safe_softmax _log_softmax logsumexp var std var_mean linalg_vector_norm norm prod cumprod glu
        arange linspace upsample_bicubic2d _weight_norm_interface _native_multi_head_attention
        _transformer_encoder_layer_fwd nll_loss_forward _prelu_kernel log_sigmoid_forward""",
    "selects": """
        argmax argmin max min sort topk kthvalue median cummax cummin max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def base_name(func: Any) -> str:
    """The same for an op and its in-place variant."""
    name: str = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def is_attention(func: Any) -> bool:
    return base_name(func).startswith("_scaled_dot_product") and "backward" not in base_name(func)


@functools.cache
def kind_of(func: Any) -> OpKind:
    if func.namespace in ("prim", "profiler") or func.is_view:
        return "passive"
    if func.namespace != "aten":
        return "unknown"
    if is_attention(func):
        return "composite"
    if kind := _KINDS.get(base_name(func)):
        return kind
    if torch.Tag.nondeterministic_seeded in func.tags:
        return "random"
    variants = [getattr(torch.ops.aten, base_name(func), func.overloadpacket), func.overloadpacket]
    overloads = (getattr(variant, name) for variant in variants for name in variant.overloads())
    return "pointwise" if any(torch.Tag.pointwise in overload.tags for overload in overloads) else "unknown"


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument by its name in the schema, defaults included."""
    defaults = {parameter.name: parameter.default_value for parameter in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)
