"""Maps `.safetensors` and `.pth` files into memory without running any code from them."""

import contextlib
import json
import pickle
import re
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reference.errors import InputError, reading
from reference.loading import refusals
from reference.loading.refusals import FETCH_AGAIN
from reference.loading.torch_import import import_torch, release
from reference.tensors import Stored, Tensor

FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_SAFETENSORS_MAGIC = b"\0\0\0\0{"
"""The high half of the header's length, and the header's first character."""
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"

_USUAL_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")
_DEEPEST_WRAPPER = 3


class Contents(NamedTuple):
    tensors: Mapping[str, Tensor]
    bare_pickle: bool = False
    """Whether `torch.load` gives these tensors and nothing else."""
    safetensors: bool = False


def read_file(path: Path) -> Contents:
    """Detects the format from the file's first bytes, since downloads often lose or change their suffix."""
    with reading(path, "Check its permissions."), path.open("rb") as file:
        start = file.read(refusals.SIGNATURE_BYTES)
    if start[4:9] == _SAFETENSORS_MAGIC:
        return Contents({name: Stored(x) for name, x in map_safetensors(path).items()}, safetensors=True)
    if start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        return _read_pth(path, zipped=start.startswith(_ZIP_MAGIC))
    raise refusals.not_a_checkpoint(path, start)


def _wrong_type(path: Path, name: str, dtype: object) -> InputError:
    return InputError(f"{path}: {name} is {dtype}. Give the original checkpoint, in fp32, fp16 or bf16.")


def safetensors_header(path: Path) -> tuple[dict[str, Any], int]:
    """The entry of each tensor and `__metadata__`, and the offset at which the data start."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(str(path), framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return json.loads(file.read(length)), 8 + length
    except SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged ({error}). {FETCH_AGAIN}") from error


def map_safetensors(path: Path, types: Mapping[str, Any] = FLOAT_TYPES) -> dict[str, NDArray[Any]]:
    """The library's NumPy reader copies and lacks bf16, so it only checks the header."""
    header, data_start = safetensors_header(path)
    names = sorted(header.keys() - {"__metadata__"})
    refusals.refuse_by_names(path, names)
    raw, arrays = np.asarray(np.memmap(path, mode="r")), {}
    for name in names:
        entry = header[name]
        if entry["dtype"] not in types:
            raise _wrong_type(path, name, entry["dtype"])
        begin, end = entry["data_offsets"]
        values = raw[data_start + begin : data_start + end].view(types[entry["dtype"]])
        arrays[name] = values.reshape(entry["shape"])
    return arrays


def _read_pth(path: Path, zipped: bool) -> Contents:
    if zipped and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is cut off: the end of its archive is missing. {FETCH_AGAIN}")
    torch = import_torch()
    if release(torch) < (2, 6):
        warnings.warn(
            f"torch {torch.__version__} cannot open a hostile .pth safely. "
            "Use files that you trust, or .safetensors.",
            stacklevel=1,
        )
    mapped = {"mmap": True} if zipped and release(torch) >= (2, 1) else {}
    # Trainers save their settings in these types, which hold only data. `safe_globals` needs torch 2.5.
    allow = getattr(torch.serialization, "safe_globals", contextlib.nullcontext)
    try:
        with warnings.catch_warnings(), allow([Namespace, SimpleNamespace]):
            warnings.simplefilter("ignore")
            loaded = torch.load(str(path), map_location="cpu", weights_only=True, **mapped)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _load_error(path, error) from error
    if not isinstance(loaded, Mapping):
        raise InputError(
            f"{path} holds a {type(loaded).__name__}, not named weights. It may be a saved state. "
            "Give the model's checkpoint, or save its state_dict()."
        )
    weights = _unwrapped(path, loaded, torch.Tensor)
    if "_strategy" in weights:
        raise refusals.converted(path, weights["_strategy"])
    refusals.refuse_by_names(path, [str(name) for name in weights])

    tensors = {}
    for name, value in weights.items():
        if _is_metadata(name, value, torch.Tensor):
            continue
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
            raise InputError(f"{path}: {name!r} is not a plain tensor. Give a file of only model weights.")
        if value.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise _wrong_type(path, name, value.dtype)
        if value.dtype == torch.bfloat16:
            tensors[str(name)] = Stored(value.detach().view(torch.int16).numpy().view(np.uint16))
        else:
            tensors[str(name)] = Stored(value.detach().numpy())
    return Contents(tensors, bare_pickle=weights is loaded and len(tensors) == len(loaded))


def _has_blocks(value: object, tensor: type) -> bool:
    return isinstance(value, Mapping) and any(
        isinstance(item, tensor) and re.search(r"\.\d+\.", str(key)) for key, item in value.items()
    )


def _is_metadata(name: object, value: object, tensor: type) -> bool:
    """Some trainers save values such as the epoch among the weights. A weight's name always has a dot."""
    plain_name = re.fullmatch(r"[A-Za-z][\w-]*", str(name))
    return bool(plain_name) and not isinstance(value, tensor) and not _has_blocks(value, tensor)


def _unwrapped(path: Path, loaded: Mapping[Any, Any], tensor: type) -> Mapping[Any, Any]:
    """The outermost mapping that holds a model's blocks. Trainers save it beside their optimizer's state."""
    level = {"": loaded}
    for _ in range(_DEEPEST_WRAPPER + 1):
        if options := {where: mapping for where, mapping in level.items() if _has_blocks(mapping, tensor)}:
            return _chosen(path, options)
        level = {
            f"{outer}.{key}".lstrip("."): value
            for outer, mapping in level.items()
            for key, value in mapping.items()
            if isinstance(value, Mapping)
        }
    return loaded


def _chosen(path: Path, options: Mapping[str, Mapping[Any, Any]]) -> Mapping[Any, Any]:
    if len(options) == 1:
        return next(iter(options.values()))
    refusals.refuse_by_names(path, [str(key) for mapping in options.values() for key in mapping])
    usual = [where for where in options if where in _USUAL_WRAPPERS]
    sets = f"{path} holds several sets of weights: {', '.join(options)}."
    if len(usual) != 1:
        raise InputError(f"{sets} Save the one that you run in a file of its own.")
    warnings.warn(f"{sets} Using {usual[0]}.", stacklevel=1)
    return options[usual[0]]


def _load_error(path: Path, error: Exception) -> InputError:
    """Torch's own message advises turning `weights_only` off, so it is not shown."""
    code = re.search(r"(?:GLOBAL|Unsupported class) ([\w.]+)", str(error))
    if code or "TorchScript" in str(error):
        return InputError(
            f"{path} holds code ({code[1] if code else 'TorchScript'}) as well as weights, and was not run. "
            "Give a file of plain tensors, such as a .safetensors copy."
        )
    if isinstance(error, pickle.UnpicklingError):
        return InputError(
            f"{path} is damaged, or is a pickle of something other than plain tensors, and was not run. "
            "Download it again, or give a .safetensors copy."
        )
    return InputError(f"{path} is cut off, damaged or not a PyTorch checkpoint. {FETCH_AGAIN}")
