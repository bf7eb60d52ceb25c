"""Maps a GGUF file, llama.cpp's format, into memory. The `gguf` package parses and dequantises it."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from reference.errors import InputError, reading
from reference.loading.refusals import FETCH_AGAIN, LORA
from reference.tensors import Floats, Tensor

_Value = TypeVar("_Value")
_MAGIC = b"GGUF"
_VERSIONS = 16
"""A version that is below this only with its bytes reversed shows the byte order. GGUF is at version 3."""
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_VALUES_AT_ONCE = 1 << 18
"""With more, the package's temporary arrays need fresh memory, and it is up to three times slower."""
_UPGRADE = "Upgrade it: pip install --upgrade gguf"


def block_of(type_name: str) -> tuple[int, int]:
    """How many values a block of this ggml type holds, and its size in bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]


def dequantise(rows: NDArray[np.uint8], type_name: str) -> Floats:
    """The last axis holds the bytes of one row."""
    import gguf

    values, size = block_of(type_name)
    blocks = np.ascontiguousarray(rows).reshape(-1, size)
    floats, step = np.empty((len(blocks), values), np.float32), _VALUES_AT_ONCE // values
    with np.errstate(all="ignore"):
        for part in (slice(start, start + step) for start in range(0, len(blocks), step)):
            # The package works on 16 rows at a time, so one long row is faster.
            row = gguf.dequantize(blocks[part].reshape(1, -1), gguf.GGMLQuantizationType[type_name])
            floats[part] = row.reshape(-1, values)
    return floats.reshape(*rows.shape[:-1], rows.shape[-1] // size * values)


class GgufTensor(Tensor):
    has_importance = False
    """Whether it was quantised with an importance matrix."""

    def __init__(self, type_name: str, shape: tuple[int, ...], data: NDArray[np.uint8]) -> None:
        """`data` is flat. `shape` is in NumPy's order, which is the reverse of ggml's."""
        self.type, self.shape, self.data = type_name, shape, data

    def rows(self, start: int, stop: int) -> Floats:
        if len(self.shape) == 1:
            return dequantise(self.data, self.type)[start:stop]
        return dequantise(self.data.reshape(*self.shape[:-1], -1)[start:stop], self.type)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    """The first part, if the model is split."""
    metadata: Mapping[str, Any]
    """Without the vocabulary's long lists."""
    tensors: Mapping[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def setting(self, key: str, default: _Value) -> _Value:
        """One of another type counts as absent. llama.cpp says what is wrong with it."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, type(default)) else default


def is_gguf(path: Path) -> bool:
    with reading(path, "Check its permissions."), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def parts_of(name: str) -> list[str]:
    """The names of all the files of the model that this one belongs to."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)] or [name]


def read_gguf(path: Path) -> GgufFile:
    paths = [path.with_name(name) for name in parts_of(path.name)]
    if missing := next((part for part in paths if not part.is_file()), None):
        raise InputError(
            f"{path} is one part of a model, and {missing.name} is missing. Download every part."
        )
    parts = [_read_part(part) for part in paths]
    metadata = parts[0].metadata
    if isinstance(count := metadata.get("split.count"), int) and count > len(paths):
        raise InputError(
            f"{path} is one of {count} parts of a model. Keep them in one folder, with "
            "their original names, which end as in -00001-of-00003.gguf."
        )
    if metadata.get("general.type") == "adapter":
        raise InputError(f"{path} is {LORA}")
    if "general.architecture" not in metadata:
        raise InputError(f"{path} names no architecture, so it is not a model. Give the model's GGUF file.")
    tensors = {name: x for part in parts for name, x in part.tensors.items()}
    for tensor in tensors.values():
        tensor.has_importance = any(key.startswith("quantize.imatrix.") for key in metadata)
    return GgufFile(paths[0], metadata, tensors)


def _require_own_byte_order(path: Path) -> None:
    with path.open("rb") as file:
        version = file.read(8)[len(_MAGIC) :]
    other = "big" if sys.byteorder == "little" else "little"
    if len(version) == 4 and 0 < int.from_bytes(version, other) < _VERSIONS:  # type: ignore[arg-type]
        raise InputError(
            f"{path} is a {other}-endian GGUF file, and llama.cpp on this {sys.byteorder}-endian machine "
            f"cannot load it. Download the {sys.byteorder}-endian file, or convert a copy "
            f"in place with: gguf-convert-endian FILE {sys.byteorder}"
        )


def _read_part(path: Path) -> GgufFile:
    import gguf

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
            """The package's own is several times slower, and does not notice the end of the file."""
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise EOFError
            return np.frombuffer(self.data, dtype, int(count), int(offset))

    try:
        with reading(path, "Check its permissions."):
            _require_own_byte_order(path)
            reader = Reader(path)
        fields = [field for field in reader.fields.values() if len(field.data) < 1024]
        metadata = {field.name: field.contents() for field in fields if not field.name.endswith("template")}
    except InputError:
        raise
    except EOFError as error:
        size = path.stat().st_size
        raise InputError(
            f"{path} is cut off or damaged: it ends after {size:,} bytes. {FETCH_AGAIN}"
        ) from error
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        newer = f" If llama.cpp runs it, the gguf package may be too old. {_UPGRADE}"
        raise InputError(f"{path} is damaged ({str(error)[:200]}). {FETCH_AGAIN}{newer}") from error
    tensors = {
        x.name: GgufTensor(
            x.tensor_type.name, tuple(x.shape[::-1].tolist()), x.data.reshape(-1).view(np.uint8)
        )
        for x in reader.tensors
    }
    if empty := next((name for name, x in tensors.items() if not x.shape or not math.prod(x.shape)), None):
        raise InputError(f"{path} is damaged: {empty} has no values. {FETCH_AGAIN}")
    for type_name, name in {x.type: name for name, x in tensors.items()}.items():
        try:
            dequantise(np.zeros(block_of(type_name)[1], np.uint8), type_name)
        except NotImplementedError:
            raise InputError(
                f"{path}: {name} has the type {type_name}, which the gguf package cannot dequantise. "
                f"{_UPGRADE}, or give the model in another type."
            ) from None
    return GgufFile(path, metadata, tensors)
