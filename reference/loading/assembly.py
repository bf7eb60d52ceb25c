"""Checks a set of tensors against its RWKV version, and reads the model's sizes from them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from reference.errors import InputError
from reference.model import GROUP_NORM_EPS, Model
from reference.shapes import Layout
from reference.tensors import Stored, Tensor
from reference.versions import detect_version, full_layout

_UNUSED = re.compile(r"blocks\.0\.att\.v[012]")
"""RWKV-7 files often carry these, though the first layer has no earlier value to mix in."""

_ORIGINAL = "Give a whole, unconverted checkpoint, as BlinkDL's trainer, transformers or fla saves it."


def assemble(name: str, tensors: Mapping[str, Tensor], group_norm_eps: float | None = None) -> Model:
    """Checks every tensor against its version's layout. Vectors are flattened."""
    if not any(re.match(r"blocks\.\d+\.att\.", key) for key in tensors):
        reason = f"its tensors have names like {next(iter(tensors))}" if tensors else "it has no tensors"
        raise InputError(f"{name} is not an RWKV checkpoint that Crosscheck reads: {reason}. {_ORIGINAL}")
    version = detect_version(tensors)
    numbers = {int(match[1]) for key in tensors if (match := re.match(r"blocks\.(\d+)\.", key))}
    layout = full_layout(version, len(numbers), tensors)

    if missing := [key for key in layout if key not in tensors]:
        raise InputError(f"{name} looks like RWKV-{version} but lacks {_some(missing)}. {_ORIGINAL}")
    if extra := [key for key in tensors if key not in layout and not _UNUSED.fullmatch(key)]:
        raise InputError(
            f"{name} holds {_some(extra)}, which RWKV-{version} does not have, and leaving a tensor out "
            f"could change the result. {_ORIGINAL}"
        )
    kept = {key: _flattened(tensors[key]) if len(axes) == 1 else tensors[key] for key, axes in layout.items()}
    sizes = _read_sizes(name, kept, layout)
    eps = GROUP_NORM_EPS if group_norm_eps is None else group_norm_eps
    return Model(name, version, len(numbers), sizes["width"], sizes["vocab"], eps, sizes, kept)


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors"


def _flattened(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Stored) and tensor.size in tensor.shape:
        return Stored(tensor.array.reshape(-1))
    return tensor


def _read_sizes(name: str, tensors: Mapping[str, Tensor], layout: Layout) -> dict[str, int]:
    """Takes each size from the majority of tensors, so that the error names the one that differs."""
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for key, axes in layout.items():
        if len(axes) == len(tensors[key].shape):
            for axis, size in zip(axes, tensors[key].shape, strict=True):
                votes[axis][size] += 1
    sizes = {axis: counts.most_common(1)[0][0] for axis, counts in votes.items()}
    if (heads := sizes.get("heads")) is not None and (width := sizes.get("att")) is not None:
        if heads == 0 or width % heads:
            raise InputError(f"{name}: {heads} heads do not divide the width, {width}. {_ORIGINAL}")
        sizes["head"] = width // heads
    if "mix_rank" in sizes:
        sizes |= {"mixes": 5, "all_mix_ranks": 5 * sizes["mix_rank"]}

    for key, axes in layout.items():
        wanted = tuple(sizes.get(axis) or axis for axis in axes)
        if (shape := tensors[key].shape) != wanted:
            raise InputError(f"{name}: {key} has shape {shape}, but the others imply {wanted}. {_ORIGINAL}")
    return sizes
