"""Fetches models from the Hugging Face hub into its cache, and uses that cache when offline."""

import contextlib
import errno
import re
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

from reference.errors import InputError, suggestion
from reference.loading import folders
from reference.loading.config import is_rwkv, read_config
from reference.loading.folders import CONFIG, INDEX_SUFFIX, STANDARD_WEIGHTS, SUFFIXES, choose_weights
from reference.loading.gguf_files import parts_of

TOKENIZER_FILES = {"own": "tokenizer.json", "20b": "20B_tokenizer.json", "world": "rwkv_vocab_v20230424.txt"}

CheckConfig = Callable[[Path], object]
"""Raises `InputError` for a model that cannot be used, before its weights are downloaded."""

_LISTING_SECONDS = 10
_FOR_TRANSFORMERS = re.compile(
    r"[\w.-]*(token|vocab|merges|spiece)[\w.-]*\.(json|txt|model)|[\w-]+\.(py|tiktoken)"
)
"""The other files that a language model may need: its tokenizer's, and its own code."""


class NotFetched(InputError):
    """The name was not found on the hub, so it may be a mistyped path."""


class Unreachable(NotFetched):
    """The hub could not be reached, or gave an error that says nothing about the repository."""


def fetch_release(repo: str, file: str) -> Path:
    """For a file that never changes, so that a cached copy needs no network at all."""
    return _cached(repo, file) or fetch_model(repo, file)


def fetch_model(repo: str, file: str | None, check_config: CheckConfig = read_config) -> Path:
    """The local file or folder. Only one set of weights is downloaded, with its config and its tokenizer."""
    try:
        names = _listing(repo)
    except Unreachable:
        if cached := _cached(repo, file):
            warnings.warn(f"The hub is unavailable, so the cached copy is used for {repo}.", stacklevel=1)
            return cached
        raise

    weights = choose_weights(repo, names) if file is None else _named(repo, file, names)
    folder, slash, name = weights.rpartition("/")
    beside = folder + slash
    standard = name in STANDARD_WEIGHTS
    if beside + CONFIG in names and (standard or name.endswith((".safetensors", ".bin"))):
        config = _download(repo, beside + CONFIG)
        if standard and not is_rwkv(config) and check_config is not read_config:
            for other in names:
                if other.startswith(beside) and _FOR_TRANSFORMERS.fullmatch(other.removeprefix(beside)):
                    _download(repo, other)
        if standard:
            check_config(config)
    for tokenizer in TOKENIZER_FILES.values():
        if beside + tokenizer in names:
            _download(repo, beside + tokenizer)
    path = _download(repo, weights)
    for part in folders.shards_of(path) if name.endswith(INDEX_SUFFIX) else parts_of(name):
        if part != name:
            _download(repo, beside + part)
    return path.parent if standard and file is None else path


def _named(repo: str, file: str, names: Collection[str]) -> str:
    if name := next((file + suffix for suffix in ("", *SUFFIXES) if file + suffix in names), None):
        return name
    raise InputError(
        f"The hub's repository {repo} has no file {file}.{suggestion(file, names)} "
        f"Give {repo} alone to see its checkpoints."
    )


def _listing(repo: str) -> list[str]:
    """Called before any download. Offline, this fails at once, whereas a download keeps retrying."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(repo, timeout=_LISTING_SECONDS)
    except Exception as error:
        raise _explained(repo, error) from error
    return [sibling.rfilename for sibling in info.siblings or ()]


def _download(repo: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        # Keep the symlink: it has the file's name and is beside the model's other files, unlike its target.
        return Path(hf_hub_download(repo, file)).absolute()
    except Exception as error:
        raise _explained(f"{repo}/{file}", error) from error


def _explained(what: str, error: Exception) -> InputError:
    """The library's HTTP client, and so the errors that it lets through, differ between its releases."""
    from huggingface_hub import constants, utils

    cause = error.__cause__ if isinstance(error, utils.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    sign_in = "set HF_TOKEN to a token that may read it."
    if isinstance(cause, utils.GatedRepoError):
        return InputError(f"{what} is gated. Accept its terms on its hub page, and {sign_in}")
    if status in (401, 404) or isinstance(cause, utils.HFValidationError):
        return NotFetched(f"The hub has no public {what}. Check the spelling. If it is private, {sign_in}")
    if isinstance(cause, OSError) and (cause.filename or cause.errno == errno.ENOSPC):
        return InputError(
            f"{what} cannot be saved in the hub's cache, {constants.HF_HUB_CACHE}: {cause.strerror}. "
            "Fix that, or set HF_HOME to another folder."
        )
    if constants.HF_HUB_OFFLINE:
        why, fix = "HF_HUB_OFFLINE is set", "Unset it"
    elif status:
        why, fix = f"the hub at {constants.ENDPOINT} answered with status {status}", "Try again later"
    else:
        why = f"the hub at {constants.ENDPOINT} cannot be reached ({type(cause).__name__})"
        fix = "You may be offline. Connect and try again"
    return Unreachable(f"{what} is not in the hub's cache, and {why}. {fix}, or give the path of a copy.")


def _cached(repo: str, file: str | None) -> Path | None:
    """Looks in the main branch's snapshot, and then in older ones, the newest first."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")])).absolute()
    with contextlib.suppress(OSError):
        main = (root / "refs" / "main").read_text().strip()
        for snapshot in sorted(root.glob("snapshots/*"), key=lambda p: (p.name != main, -p.stat().st_mtime)):
            if file is not None:
                names = [file + suffix for suffix in ("", *SUFFIXES)]
            elif any((snapshot / name).is_file() for name in STANDARD_WEIGHTS):
                return snapshot
            else:
                paths = (path for path in snapshot.rglob("*") if path.suffix in (*SUFFIXES, ".gguf"))
                names = [path.relative_to(snapshot).as_posix() for path in paths]
                names = [choose_weights(repo, names)] if names else []
            if path := next((snapshot / name for name in names if (snapshot / name).is_file()), None):
                return path
    return None
