"""What an ATen op's schema and tags say about it."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch

from harness.torch_runtime import device_kind

_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PASSIVE = frozenset(
    """empty empty_like empty_strided new_empty new_empty_strided empty_permuted resize resize_as set
    lift_fresh record_stream is_pinned _pin_memory is_same_size is_set_to _has_compatible_shallow_copy_type
    _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors _fused_sdp_choice sym_size
    sym_stride sym_numel sym_storage_offset detach _efficientzerotensor _use_cudnn_ctc_loss
    _use_miopen_ctc_loss _cudnn_rnn_flatten_weight _cudnn_init_dropout_state
    _nnz sparse_dim dense_dim is_coalesced _coalesced
    _nested_tensor_from_mask_left_aligned _has_same_storage_numel _empty_affine_quantized
    _empty_per_channel_affine_quantized empty_quantized qscheme q_scale q_zero_point q_per_channel_scales
    q_per_channel_zero_points q_per_channel_axis""".split()  # noqa: SIM905
)
"""These compute no values, so there is nothing to check."""
_READS_PACKED = re.compile(
    r"quantized\.((linear|embedding_bag|conv\w*)_unpack\w*|make_quantized_cell_params\w*"
    r"|conv\w+d_(stride|padding|output_padding|dilation|groups|transpose))"
)
"""These only give back, or put together, what was packed before."""
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_UNDECLARED_WRITES = ("running_mean", "running_var", "noise")
_WORKSPACES = ("workspace", "reserve", "reserveSpace", "dropout_state", "weight_buf")
_ALLOCATE = ("empty", "new_empty", "resize")
"""How the names begin of the ops that leave memory uninitialised."""
_BUFFERS = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided|_permuted)?|clone")
_IGNORE_SELF = re.compile(
    r"\w+_like|new_\w+|resize(_as)?_?|(_foreach_)?(copy|zero|fill)_?|bernoulli_"
    r"|(normal|uniform|random|exponential|cauchy|log_normal|geometric)(_|_functional)?"
)
_MOVES = re.compile(
    r"(_foreach_)?copy|_to_copy|clone|cat|stack|index|index_(select|copy|put|fill)|_index_put_impl|gather"
    r"|(masked_|slice_|select_)?scatter|masked_(fill|select)|where|embedding"
)
_MOVED = ("self", "src", "source", "tensors", "values", "other", "weight")
_RECURRENT = ("_cudnn_rnn", "_lstm_mps", "miopen_rnn")


@dataclass(frozen=True)
class OpInfo:
    name: str
    """The same for an op and its in-place variant."""
    reported_as: str
    """For example, `aten.add_`."""
    namespace: str
    defaults: dict[str, Any]
    """Every argument, in order."""
    outs: tuple[str, ...]
    written: tuple[str, ...]
    workspaces: tuple[str, ...]
    """A kernel may change these as it likes."""
    returned: tuple[str | None, ...]
    """For each return value, the written argument that it is."""
    passive: bool
    view: bool
    pointwise: bool
    random: bool
    composite: bool
    """Whether torch may run it as simpler ops."""
    unread: tuple[str, ...]
    """The arguments whose values it does not use. For running statistics, that holds only in training."""
    moves: tuple[str, ...]
    """The arguments whose elements it only copies. Given for the most common such ops."""
    converts: bool
    """Whether it copies one tensor, element by element, maybe to another dtype or device."""
    copies: bool
    """Whether it converts or clones."""
    loads: bool
    """Whether it shows that a tensor came from Python, NumPy or a file."""
    allocates: bool
    """Whether it returns uninitialised memory."""
    makes_buffer: bool
    """Whether programs make the outputs of their own kernels with it."""
    tensor_positions: tuple[int, ...]
    """The places of the arguments that must be tensors, and cannot be numbers."""

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether it is an op of ATen that reads its inputs, and returns new values."""
        special = self.written or self.workspaces or self.unread or self.passive or self.makes_buffer
        return self.namespace == "aten" and not special

    def named(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | dict(kwargs)


_infos: dict[int, tuple[OpInfo, Any]] = {}
"""By the op's id, since its hash is slow. Each entry keeps its op alive."""


def info_of(func: Any) -> OpInfo:
    return (_infos.get(id(func)) or _infos.setdefault(id(func), (_read_schema(func), func)))[0]


def _tensor_positions(func: Any) -> tuple[int, ...]:
    takes_numbers = torch._C._should_allow_numbers_as_tensors(func.overloadpacket.__name__)
    if func.namespace == "prims" or takes_numbers:
        return ()
    types = [str(argument.type) for argument in func._schema.arguments]
    return tuple(place for place, name in enumerate(types) if name in ("Tensor", "Optional[Tensor]"))


def _read_schema(func: Any) -> OpInfo:
    schema, full = func._schema, func.overloadpacket.__name__
    name = full if full.endswith("__") else full.removesuffix("_")
    is_aten = func.namespace == "aten"
    aliases = {
        frozenset(arg.alias_info.before_set): arg.name
        for arg in schema.arguments
        if arg.alias_info and arg.alias_info.is_write
    }
    written = [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
    if is_aten and not any(word in name for word in ("backward", "functional", "_no_")):
        written += [
            arg.name for arg in schema.arguments if arg.name in _UNDECLARED_WRITES and arg.name not in written
        ]
    variants = [getattr(torch.ops.aten, name, func.overloadpacket), func.overloadpacket] if is_aten else []
    overloads = [getattr(variant, overload) for variant in variants for overload in variant.overloads()]
    reshapes = torch.Tag.inplace_view in func.tags
    names = [arg.name for arg in schema.arguments]
    outs = tuple(arg.name for arg in schema.arguments if arg.name in written and arg.kwarg_only)
    unread = [*outs, *_WORKSPACES, *(("running_mean", "running_var") if "backward" in name else ("noise",))]
    if _IGNORE_SELF.fullmatch(full) or (name == "bernoulli" and "p" in names):
        unread += ["self", "the_template"]
    return OpInfo(
        name=name if is_aten else f"{func.namespace}.{name}",
        reported_as=f"{func.namespace}.{full}",
        namespace=func.namespace,
        defaults={arg.name: arg.default_value for arg in schema.arguments},
        outs=outs,
        written=tuple(written),
        workspaces=tuple(arg.name for arg in schema.arguments if arg.name in _WORKSPACES),
        returned=tuple(
            value.alias_info and aliases.get(frozenset(value.alias_info.before_set))
            for value in schema.returns
        ),
        passive=func.namespace in ("prim", "profiler")
        or reshapes
        # Such an op tells a version or the like.
        or (not is_aten and not schema.arguments and "Tensor" not in str(schema))
        or bool(_READS_PACKED.fullmatch(f"{func.namespace}.{name}"))
        or (name in _PASSIVE if is_aten else func.is_view),
        view=func.is_view or name in _UNDECLARED_VIEWS,
        pointwise=any(torch.Tag.pointwise in overload.tags for overload in overloads)
        and "dim" not in [arg.name for arg in schema.arguments],
        random=is_aten
        and torch.Tag.nondeterministic_seeded in func.tags
        and "attention" not in name
        and not name.startswith(_RECURRENT),
        composite=has_kernel(func, _COMPOSITE),
        unread=tuple(x for x in names if is_aten and x in unread),
        moves=tuple(x for x in names if is_aten and x in _MOVED and _MOVES.fullmatch(name)),
        converts=is_aten and name in ("copy", "_to_copy"),
        copies=is_aten and name in ("copy", "_to_copy", "clone", "_foreach_copy", "lift_fresh_copy"),
        loads=is_aten and name in ("lift_fresh", "set"),
        allocates=is_aten and name.startswith(_ALLOCATE) and name in _PASSIVE,
        makes_buffer=is_aten and bool(_BUFFERS.fullmatch(name)),
        tensor_positions=_tensor_positions(func),
    )


def is_decomposed(func: Any, device_type: str) -> bool:
    """Whether torch runs it as simpler ops on this device."""
    return _is_decomposed(func, _BACKEND_KEYS.get(device_type, "PrivateUse1"), device_kind(device_type))


@functools.cache
def _is_decomposed(func: Any, backend: str, kind: str) -> bool:
    """`kind` is part of the cache's key, since the simulated device's kernels depend on it."""
    has = functools.partial(has_kernel, func)
    return has(_COMPOSITE) and not has(backend) and not has("CompositeExplicitAutograd")


def has_kernel(func: Any, key: Any) -> bool:
    try:
        return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
    except RuntimeError:  # Ops such as prim::device are not in the dispatcher.
        return False


def decomposed(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the op as simpler ops."""
    return func._op_dk(_COMPOSITE, *args, **kwargs)
