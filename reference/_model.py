"""A checked set of RWKV weights, with its version and sizes read from the tensors."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from reference._errors import InputError
from reference._tensors import Stored, Tensor
from reference._versions import Layout, detect_version, full_layout

GROUP_NORM_EPS = 64e-5
"""What the `rwkv` package uses, whatever the head size."""

_UNUSED = re.compile(r"blocks\.0\.att\.v[012]")
"""RWKV-7 files often carry these, though the first layer has no earlier value to mix in."""

_ORIGINAL = "Give a whole, unconverted checkpoint, as BlinkDL's trainer, transformers or fla saves it."


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    version: str
    layers: int
    width: int
    vocab: int
    group_norm_eps: float
    _sizes: Mapping[str, int] = field(repr=False)
    _tensors: Mapping[str, Tensor] = field(repr=False)
    _file: Path | None = field(default=None, repr=False)
    """The checkpoint, if it is one `.pth` that the `rwkv` package could open as it is."""
    _folder: Path | None = field(default=None, repr=False)
    """The folder, if it is an RWKV-4 that transformers could open as it is."""

    @cached_property
    def _contents(self) -> tuple[str, dict[str, float]]:
        """A digest that is the same however equal weights are stored, and each tensor's largest size."""
        digest = hashlib.sha256()
        peaks = {}
        for name, tensor in sorted(self._tensors.items()):
            digest.update(f"{name}{tensor.shape}".encode())
            extremes = []
            for tile in tensor.tiles():
                digest.update(np.ascontiguousarray(tile).data)
                extremes += [tile.min(), tile.max()]
            peaks[name] = float(np.abs(extremes).max())
        return digest.hexdigest()[:16], peaks


def fingerprint(model: Model) -> str:
    """Reads every weight, and refuses a model that would give NaN on any backend."""
    digest, peaks = model._contents
    for name, peak in peaks.items():
        if not np.isfinite(peak):
            raise InputError(
                f"{model.name}: {name} holds NaN or infinity, so no backend can run it. "
                "Download the checkpoint again, or convert it again from the original."
            )
    return digest


def largest_weight(model: Model, site: str) -> float:
    """The largest size among the tensors that a site is named after."""
    peaks = model._contents[1]
    return max(peaks.get(site + suffix, 0.0) for suffix in ("", ".weight", ".bias"))


def assemble(name: str, tensors: Mapping[str, Tensor], group_norm_eps: float | None = None) -> Model:
    """Checks every tensor against its version's layout. Vectors come out flat."""
    if not any(re.match(r"blocks\.\d+\.att\.", key) for key in tensors):
        found = f"its tensors have names like {next(iter(tensors))}" if tensors else "it has no tensors"
        raise InputError(f"{name} is not an RWKV checkpoint that Crosscheck reads: {found}. {_ORIGINAL}")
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
    """Takes each size by majority, so that the odd tensor out is the one blamed."""
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for key, axes in layout.items():
        if len(axes) == len(tensors[key].shape):
            for axis, size in zip(axes, tensors[key].shape, strict=True):
                votes[axis][size] += 1
    sizes = {axis: counts.most_common(1)[0][0] for axis, counts in votes.items()}
    if "heads" in sizes and "att" in sizes:
        if sizes["heads"] == 0 or sizes["att"] % sizes["heads"]:
            raise InputError(
                f"{name}: {sizes['heads']} heads do not divide the width, {sizes['att']}. {_ORIGINAL}"
            )
        sizes["head"] = sizes["att"] // sizes["heads"]
    if "mix_rank" in sizes:
        sizes |= {"mixes": 5, "all_mix_ranks": 5 * sizes["mix_rank"]}

    for key, axes in layout.items():
        wanted = tuple(sizes.get(axis) or axis for axis in axes)
        if tensors[key].shape != wanted:
            raise InputError(
                f"{name}: {key} has shape {tensors[key].shape}, where the other tensors call for {wanted}. "
                + _ORIGINAL
            )
    return sizes
