"""What is to be run: a model, with its tokenizer and its prompt."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import reference
from harness._options import MOST_TOKENS
from harness._results import ModelInfo
from harness._tokenizers import Tokenizer, choose_tokenizer, how_to_get, plain_bytes, usual_tokenizer
from reference._errors import InputError
from reference._model import Model, assemble, fingerprint
from reference._presets import PRESETS, Shape, make_tensors

DEFAULT_PROMPT = "The rain had stopped, and"
DEFAULT_PROMPT_TOKENS = 24
MOST_CHARACTERS = 8 * MOST_TOKENS
"""Refused before any tokenizing: no real text fits more characters than this into the token limit."""


Source = str | Shape
"""What a worker can load a model from."""


@dataclass(frozen=True)
class Subject:
    source: Source
    model: Model
    info: ModelInfo
    prompt: tuple[int, ...]
    prompt_text: str | None
    tokenizer: Tokenizer | None
    """None where the output cannot be shown as text."""


def read_prompt(options: Namespace) -> str | None:
    given = [options.prompt, options.prompt_file, options.prompt_tokens]
    if len(given) - given.count(None) > 1:
        raise InputError("Give only one of --prompt, --prompt-file and --prompt-tokens.")
    text: str | None = options.prompt
    name = "The prompt"
    if options.prompt_file is not None:
        name = f"The prompt file {options.prompt_file}"
        try:
            with Path(options.prompt_file).open(encoding="utf-8-sig", errors="surrogateescape") as file:
                text = file.read(MOST_CHARACTERS + 1)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}. Check the path.") from error
    if text is None:
        return None
    if not text:
        raise InputError(f"{name} is empty. Give some text, or use --prompt-tokens N for random tokens.")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{name} has over {MOST_CHARACTERS:,} characters, which is the limit. Shorten it.")
    if "\0" in text or text != text.encode(errors="replace").decode():
        raise InputError(f"{name} is not UTF-8; it may be UTF-16 or a code page. Save it as UTF-8.")
    return text


def load_model(source: Source, seed: int) -> Model:
    if isinstance(source, Shape):
        return assemble(f"rwkv{source.version}-{source.layers}x{source.width}", make_tensors(source, seed))
    return reference.load(source, seed=seed)


def with_random_prompt(source: Source, seed: int, tokens: int) -> Subject:
    model = load_model(source, seed)
    return _subject(source, model, _random_prompt(model, seed, tokens), None, None)


def _random_prompt(model: Model, seed: int, tokens: int) -> list[int]:
    return np.random.default_rng([seed, 0]).integers(model.vocab, size=tokens).tolist()


def make_subject(source: str, text: str | None, options: Namespace) -> Subject:
    model = reference.load(source, seed=options.seed)
    preset = source.lower() in PRESETS
    # A preset is untrained, so no text is its own: bytes will do for a prompt, and its output stays ids.
    tokenizer = None if preset and options.tokenizer is None else choose_tokenizer(options.tokenizer, model)
    encoder = tokenizer or (plain_bytes() if preset else None)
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
        prompt = encoder.encode(text)
    if not 0 < len(prompt) <= MOST_TOKENS:
        raise InputError(
            f"The prompt is {len(prompt):,} tokens long. Give one of 1 to {MOST_TOKENS:,} tokens."
        )
    return _subject(source, model, prompt, text, tokenizer)


def _subject(
    source: Source, model: Model, prompt: Sequence[int], text: str | None, tokenizer: Tokenizer | None
) -> Subject:
    preset = isinstance(source, Shape) or source.lower() in PRESETS
    parameters = sum(tensor.size for tensor in model._tensors.values())
    name = Path(model.name).name
    info = ModelInfo(
        name, model.version, model.layers, model.width, model.vocab, parameters, fingerprint(model), preset
    )
    return Subject(source, model, info, tuple(prompt), text, tokenizer)
