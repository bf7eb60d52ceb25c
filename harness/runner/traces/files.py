"""Reads and writes the trace format, which docs/traces.md describes."""

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.core import BF16, FP16, FP32, Format, first_few
from harness.workloads import MOST_PADDING
from reference import Floats, InputError, Model, Stored

VERSION = 1
SUFFIXES = (".safetensors", ".npz")

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "I16": "<i2"}
_TYPES |= {"I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1"}
_FORMAT = "docs/traces.md describes the format."


@dataclass(frozen=True)
class Trace:
    tokens: Sequence[int]
    sites: Mapping[str, Floats]
    """`head` holds the logits. Each has a flat row for every position, or for the last alone."""
    formats: Mapping[str, Format]
    """What each site is saved in."""

    def likely_dtype(self) -> str:
        """The state is left out, since it is fp32 in any dtype."""
        names = {dtype.name for site, dtype in self.formats.items() if not site.endswith("att.state")}
        if len(names) > 1:
            raise InputError(
                f"The trace's arrays are in {' and '.join(sorted(names))}. "
                "Say with --dtype which of them the port computes in."
            )
        return names.pop()

    def with_enough_digits(self, needed: Callable[[str], Format]) -> tuple["Trace", tuple[str, ...]]:
        """Leaves out the sites that were rounded on their way into the file, and gives a note on them."""
        rounded = [name for name, saved in self.formats.items() if saved.digits < needed(name).digits]
        if "head" in rounded:
            raise InputError(
                f"The logits are saved in {self.formats['head'].name}, with too few digits to check "
                f"{needed('head').name}. Save them in fp32, or give the right --dtype."
            )
        sites = {name: rows for name, rows in self.sites.items() if name not in rounded}
        note = f"Not checked, because they are saved with too few digits: {first_few(rounded)}."
        return replace(self, sites=sites), (note,) if rounded else ()


AsRows = Callable[[str, NDArray[Any], int], Floats]
"""Takes a site's name, its array and the number of tokens. Raises `InputError` for a wrong site."""


def read_trace(path: Path, model: Model, as_rows: AsRows) -> Trace:
    arrays, in_bf16 = _arrays(path)
    try:
        return _checked(arrays, model, in_bf16, as_rows)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(arrays: dict[str, NDArray[Any]], model: Model, in_bf16: set[str], as_rows: AsRows) -> Trace:
    version = arrays.pop("version", np.array(VERSION))
    if version.size != 1 or version.item() != VERSION:
        raise InputError(
            f"its version is {version.tolist()!r}, not {VERSION}. Upgrade Crosscheck to read it."
        )
    if any(name.endswith("data.pkl") for name in arrays):
        raise InputError("it was written by torch.save. Use safetensors.torch.save_file, or numpy.savez.")
    if "head" in arrays:
        raise InputError("the head's output must be called `logits`, not `head`.")
    for name in ("tokens", "logits"):
        if name not in arrays:
            raise InputError(
                f"there is no `{name}`, only {', '.join(list(arrays)[:4]) or 'nothing'}. {_FORMAT}"
            )
    for name, values in arrays.items():
        if values.dtype.kind not in ("fiu" if name == "tokens" else "f"):
            raise InputError(f"{name} is {values.dtype}. Save it as floats.")

    ids = arrays.pop("tokens")
    formats = {name: FP16 if values.itemsize == 2 else FP32 for name, values in arrays.items()}
    formats |= dict.fromkeys(in_bf16 & formats.keys(), BF16)
    formats["head"] = formats.pop("logits")
    if not ids.size or ids.size not in (1, *ids.shape):
        raise InputError(f"`tokens` has shape {ids.shape}. Give one sequence of at least one id.")
    if (outside := ids[~((ids >= 0) & (ids < model.vocab) & (ids == np.floor(ids)))]).size:
        raise InputError(
            f"token {outside[0]} is not an id of this model, 0 to {model.vocab - 1}. Check --model."
        )

    logits = arrays.pop("logits")
    if logits.ndim and 0 < logits.shape[-1] - model.vocab <= MOST_PADDING and logits.size % model.vocab:
        logits = logits[..., : model.vocab]
    if logits.size % model.vocab:
        raise InputError(
            f"`logits` has shape {logits.shape}, but the model has {model.vocab:,} ids. Check --model."
        )
    sites = {name: as_rows(name, values, ids.size) for name, values in (arrays | {"head": logits}).items()}
    return Trace(ids.reshape(-1).astype(np.int64).tolist(), sites, formats)


def _arrays(path: Path) -> tuple[dict[str, NDArray[Any]], set[str]]:
    """The arrays, and the names of those that were bf16. The first bytes decide the format."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as archive:
                arrays = {name: np.asarray(archive[name]) for name in archive.files}
        elif start[8:] == b"{":
            return _safetensors(path)
        else:
            raise InputError(f"{path} is neither a .safetensors nor a .npz file. {_FORMAT}")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from error
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is cut off or holds more than plain arrays. Save it again. {_FORMAT}"
        ) from error
    return arrays, set()


def _safetensors(path: Path) -> tuple[dict[str, NDArray[Any]], set[str]]:
    from safetensors import SafetensorError, deserialize

    try:
        entries = deserialize(path.read_bytes())
    except SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Save it again.") from error
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] not in _TYPES:
            raise InputError(f"{path}: {name} is {entry['dtype']}. Save it as floats.")
        values = np.frombuffer(entry["data"], _TYPES[entry["dtype"]])
        arrays[name] = (Stored(values).read() if entry["dtype"] == "BF16" else values).reshape(entry["shape"])
    return arrays, {name for name, entry in entries if entry["dtype"] == "BF16"}


def write_trace(path: Path, tokens: Sequence[int], sites: Mapping[str, Floats]) -> None:
    from safetensors.numpy import save

    arrays: dict[str, Any] = {"version": np.array([VERSION]), "tokens": np.array(tokens, np.int64)}
    arrays |= {"logits" if name == "head" else name: values for name, values in sites.items()}
    try:
        file = path.open("xb")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Give another path.") from error
    try:
        with file:
            np.savez(file, **arrays) if path.suffix == ".npz" else file.write(save(arrays))
    except OSError as error:
        path.unlink()
        raise InputError(f"{path} cannot be written: {error.strerror}. Free some space.") from error
