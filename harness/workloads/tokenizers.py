"""Text to tokens and back: `tokenizers` JSON files, the World vocabulary, and plain bytes."""

import ast
import importlib.util
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from harness.core import expanded
from reference import InputError, Model, loading, reading
from reference.loading import TOKENIZER_FILES, is_preset

MOST_PADDING = 256
"""Models round their vocabulary up, from 50,277 to 50,432 at most. A larger gap means a wrong tokenizer."""

_FILES = {name: TOKENIZER_FILES[name] for name in ("20b", "world")}
_OWN = TOKENIZER_FILES["own"]
_ON_THE_HUB = {"20b": ("EleutherAI/gpt-neox-20b", _OWN), "world": ("fla-hub/rwkv7-0.1B-g1", _FILES["world"])}
_SIZES = {"bytes": 256, "20b": 50277, "world": 65530}
_SOURCES = {"20b": "it comes with BlinkDL/ChatRWKV", "world": "it comes with `pip install --no-deps rwkv`"}
_ACCEPTED = "Give bytes, world, 20b, the model's tokenizer.json or a World vocabulary file."


class Tokenizer(Protocol):
    size: int

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """An id that the vocabulary lacks, such as padding, comes out as <id>."""


class Pieces:
    """Byte strings, matched longest first."""

    def __init__(self, pieces: dict[int, bytes]) -> None:
        self.pieces = pieces
        self._ids = {piece: token for token, piece in pieces.items()}
        self._prefixes = {piece[:end] for piece in pieces.values() for end in range(1, len(piece) + 1)}
        self.size = max(pieces) + 1

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        tokens, start = [], 0
        while start < len(data):
            end, longest = start + 1, start
            while end <= len(data) and data[start:end] in self._prefixes:
                longest = end if data[start:end] in self._ids else longest
                end += 1
            if longest == start:
                raise InputError(f"The vocabulary lacks the byte {data[start]:#04x}. Give the whole file.")
            tokens.append(self._ids[data[start:longest]])
            start = longest
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self.pieces.get(token, b"<%d>" % token) for token in tokens).decode(errors="replace")


class _Json:
    def __init__(self, path: Path, text: str) -> None:
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises plain Exception.
            raise InputError(f"{path} is not a tokenizer ({error}). {_ACCEPTED}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = max(self._tokenizer.get_vocab().values(), default=-1) + 1

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        text, start = "", 0
        for end, token in enumerate(tokens):
            if self._tokenizer.id_to_token(token) is None:
                text += self._tokenizer.decode(list(tokens[start:end]), skip_special_tokens=False)
                text += f"<{token}>"
                start = end + 1
        return text + self._tokenizer.decode(list(tokens[start:]), skip_special_tokens=False)


def plain_bytes() -> Tokenizer:
    return Pieces({byte: bytes([byte]) for byte in range(256)})


def choose_tokenizer(given: str | None, model: Model, downloaded: bool = False) -> Tokenizer | None:
    """The given tokenizer, or else the model's own, or else the usual one for its vocabulary, if available.

    A tokenizer is fetched from the hub only if the model came from there too.
    """
    if given is None and (bundled := _bundled(model, downloaded)):
        return bundled
    name = given.lower() if given is not None else usual_tokenizer(model)
    if name is None:
        return None
    if name == "bytes":
        tokenizer = plain_bytes()
    elif name not in _FILES:
        tokenizer = _read(_file_in(given or ""))
    elif path := _look_for(name, model) or (_fetch(name) if downloaded else None):
        tokenizer = _read(path)
    elif given is None:
        return None
    else:
        raise InputError(how_to_get(name))
    if not _fits(name, tokenizer.size, model):
        likely = f", most likely --tokenizer {usual}" if (usual := usual_tokenizer(model)) else ""
        raise InputError(
            f"The tokenizer {given or name} has {tokenizer.size:,} ids, but {model.name} has "
            f"{model.vocab:,}. Give the one that the model was trained with{likely}."
        )
    return tokenizer


def _bundled(model: Model, downloaded: bool) -> Tokenizer | None:
    """The `tokenizer.json` that came with the model, if any. The model may have any amount of padding."""
    folder = _folder_of(model)
    path = folder / _OWN
    if is_preset(model.name) or not path.is_file() or not (downloaded or (folder / loading.CONFIG).is_file()):
        return None
    try:
        tokenizer = _read(path)
        if tokenizer.size <= model.vocab:
            return tokenizer
        problem = f"{path} has {tokenizer.size:,} ids, but the model has {model.vocab:,}."
    except InputError as error:
        problem = str(error)
    warnings.warn(f"The model's own tokenizer is not used. {problem}", stacklevel=1)
    return None


def _folder_of(model: Model) -> Path:
    path = Path(model.name)
    return path if path.is_dir() and not is_preset(model.name) else path.parent


def _file_in(given: str) -> Path:
    """The file itself, or the tokenizer in a folder."""
    path = expanded(given)
    inside = (path / name for name in TOKENIZER_FILES.values() if given)
    return next(filter(os.path.isfile, inside), path)


def _fetch(name: str) -> Path | None:
    try:
        return loading.fetch_release(*_ON_THE_HUB[name])
    except InputError as error:
        warnings.warn(f"The {name} tokenizer could not be fetched. {error}", stacklevel=1)
        return None


def _fits(name: str, size: int, model: Model) -> bool:
    return 0 <= model.vocab - size <= (0 if name == "bytes" else MOST_PADDING)


def usual_tokenizer(model: Model) -> str | None:
    return next((name for name, size in _SIZES.items() if _fits(name, size, model)), None)


def how_to_get(name: str | None) -> str:
    if name not in _FILES:
        return "Give its file with --tokenizer."
    fix = f"Give its path with --tokenizer; {_SOURCES[name]}."
    return f"{_FILES[name]} is not beside the model or in this folder. {fix}"


def _look_for(name: str, model: Model) -> Path | None:
    package = importlib.util.find_spec("rwkv")
    folders = [_folder_of(model), Path(), *((package and package.submodule_search_locations) or ())]
    return next((path for folder in folders if (path := Path(folder, _FILES[name])).is_file()), None)


def _read(path: Path) -> Tokenizer:
    try:
        with reading(f"The tokenizer {path}", _ACCEPTED), path.open(encoding="utf-8-sig") as file:
            text = file.read(1 << 27)
    except UnicodeDecodeError as error:
        raise InputError(f"The tokenizer {path} is not UTF-8 text. {_ACCEPTED}") from error
    if what := loading.failed_download(text[: loading.SIGNATURE_BYTES].encode()):
        raise InputError(f"The tokenizer {path} is {what}")
    if text.lstrip().startswith("{"):
        return _Json(path, text)

    pieces: dict[int, bytes] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            pieces.update([_world_entry(line.strip())] if line.strip() else [])
        except (ValueError, SyntaxError, TypeError) as error:
            raise InputError(f"{path}, line {number}, is not `id 'text' length`. {_ACCEPTED}") from error
    if not pieces:
        raise InputError(f"The tokenizer {path} is empty. {_ACCEPTED}")
    return Pieces(pieces)


def _world_entry(line: str) -> tuple[int, bytes]:
    token, rest = line.split(" ", 1)
    literal, length = rest.rsplit(" ", 1)
    piece = ast.literal_eval(literal)
    piece = piece.encode() if isinstance(piece, str) else piece
    if not isinstance(piece, bytes) or len(piece) != int(length) or int(token) < 0:
        raise ValueError(line)
    return int(token), piece
