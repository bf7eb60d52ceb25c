"""Maps `.safetensors` and `.pth` files into memory without running any code from them."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from reference._errors import InputError
from reference._tensors import Stored
from reference._torch_import import import_torch, release

_SAFETENSORS_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"
_FETCH_AGAIN = "Download or copy it again, and compare its size with the original's."


def read_tensors(path: Path) -> dict[str, Stored]:
    """Goes by the file's first bytes, since downloads often lose or change their suffix."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    if start[8:] == b"{":
        return _read_safetensors(path)
    if start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        return _read_pth(path, zipped=start.startswith(_ZIP_MAGIC))
    if not start:
        raise InputError(f"{path} is empty. {_FETCH_AGAIN}")
    raise InputError(
        f"{path} is not a checkpoint: it starts with {start!r}. Give an RWKV .pth or .safetensors file."
    )


def _wrong_type(path: Path, name: str, dtype: object) -> InputError:
    return InputError(f"{path}: {name} is {dtype}. Give the original checkpoint, in fp32, fp16 or bf16.")


def _read_safetensors(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(str(path), framework="numpy") as file:
            names = list(file.keys())
    except SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged ({error}). {_FETCH_AGAIN}") from error

    # The library has checked the header. Its NumPy reader copies and lacks bf16, so map the data here.
    raw = np.asarray(np.memmap(path, mode="r"))
    data_start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header = json.loads(raw[8:data_start].tobytes())
    tensors = {}
    for name in names:
        entry = header[name]
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise _wrong_type(path, name, entry["dtype"])
        begin, end = entry["data_offsets"]
        values = raw[data_start + begin : data_start + end].view(_SAFETENSORS_TYPES[entry["dtype"]])
        tensors[name] = Stored(values.reshape(entry["shape"]))
    return tensors


def _read_pth(path: Path, zipped: bool) -> dict[str, Stored]:
    if zipped and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is cut off: the end of its archive is missing. {_FETCH_AGAIN}")
    torch = import_torch()
    if release(torch) < (2, 6):
        warnings.warn(
            f"torch {torch.__version__} cannot make a hostile .pth safe to open. "
            "Use files that you trust, or .safetensors.",
            stacklevel=1,
        )
    mapped = {"mmap": True} if zipped and release(torch) >= (2, 1) else {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(str(path), map_location="cpu", weights_only=True, **mapped)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _refusal(path, error) from error
    if not isinstance(loaded, Mapping):
        raise InputError(f"{path} holds a {type(loaded).__name__}. Save the model's state_dict() instead.")

    tensors = {}
    for name, value in loaded.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
            raise InputError(
                f"{path}: {name!r} is not a plain tensor. Give a file that holds only the model's weights."
            )
        if value.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise _wrong_type(path, name, value.dtype)
        if value.dtype == torch.bfloat16:
            tensors[str(name)] = Stored(value.detach().view(torch.int16).numpy().view(np.uint16))
        else:
            tensors[str(name)] = Stored(value.detach().numpy())
    return tensors


def _refusal(path: Path, error: Exception) -> InputError:
    """Torch's own message advises turning `weights_only` off, so it is not passed on."""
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
    return InputError(f"{path} is cut off, damaged or not a PyTorch checkpoint. {_FETCH_AGAIN}")
