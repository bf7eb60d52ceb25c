"""Maps the weights of an MLX conversion into memory, and dequantises them in NumPy.

MLX itself is not used: weights that were read back from the device would hide a bad upload.
"""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reference.errors import InputError, reading
from reference.loading.files import FLOAT_TYPES, map_safetensors, safetensors_header
from reference.loading.folders import CONFIG, INDEX_SUFFIX, read_json, shards_of
from reference.loading.refusals import SIGNATURE_BYTES, failed_download
from reference.tensors import Floats, Stored, Tensor

_FILES = "model*.safetensors"
_TYPES = FLOAT_TYPES | {"U32": "<u4", "U8": "u1", "I8": "i1", "I32": "<i4", "I64": "<i8", "BOOL": "?"}
_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_DEFAULT_GROUP = 64
_FLOAT_MODES = {"mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}
"""Each has only one group size and one number of bits."""
_LARGEST_NVFP4 = 6 * 448
"""The largest value times the largest scale. A `global_scale` is the weight that this stands for."""
_CONVERT_AGAIN = "Download it again, or convert it again with mlx_lm.convert."


def _small_floats(exponent_bits: int, fraction_bits: int) -> Floats:
    """The value of each code of a format with a sign and subnormals, and no infinity."""
    exponent, fraction = np.divmod(np.arange(1 << (exponent_bits + fraction_bits)), 1 << fraction_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    sizes = ((exponent > 0) + fraction / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E2M1, _E4M3 = _small_floats(2, 1), _small_floats(4, 3)
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.inf).astype(np.float32)


def _codes(weight: NDArray[np.uint32], bits: int) -> NDArray[np.uint8]:
    """A row is a stream of bits, lowest first. Each run of `bits` bytes holds eight codes."""
    runs = np.ascontiguousarray(weight).view(np.uint8).reshape(-1, bits)
    if bits == 8:
        return runs
    if bits == 4:  # The usual size has a quicker way.
        pairs = runs.astype("<u2")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    words = np.zeros((len(runs), 8), np.uint8)
    words[:, :bits] = runs
    shifted = words.view("<u8") >> np.arange(0, 8 * bits, bits, dtype=np.uint64)
    return shifted.astype(np.uint8) & np.uint8((1 << bits) - 1)


def dequantise_mlx(
    weight: NDArray[np.uint32],
    scales: NDArray[Any],
    biases: NDArray[Any] | None,
    group_size: int,
    bits: int,
    mode: str = "affine",
) -> Floats:
    """Groups lie along the last axis. Affine scales and biases are floats, or bf16 as uint16."""
    codes = _codes(weight, bits).reshape(*scales.shape, group_size)
    with np.errstate(all="ignore"):
        if mode == "affine":
            assert biases is not None
            # A code times a 16-bit scale is exact in fp32, so each value is rounded only once.
            kind = np.float32 if scales.itemsize == 2 else np.float64
            scale, bias = (Stored(x).read().astype(kind)[..., None] for x in (scales, biases))
            exact: NDArray[Any] = codes.astype(kind)
            exact *= scale
            values = np.add(exact, bias, out=exact).astype(np.float32, copy=False)
        else:
            scale = (_E4M3 if mode == "nvfp4" else _E8M0)[scales]
            values = (_E2M1 if bits == 4 else _E4M3)[codes] * scale[..., None]
    return values.reshape(*scales.shape[:-1], scales.shape[-1] * group_size)


class MlxQuantised(Tensor):
    """A matrix, or a stack of experts' matrices. `parts` are its arrays, by the last word of their names."""

    def __init__(self, parts: Mapping[str, NDArray[Any]], group_size: int, bits: int, mode: str) -> None:
        self.parts, self.group_size, self.bits, self.mode = parts, group_size, bits, mode
        self.shape = (*parts["scales"].shape[:-1], parts["scales"].shape[-1] * group_size)
        self.nbytes = sum(part.nbytes for part in parts.values())

    def rows(self, start: int, stop: int) -> Floats:
        weight, scales = self.parts["weight"][start:stop], self.parts["scales"][start:stop]
        biases = self.parts["biases"][start:stop] if self.mode == "affine" else None
        values = dequantise_mlx(weight, scales, biases, self.group_size, self.bits, self.mode)
        if "global_scale" in self.parts:
            peaks = Stored(self.parts["global_scale"].reshape(-1)).read()
            peaks = np.broadcast_to(peaks, self.shape[:1])[start:stop]
            values *= peaks.reshape(-1, *[1] * (values.ndim - 1)) / _LARGEST_NVFP4
        return values


def is_mlx_folder(folder: Path | str) -> bool:
    """Whether MLX wrote it. A folder that cannot be read is left to the usual loader, which says why."""
    with contextlib.suppress(InputError, OSError):
        if isinstance(read_json(Path(folder, CONFIG)).get("quantization"), dict):
            return True
        headers = (safetensors_header(path)[0] for path in sorted(Path(folder).glob(_FILES)))
        return any((header.get("__metadata__") or {}).get("format") == "mlx" for header in headers)
    return False


def read_mlx(folder: Path | str) -> dict[str, Tensor]:
    """Every weight, by its name in the files. `X.weight` includes its `X.scales` and `X.biases`."""
    arrays = _arrays_in(folder := Path(folder))
    settings = read_json(folder / CONFIG).get("quantization")
    tensors: dict[str, Tensor] = {}
    for name in [name for name, x in arrays.items() if name.endswith(".weight") and x.dtype == np.uint32]:
        module = name.removesuffix(".weight")
        keys = {part: f"{module}.{part}" for part in ("weight", "scales", "biases", "global_scale")}
        parts = {part: arrays.pop(key) for part, key in keys.items() if key in arrays}
        if not isinstance(settings, dict):
            raise InputError(
                f"{folder}: {name} is quantised, but {CONFIG} does not say how. {_CONVERT_AGAIN}"
            )
        if not (tensor := _quantised(parts, settings, module)):
            shapes = ", ".join(f"{part} {x.shape}" for part, x in parts.items())
            raise InputError(
                f"{folder}: the arrays of {module} ({shapes}) do not fit the quantization in {CONFIG}. "
                f"{_CONVERT_AGAIN}"
            )
        tensors[name] = tensor
    return dict(sorted((tensors | {name: Stored(np.atleast_1d(x)) for name, x in arrays.items()}).items()))


def _arrays_in(folder: Path) -> dict[str, NDArray[Any]]:
    """From the files that mlx-lm reads. It ignores the index, which may be left over from the original."""
    paths = sorted(folder.glob(_FILES))
    if not paths:
        raise InputError(f"{folder} has no {_FILES}, so mlx-lm cannot load it. {_CONVERT_AGAIN}")
    arrays: dict[str, NDArray[Any]] = {}
    for path in paths:
        with reading(path, "Check its permissions."), path.open("rb") as file:
            if what := failed_download(file.read(SIGNATURE_BYTES)):
                raise InputError(f"{path} is {what}")
        held = map_safetensors(path, _TYPES)
        if twice := sorted(held.keys() & arrays.keys()):
            raise InputError(
                f"{folder} holds {twice[0]} in two files, and mlx-lm may load either. "
                "Remove the files that are left from another save."
            )
        arrays |= held
    index = folder / f"model.safetensors{INDEX_SUFFIX}"
    shards, present = set(shards_of(index) if index.is_file() else ()), {path.name for path in paths}
    if present < shards:
        raise InputError(f"{folder} lacks the shard {min(shards - present)}. Finish the download.")
    return arrays


def _quantised(
    parts: Mapping[str, NDArray[Any]], settings: Mapping[str, Any], module: str
) -> MlxQuantised | None:
    """None if the arrays and the settings contradict each other.

    A layer's own settings replace the model's, and do not add to them. For a layer that has none, mlx-lm
    reads the bits from the shapes.
    """
    weight, scales = parts["weight"], parts.get("scales")
    if scales is None or weight.ndim < 2 or not scales.size or weight.shape[:-1] != scales.shape[:-1]:
        return None
    group_bits = 32 * weight.shape[-1] / scales.shape[-1]
    own = settings[module] if isinstance(settings.get(module), dict) else None
    if scales.dtype == np.uint8:
        mode = next((mode for mode, sizes in _FLOAT_MODES.items() if math.prod(sizes) == group_bits), None)
        fits = mode and "biases" not in parts and (own is None or own.get("mode") == mode)
        return MlxQuantised(parts, *_FLOAT_MODES[mode], mode) if mode and fits else None
    group_size = (settings if own is None else own).get("group_size") or _DEFAULT_GROUP
    if type(group_size) is not int or (bits := group_bits / group_size) not in _AFFINE_BITS:
        return None
    fits = (
        "biases" in parts and parts["biases"].shape == scales.shape and (own or {}).get("bits", bits) == bits
    )
    return MlxQuantised(parts, group_size, int(bits), "affine") if fits else None
