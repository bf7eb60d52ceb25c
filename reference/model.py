"""A checked set of RWKV weights, with its version and sizes read from the tensors."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from reference.errors import InputError
from reference.shapes import TUNED_STATE
from reference.tensors import Tensor
from reference.threads import in_threads

GROUP_NORM_EPS = 64e-5
"""What the `rwkv` package uses, whatever the head size."""


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    version: str
    layers: int
    width: int
    vocab: int
    group_norm_eps: float
    sizes: Mapping[str, int] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    file: Path | None = field(default=None, repr=False)
    """The checkpoint, if it is one `.pth` that the `rwkv` package can open without conversion."""
    folder: Path | None = field(default=None, repr=False)
    """The folder, if it is an RWKV-4 that transformers can open as it is, or an RWKV-7 that mlx-lm may."""
    context: int | None = None
    """The most tokens that it can read. RWKV has no limit."""
    architecture: str | None = None
    """None for a checkpoint of RWKV."""
    only_dtype: str | None = None
    """For a file that runs only in the type that it is stored in, such as fp16 or q4_k_m."""

    kind: ClassVar[str] = "rwkv"
    """The harness has a subclass for each other kind of model."""
    library: ClassVar[str | None] = None
    """The package that has the model's code, if the reference runs that code and not its own equations."""

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def has_tuned_state(self) -> bool:
        return f"blocks.0.{TUNED_STATE}" in self.tensors

    @cached_property
    def contents(self) -> tuple[str, dict[str, float]]:
        """A digest of the weights, whatever their storage format, and each tensor's largest magnitude."""
        digest = hashlib.sha256()
        peaks = {}
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name}{tensor.shape}".encode())
            extremes: list[float] = []
            tiles = _noting_extremes(tensor, extremes)
            tile = next(tiles, None)
            while tile is not None:  # One thread hashes a tile while another reads the next.
                steps = [partial(next, tiles, None), partial(digest.update, tile)]
                tile = in_threads(lambda step: step(), steps)[0]
            peaks[name] = float(np.abs(extremes).max())
        return digest.hexdigest()[:16], peaks


def _noting_extremes(tensor: Tensor, extremes: list[float]) -> Iterator[Any]:
    for tile in tensor.tiles():
        extremes += [tile.min(), tile.max()]
        yield np.ascontiguousarray(tile).data


def fingerprint(model: Model) -> str:
    """Reads every weight, and refuses a model that would give NaN on any backend."""
    digest, peaks = model.contents
    for name, peak in peaks.items():
        if not np.isfinite(peak):
            raise InputError(
                f"{model.name}: {name} holds NaN or infinity, so no backend can run it. "
                "Download the checkpoint again, or convert it again from the original."
            )
    return digest


def largest_weight(model: Model, site: str) -> float:
    """The largest magnitude in the tensors that a site is named after."""
    peaks = model.contents[1]
    return max(peaks.get(site + suffix, 0.0) for suffix in ("", ".weight", ".bias"))
