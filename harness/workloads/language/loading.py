"""Loads a language model and its tokenizer, and refuses one that cannot be checked."""

import atexit
import contextlib
import functools
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.auto import modeling_auto

from harness.core import first_few, first_sentence
from harness.workloads.language.running import is_recurrent
from harness.workloads.language_model import LANGUAGE_PRESETS, LanguageModel, LanguageSource
from harness.workloads.port_names import is_for_text
from harness.workloads.tokenizers import Tokenizer
from reference import InputError, Stored, Tensor
from reference.loading import CONFIG, read_json

_USE_WATCH = "Check it with crosscheck.check_model, or its script with `crosscheck watch`."
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


@contextlib.contextmanager
def explained(
    what: object, fix: str = "Download it again, or run: pip install -U transformers"
) -> Iterator[None]:
    """transformers raises many types of exception for a file that it cannot use."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_sentence(str(error))}"
        raise InputError(
            f"transformers {transformers.__version__} cannot load {what} ({cause}). {fix}"
        ) from error


def check_config(path: Path, trust_remote_code: bool, for_mlx: bool = False) -> None:
    """Makes every check that needs no weights. It runs none of the model's own code."""
    settings = read_json(path)
    kind, own_code = str(settings["model_type"]), "AutoModelForCausalLM" in (settings.get("auto_map") or ())
    if json.detect_encoding(path.read_bytes()) != "utf-8":
        raise InputError(f"transformers cannot read {path} in its encoding. Save it as UTF-8 without a BOM.")
    if "quantization" in settings and not for_mlx:
        raise InputError(f"{path} describes a model that MLX quantised. Run it with --engine mlx.")
    if settings.get("quantization_config") and "quantization" not in settings:
        raise InputError(f"{path} describes quantised weights. Give the original model. Or: {_USE_WATCH}")
    if own_code and trust_remote_code:
        return
    if own_code and kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{path} describes a {kind!r} model, which needs the Python code that came with it. "
            "Read that code. If you trust it, add --trust-remote-code."
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{path} describes a {kind!r} model, which transformers {transformers.__version__} does not "
            "know. Run: pip install -U transformers"
        )
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not settings.get("is_decoder")
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if is_encoder or settings.get("is_encoder_decoder") or not is_causal:
        raise InputError(
            f"{path} describes a {kind!r} model, which is not a causal language model. {_USE_WATCH}"
        )


def in_dtype(dtype: torch.dtype | str) -> dict[str, Any]:
    """For `from_pretrained`. Releases before 4.56 know the argument only by its old name."""
    return {"dtype" if Version(transformers.__version__).release >= (4, 56) else "torch_dtype": dtype}


def load_module(source: LanguageSource, seed: int, dtype: torch.dtype | str = "auto") -> Any:
    """On the CPU, as `from_pretrained` gives it in that dtype."""
    if source.place in LANGUAGE_PRESETS:
        with _disable_current_modes():
            made = _seeded(source.place, seed)
        return pretrained(type(made), source, dtype, config=made.config, state_dict=made.state_dict())
    check_config(Path(source.place, CONFIG), source.trust_remote_code)
    trust = source.trust_remote_code
    return pretrained(transformers.AutoModelForCausalLM, source, dtype, trust_remote_code=trust)


def pretrained(model_class: Any, source: LanguageSource, dtype: torch.dtype | str, **options: Any) -> Any:
    """Calls `from_pretrained`, and refuses a checkpoint that lacks weights."""
    place = None if "state_dict" in options else source.place
    # A planted fault must not change the weights.
    with explained(source.place), _disable_current_modes():
        module, info = model_class.from_pretrained(
            place, output_loading_info=True, **in_dtype(dtype), **options
        )
    if missing := sorted(info["missing_keys"]):
        raise InputError(
            f"{source.place} lacks the weights {first_few(missing)}. transformers would fill them with "
            "random values, which gives gibberish on any device. Give a whole checkpoint."
        )
    return module.eval()


@functools.cache
def _saved_preset(preset: str, seed: int) -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory(prefix="crosscheck-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    with explained(preset, "Free some space, or set another TMPDIR."), _disable_current_modes():
        _seeded(preset, seed).save_pretrained(Path(folder.name, preset))
    return folder


def folder_of(source: LanguageSource, seed: int) -> str:
    """A preset is saved in a temporary folder, which lasts as long as this process."""
    if source.place not in LANGUAGE_PRESETS:
        return source.place
    return str(Path(_saved_preset(source.place, seed).name, source.place))


def _seeded(preset: str, seed: int) -> Any:
    """With the usual small initial weights, the layers would hardly affect the output."""
    kind, settings = LANGUAGE_PRESETS[preset]
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **settings, **special)
        module = transformers.AutoModelForCausalLM.from_config(config)
        for weight in module.parameters():
            weight += 0.08 * torch.randn_like(weight)
    return module


def load_language_model(source: LanguageSource, seed: int) -> LanguageModel:
    module = load_module(source, seed)
    tensors = {name: as_stored(weight) for name, weight in module.named_parameters() if weight.numel()}
    return describe(source.place, module, tensors)


def describe(name: str, module: Any, tensors: Mapping[str, Tensor]) -> LanguageModel:
    """Needs only the shapes of the module's weights."""
    config, embedding = module.config.get_text_config(), module.get_input_embeddings().weight
    lists = [(path, inner) for path, inner in module.named_modules() if isinstance(inner, nn.ModuleList)]
    lists = [(path, inner) for path, inner in lists if is_for_text(path)]
    path, blocks = max(lists, key=lambda pair: sum(x.numel() for x in pair[1].parameters()), default=("", ()))
    head = getattr(module.get_output_embeddings(), "weight", embedding)
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return LanguageModel(
        name,
        module.config.model_type,
        len(blocks),
        getattr(config, "hidden_size", None) or embedding.shape[1],
        len(head),
        group_norm_eps=0.0,
        sizes={},
        tensors=tensors,
        architecture=type(module).__name__,
        module=module,
        context=context if context and context > 0 else None,
        blocks=path,
        recurrent=is_recurrent(module),
    )


def as_stored(weight: torch.Tensor) -> Stored:
    with _disable_current_modes():
        x = torch.atleast_1d(weight.detach())
        return Stored(x.view(torch.int16).numpy().view(np.uint16) if x.dtype == torch.bfloat16 else x.numpy())


def load_tokenizer(source: LanguageSource, vocab: int) -> Tokenizer | None:
    if source.place in LANGUAGE_PRESETS or not any(Path(source.place, x).is_file() for x in _TOKENIZER_FILES):
        return None
    try:
        with explained(f"the tokenizer in {source.place}", "The prompt is random tokens instead."):
            own = transformers.AutoTokenizer.from_pretrained(
                source.place, trust_remote_code=source.trust_remote_code
            )
    except InputError as error:
        warnings.warn(str(error), stacklevel=1)
        return None
    return _OwnTokenizer(own, vocab)


class _OwnTokenizer:
    def __init__(self, tokenizer: Any, vocab: int) -> None:
        self._tokenizer, self._vocab, self.size = tokenizer, vocab, len(tokenizer)

    def encode(self, text: str) -> list[int]:
        """With the start token, if the model was trained with one."""
        tokens = self._tokenizer(text, verbose=False).input_ids
        if max(tokens, default=0) >= self._vocab:
            raise InputError(
                f"The tokenizer gives the id {max(tokens):,}, but the model has {self._vocab:,} ids. "
                "Give the one that the model was trained with, or use --prompt-tokens N."
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        if all(token < self.size for token in tokens):
            return self._tokenizer.decode(list(tokens))
        return "".join(self.decode([token]) if token < self.size else f"<{token}>" for token in tokens)
