"""Finds the weights in a model's folder or repository, and joins their shards."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from reference.errors import InputError, reading
from reference.loading.files import Contents, read_file
from reference.loading.gguf_files import parts_of
from reference.loading.refusals import FETCH_AGAIN, LORA, SIGNATURE_BYTES, failed_download, refuse_by_names
from reference.tensors import Tensor

CONFIG = "config.json"
INDEX_SUFFIX = ".index.json"
STANDARD_WEIGHTS = tuple(
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", INDEX_SUFFIX)
)
"""In transformers' order of preference."""

SUFFIXES = (".pth", ".safetensors", ".st")
_MOST_LISTED = 12


def choose_weights(place: object, names: Collection[str]) -> str:
    """Picks the checkpoint, or the index of its shards, from the files of a folder or a repository."""
    if "adapter_config.json" in names:
        raise InputError(f"{place} holds {LORA}")
    if standard := next((name for name in STANDARD_WEIGHTS if name in names), None):
        return standard
    files = sorted(name for name in names if name.endswith(SUFFIXES) and not name.startswith("."))
    # A converted copy is often kept beside its original.
    files = [name for name in files if not name.endswith(".st")] or files
    files = files or sorted({parts_of(name)[0] for name in names if name.endswith(".gguf")})
    if shard := next(filter(_is_shard, sorted(names)), None):
        raise InputError(f"{place} has the shard {shard}, but no index of shards. Download the whole model.")
    if len(files) == 1:
        return files[0]
    if files:
        more = f" and {len(files) - _MOST_LISTED} more" if len(files) > _MOST_LISTED else ""
        raise InputError(
            f"{place} has {len(files)} checkpoints: {', '.join(files[:_MOST_LISTED])}{more}. "
            f"Name one, as in {place}/{files[0]}."
        )
    raise InputError(
        f"{place} is a folder or repository with no .pth, .safetensors, .st, .gguf or pytorch_model.bin in "
        "it. Give the checkpoint, or the folder that holds it."
    )


def _is_shard(name: str) -> bool:
    return bool(re.fullmatch(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)", name))


def weights_in(folder: Path) -> Path:
    with reading(folder, "Check its permissions."):
        names = [path.name for path in folder.iterdir()]
    return folder / choose_weights(folder, names)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, FETCH_AGAIN):
        data = path.read_bytes()
    if what := failed_download(data[:SIGNATURE_BYTES]):
        raise InputError(f"{path} is {what}")
    try:
        loaded = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fix it, or download it again.") from error
    if not isinstance(loaded, dict):
        raise InputError(f"{path} is not a JSON object. Download it again.")
    return loaded


def shards_of(index: Path) -> dict[str, list[str]]:
    """Each shard's file name, and the tensors that it should hold."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise InputError(f"{index} has no weight_map, so it is not an index of shards. {FETCH_AGAIN}")
    shards: dict[str, list[str]] = {}
    for key, shard in listed.items():
        if not isinstance(shard, str) or not re.fullmatch(r"[^/\\\0]+", shard):
            raise InputError(f"{index} puts {key} in {shard!r}, which is not a file beside it. {FETCH_AGAIN}")
        shards.setdefault(shard, []).append(key)
    return shards


def read_weights(path: Path) -> Contents:
    """`path` is one checkpoint, or an index of shards."""
    if not path.name.endswith(INDEX_SUFFIX):
        return read_file(path)
    tensors: dict[str, Tensor] = {}
    shards = shards_of(path)
    refuse_by_names(path.parent, [key for keys in shards.values() for key in keys])
    for shard, keys in shards.items():
        if not (file := path.parent / shard).is_file():
            raise InputError(f"{path.parent} lacks the shard {shard}. Finish the download, or add that file.")
        held = read_file(file).tensors
        if differing := sorted(held.keys() ^ keys):
            raise InputError(
                f"{file} and {path.name} disagree on whether it holds {differing[0]}, so they may be from "
                "different saves. Download or save the whole model again."
            )
        tensors |= held
    return Contents(tensors)


def whole_model(path: Path) -> Path:
    """The folder, if `path` is one shard or the config. Otherwise `path` itself."""
    indexed = _is_shard(path.name) and any(path.parent.glob(f"*{INDEX_SUFFIX}"))
    return path.parent if indexed or path.name == CONFIG else path
