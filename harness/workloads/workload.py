"""What is to be run: a model, with its tokenizer and its prompt."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

import reference
from harness.core import MOST_TOKENS, Format, ModelInfo, RunOptions
from harness.workloads.gguf_model import GgufModel, GgufSource, gguf_model
from harness.workloads.language_model import (
    LANGUAGE_PRESETS,
    LanguageSource,
    MlxModel,
    MlxSource,
    require_transformers,
)
from harness.workloads.tokenizers import (
    Pieces,
    Tokenizer,
    choose_tokenizer,
    how_to_get,
    plain_bytes,
    usual_tokenizer,
)
from harness.workloads.zeros import warn_of_zeros
from reference import InputError, Model, fingerprint
from reference.loading import (
    CONFIG,
    PRESETS,
    STANDARD_WEIGHTS,
    Shape,
    assemble,
    is_gguf,
    is_preset,
    is_rwkv,
    locate,
    make_tensors,
    read_config,
    read_gguf,
    weights_in,
)

DEFAULT_PROMPT = "The rain had stopped, and"
DEFAULT_PROMPT_TOKENS = 24

ModelSource = str | Shape | LanguageSource | GgufSource
"""What a worker loads a model from, without the network. For a download, this is its path in the cache."""

ReadText = Callable[[Path, str | None], tuple[list[int], dict[int, bytes]] | None]
"""Lets llama.cpp load a GGUF file. Returns a text's tokens and each token's bytes. None if it cannot run."""


Use = Literal["whole", "blockwise", "mlx"]
"""What a language model is loaded for: to run in torch, to be compared with a block at a time, or for MLX."""

_PASSAGE = (
    " the road to the harbour was empty. A woman in a grey coat counted the boats, "
    "wrote the number in a small "
    "book, and walked back to the office. There were 14 boats that morning, three fewer than on Monday. "
    '"Has anyone seen the ferry?" she asked. Nobody had, so she telephoned the island.'
)
"""Ordinary text, on which the cost of quantising is measured."""
_HARD_TEXT = "It's 1234567 km, and WE'LL pay $3.50...\n\nif (x_1 >= 20):\n    café = '東京'"
"""Tokenizers with one vocabulary differ in how they split numbers, contractions, spaces and other scripts."""


@dataclass(frozen=True)
class Original:
    """The model that a port was made from."""

    name: str
    model: Model
    """RWKV, or a `BlockwiseModel`."""
    ids: Mapping[str, tuple[Sequence[int], Sequence[int]]]
    """For the prompt and `_HARD_TEXT`, the port's ids and its own. Empty without a text, or a tokenizer."""
    used_ids: int
    """How many its tokenizer has. The rest of its vocabulary is padding."""
    passage: tuple[int, ...]
    """More tokens, to follow a short prompt."""


@dataclass(frozen=True)
class Workload:
    source: ModelSource
    model: Model
    info: ModelInfo
    prompt: tuple[int, ...]
    prompt_text: str | None = None
    tokenizer: Tokenizer | None = None
    """None if the output cannot be shown as text."""
    original: Original | None = None


def load_model(source: ModelSource, seed: int, use: Use = "whole") -> Model:
    if isinstance(source, str):
        source = find_model(source)[0]
    if isinstance(source, MlxSource):
        return _language(source.place).load_mlx_model(source)
    if isinstance(source, LanguageSource) and use == "blockwise":
        return _language(source.place).load_blockwise(source, seed)
    if isinstance(source, LanguageSource):
        return _language(source.place).load_language_model(source, seed)
    if isinstance(source, GgufSource):
        return gguf_model(read_gguf(source.path))
    if isinstance(source, Shape):
        return assemble(f"rwkv{source.version}-{source.layers}x{source.width}", make_tensors(source, seed))
    return reference.load(source, seed=seed)


def as_run_in(workload: Workload, dtype: Format) -> Model:
    """An MLX conversion that runs in another dtype than its own has other scales."""
    source, model = workload.source, workload.model
    is_cast = isinstance(model, MlxModel) and model.stored_dtype not in (None, dtype.name)
    return _language(model.name).load_mlx_model(source, dtype) if is_cast else model


def _language(name: object) -> ModuleType:
    require_transformers(name)
    from harness.workloads import language

    return language


def find_model(
    given: str, trust_remote_code: bool = False, for_mlx: bool = False
) -> tuple[str | LanguageSource, bool]:
    """Also says whether it came from the hub. Then it is downloaded, and named by its path in the cache."""

    def check_config(path: Path) -> None:
        if is_rwkv(path):
            read_config(path)
        else:
            _language(given).check_config(path, trust_remote_code, for_mlx)

    if is_preset(given):
        return given, False
    if given.lower() in LANGUAGE_PRESETS:
        return LanguageSource(given.lower()), False
    path, downloaded = locate(given, check_config)
    weights = weights_in(path) if path.is_dir() else path
    config = weights.with_name(CONFIG)
    if weights.name in STANDARD_WEIGHTS and config.is_file() and not is_rwkv(config):
        return LanguageSource(str(weights.parent.absolute()), trust_remote_code), downloaded
    return str(path) if downloaded else given, downloaded


def _gguf_file(source: ModelSource) -> Path | None:
    """For a source that needs no download."""
    if not isinstance(source, str) or is_preset(source):
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib raises for an unknown user.
    with contextlib.suppress(InputError, OSError, ValueError):
        weights = weights_in(path) if path.is_dir() else path
        return weights if is_gguf(weights) else None
    return None


def looks_like_transformers(given: str) -> bool:
    """A quick guess, which downloads and imports nothing."""
    has_config = os.path.isfile(os.path.join(given, CONFIG))  # noqa: PTH113, PTH118 - pathlib may raise.
    is_hub_id = given.count("/") == 1 and not given.endswith((".pth", ".safetensors", ".gguf"))
    return given.lower() in LANGUAGE_PRESETS or ("rwkv" not in given.lower() and (has_config or is_hub_id))


def names_gguf(given: str) -> bool:
    return given.lower().endswith(".gguf") or bool(_gguf_file(given))


def with_random_prompt(source: ModelSource, seed: int, tokens: int) -> Workload:
    model = load_model(source, seed)
    return Workload(
        source, model, _info(source, model, model.name), tuple(_random_prompt(model, seed, tokens))
    )


def _random_prompt(model: Model, seed: int, tokens: int) -> list[int]:
    return np.random.default_rng([seed, 0]).integers(model.vocab, size=tokens).tolist()


def make_workload(
    given: str,
    text: str | None,
    options: RunOptions,
    precheck: Callable[[Model], None] = lambda _: None,
    read_text: ReadText | None = None,
    use: Use = "whole",
) -> Workload:
    """`precheck` may refuse the model before its weights are read. With `read_text`, it is for llama.cpp."""
    source: ModelSource
    source, downloaded = find_model(given, options.trust_remote_code, for_mlx=use == "mlx")
    if use == "mlx" and isinstance(source, LanguageSource):
        source = MlxSource(_language(given).folder_of(source, options.seed), source.trust_remote_code)
    if read_text and (file := _gguf_file(source)):
        source = GgufSource(file.absolute())
    model = load_model(source, options.seed, use)
    # A folder in the hub's cache is named after a commit.
    name = given if downloaded and Path(model.name).is_dir() else model.name
    precheck(model)
    # An untrained preset has no tokenizer. Its prompt is encoded as bytes, and its output is shown as ids.
    untrained = given.lower() in (*PRESETS, *LANGUAGE_PRESETS)
    tokenizer: Tokenizer | None = None
    own_tokens: list[int] | None = None
    has_vocabulary = False
    if isinstance(model, GgufModel) and read_text:
        has_vocabulary = model.has_vocabulary and options.tokenizer is None
        read = read_text(model.path, (DEFAULT_PROMPT if text is None else text) if has_vocabulary else None)
        if has_vocabulary and read:
            own_tokens, tokenizer = read[0], Pieces(read[1])
        elif has_vocabulary:  # Each run will say why llama.cpp cannot run.
            text = None
    if isinstance(source, LanguageSource) and options.tokenizer is None:
        tokenizer = _language(given).load_tokenizer(source, model.vocab)
    elif not has_vocabulary and (options.tokenizer is not None or not untrained):
        tokenizer = choose_tokenizer(options.tokenizer, model, downloaded)
    encoder = tokenizer or (plain_bytes() if untrained else None)
    if text is None and tokenizer and options.prompt_tokens is None:
        text = DEFAULT_PROMPT

    if text is None:
        prompt = _random_prompt(model, options.seed, options.prompt_tokens or DEFAULT_PROMPT_TOKENS)
    elif encoder is None:
        raise InputError(
            f"A text prompt needs the tokenizer of {model.name}. {how_to_get(usual_tokenizer(model))} "
            "Or use --prompt-tokens N for random tokens."
        )
    else:
        prompt = encoder.encode(text) if own_tokens is None else own_tokens
    if not 0 < len(prompt) <= MOST_TOKENS:
        raise InputError(f"The prompt is {len(prompt):,} tokens long. Give 1 to {MOST_TOKENS:,} tokens.")
    if model.context and len(prompt) + options.tokens > model.context:
        raise InputError(
            f"{given} reads at most {model.context:,} tokens, but the prompt has {len(prompt):,} and "
            f"--tokens is {options.tokens:,}. Shorten the prompt, or lower --tokens."
        )
    ids: dict[str, Sequence[int]] = {}
    if options.original and tokenizer and text is not None and options.tokenizer is None:
        ids[text] = prompt
        if isinstance(source, LanguageSource):
            ids[_HARD_TEXT] = tokenizer.encode(_HARD_TEXT)
        elif isinstance(source, GgufSource) and read_text and not _is_rwkv(model):
            ids |= {_HARD_TEXT: read[0]} if (read := read_text(source.path, _HARD_TEXT)) else {}
    original = None if options.original is None else _original_of(model, ids, options)
    info = _info(source, model, name, preset=given.lower() in LANGUAGE_PRESETS)
    return Workload(source, model, info, tuple(prompt), text, tokenizer, original)


def _is_rwkv(model: Model) -> bool:
    return model.kind == "rwkv" or bool(getattr(model, "rwkv", None))


def _original_of(port: Model, ids: Mapping[str, Sequence[int]], options: RunOptions) -> Original:
    """`ids` are those of the port's tokenizer, by text."""
    given = str(options.original)
    source, downloaded = find_model(given, options.trust_remote_code)
    model = load_model(source, options.seed, "blockwise")
    fix = "For --original, give the model that was converted."
    if _is_rwkv(port) != (model.kind == "rwkv"):
        raise InputError(f"Only one of {port.name} and {given} is RWKV. {fix}")
    if port.width != model.width:
        raise InputError(f"{port.name} has a width of {port.width:,}, but {given} has {model.width:,}. {fix}")
    tokenizer: Tokenizer | None = None
    if isinstance(source, LanguageSource):
        tokenizer = _language(given).load_tokenizer(source, model.vocab)
    elif given.lower() not in PRESETS:
        tokenizer = choose_tokenizer(None, model, downloaded)
    both = {text: (own, tokenizer.encode(text)) for text, own in ids.items()} if tokenizer else {}
    passage = _random_prompt(model, options.seed + 1, len(_PASSAGE.split()))
    if tokenizer:
        passage = tokenizer.encode(DEFAULT_PROMPT + _PASSAGE)[len(tokenizer.encode(DEFAULT_PROMPT)) :]
    return Original(given, model, both, min(tokenizer.size, model.vocab) if tokenizer else 0, tuple(passage))


def _info(source: ModelSource, model: Model, path: str, preset: bool = False) -> ModelInfo:
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 - resolve() would follow links.
    sizes = (model.layers, model.width, model.vocab, model.parameters)
    preset = preset or isinstance(source, Shape) or is_preset(source) or model.name in LANGUAGE_PRESETS
    digest = fingerprint(model)
    warn_of_zeros(getattr(model, "rwkv", None) or model)  # A GGUF file may hold RWKV.
    return ModelInfo(name, model.version, *sizes, digest, preset, model.architecture)
