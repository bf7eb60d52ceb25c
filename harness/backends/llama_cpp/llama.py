"""llama.cpp's models, contexts and samplers.

Its parameter structs change between builds. So each is kept as bytes, its fields are found by their default
values, and a context is asked afterwards whether it got them.
"""

import ctypes
import os
import re
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from harness.backends.llama_cpp.build import Build
from harness.backends.llama_cpp.ggml import Library, UnreadableBuild
from harness.core import EngineFailure, Sampling
from harness.ggml import LlamaSettings
from reference import Floats, InputError

MOST_TOKENS = 256
"""In one call. llama.cpp then builds one graph for it."""
_ALL_LAYERS = 999
_REFUSED_SETTINGS = re.compile(r".*(?:requires flash.att|does not divide).*", re.IGNORECASE)


class _Params(ctypes.Structure):
    """Larger than any of the real structs. A function reads and writes only its own part."""

    _fields_ = (("words", ctypes.c_uint64 * 128),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", ctypes.c_int),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")),
        ("spare", c_void_p * 16),
    )


def threads() -> int:
    """One for each physical core, as in llama.cpp's own programs."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return (int(given) if given.isdigit() else 0) or psutil.cpu_count(logical=False) or 1


def unknown_layout(name: str) -> UnreadableBuild:
    return UnreadableBuild(f"its {name} has a layout that Crosscheck does not know")


def _model_params(ggml: Library, devices: Any, has_gpu: bool, repacks: bool) -> _Params:
    params = ggml.function("llama_model_default_params", _Params)()
    first, overrides, layers, split_mode = struct.unpack_from("2P2i", params)
    if (first, overrides, split_mode) != (0, 0, 1) or layers not in (-1, 0, _ALL_LAYERS):
        raise unknown_layout("llama_model_params")
    struct.pack_into("2Pi", params, 0, ctypes.addressof(devices), 0, _ALL_LAYERS if has_gpu else 0)
    if not repacks:  # Of the switches after `use_mmap`, those that are on only make copies of the weights.
        switches = np.frombuffer(params, np.uint8)[66:80]
        switches[switches == 1] = 0
    return params


def _context_params(ggml: Library, length: int, callback: Any, settings: LlamaSettings) -> _Params:
    params = ggml.function("llama_context_default_params", _Params)()
    words = np.frombuffer(params, np.int32)
    at_threads = [n for n in range(4, 16) if words[n : n + 2].tolist() == [4, 4]]
    # cb_eval and its argument are null, and the types of the cache that follow them are both F16.
    at_callback = [n for n in range(12, 48, 2) if words[n : n + 6].tolist() == [0, 0, 0, 0, 1, 1]]
    if words[:4].tolist() != [512, 2048, 512, 1] or not at_threads or not at_callback:
        raise unknown_layout("llama_context_params")
    words[:3], words[at_threads[0] :][:2] = (length, MOST_TOKENS, MOST_TOKENS), threads()
    params.words[at_callback[0] // 2] = ctypes.cast(callback, c_void_p).value or 0
    types = (settings.cache_type_k, settings.cache_type_v)
    words[at_callback[0] + 4 :][:2] = [ggml.number_of("type", name.upper()) for name in types]
    if settings.flash_attn != "auto":
        _set_flash_attention(words, at_callback[0], settings.flash_attn == "on")
    return params


def _set_flash_attention(words: Any, at_callback: int, is_on: bool) -> None:
    """It is the last of four enums that are all -1. Until August 2025 it was the third switch, and off."""
    switches = words[at_callback + 10 :].view(np.uint8)
    if at_enums := [n for n in range(6, at_callback) if words[n : n + 5].tolist() == [-1, -1, -1, -1, 0]]:
        words[at_enums[0] + 3] = is_on
    elif switches[:4].tolist() == [0, 1, 0, 1]:
        switches[2] = is_on
    else:
        raise unknown_layout("llama_context_params")


def prove_layouts(ggml: Library) -> None:
    """Raises `UnreadableBuild`, before anything is passed to the build."""
    _model_params(ggml, c_void_p(), has_gpu=False, repacks=True)
    _context_params(ggml, MOST_TOKENS, None, LlamaSettings())
    one = ggml.function("llama_batch_get_one", _Batch, "p", "i")(64, 3)
    made = ggml.function("llama_batch_init", _Batch, "i", "i", "i")(3, 0, 1)
    filled = [bool(getattr(made, name)) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")]
    if (one.n_tokens, one.token) != (3, 64) or filled != [True, False, True, True, True, True]:
        raise unknown_layout("llama_batch")
    ggml.function("llama_batch_free", None, _Batch)(made)
    ggml.function("llama_memory_clear", None, "p", "b")


class LlamaModel:
    def __init__(self, build: Build, path: Path, gpu: int | None, repacks: bool = True) -> None:
        """`gpu` is a ggml device. Without `repacks`, the CPU leaves the weights in the mapped file."""
        self.ggml, self._devices, logged = build.ggml, (c_void_p * 2)(gpu, None), len(build.log)
        self.log = build.log
        load = self.ggml.function("llama_model_load_from_file", "p", "s", _Params)
        self.handle = load(os.fsencode(path), _model_params(self.ggml, self._devices, bool(gpu), repacks))
        if not self.handle:
            raise _load_error(path, build.version, "".join(build.log[logged:]))
        self._vocabulary = self.ggml("p llama_model_get_vocab p", self.handle)
        self.vocab: int = self.ggml("i llama_vocab_n_tokens p", self._vocabulary)

    def close(self) -> None:
        self.ggml("- llama_model_free p", self.handle)

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model wants at the start of a text, as `llama-cli` does."""
        data = text.encode()
        tokens = (ctypes.c_int * (len(data) + 8))()
        signature = "i llama_tokenize psipibb"
        return tokens[
            : self.ggml(signature, self._vocabulary, data, len(data), tokens, len(tokens), True, True)
        ]

    def pieces(self) -> dict[int, bytes]:
        text, signature = ctypes.create_string_buffer(1 << 12), "i llama_token_to_piece pipiib"
        sizes = (
            self.ggml(signature, self._vocabulary, n, text, len(text), 0, True) for n in range(self.vocab)
        )
        return {token: ctypes.string_at(text, size) for token, size in enumerate(sizes) if size > 0}


def _load_error(path: Path, version: str, log: str) -> Exception:
    cause = re.search(r"error loading model: (.*)", log) or re.search(r"(?m)^gguf_\w+: (.*)", log)
    why = cause[1].strip() if cause else "it gave no reason"
    if unknown := re.search(r"unknown (model architecture|pre-tokenizer type): '(.*)'", log):
        return InputError(
            f"{path} has the {unknown[1].removeprefix('model ')} {unknown[2]!r}, which llama.cpp {version} "
            "lacks. Update llama.cpp, or name a newer build with --llama-cpp."
        )
    if re.search("allocate|out of .*memory", why, re.IGNORECASE):
        return EngineFailure.out_of_memory()
    return InputError(
        f"llama.cpp {version} cannot load {path}: {why}. Update llama.cpp, or download the file again."
    )


class Context:
    """One sequence of tokens, with its cache. `callback` is ggml's `cb_eval`."""

    def __init__(self, model: LlamaModel, length: int, settings: LlamaSettings, callback: Any = None) -> None:
        self._ggml, self._vocab = model.ggml, model.vocab
        self.cache_digests: dict[int, int] = {}
        """While it is traced: the CRC of each tensor of its cache, after the last write."""
        create = self._ggml.function("llama_init_from_model", "p", "p", _Params)
        logged = len(model.log)
        self.handle = create(model.handle, _context_params(self._ggml, length, callback, settings))
        if not self.handle:
            if refusal := _REFUSED_SETTINGS.search("".join(model.log[logged:])):
                why = refusal[0].rpartition(": ")[2].strip()
                fix = "Use f16 for that cache" + ", or --flash-attn on" * ("flash" in why.lower())
                raise EngineFailure.unsupported(
                    f"cannot use {settings.flags(LlamaSettings())}: {why}. {fix}."
                )
            raise EngineFailure.raised("an error while llama.cpp made a context. Its log says why.")
        told = [self._ggml(f"i llama_n_{name} p", self.handle) for name in ("ubatch", "threads")]
        if told != [MOST_TOKENS, threads()]:
            raise unknown_layout("llama_context_params")

    def close(self) -> None:
        self._ggml("- llama_free p", self.handle)

    def clear(self) -> None:
        self.cache_digests.clear()
        self._ggml("- llama_memory_clear pb", self._ggml("p llama_get_memory p", self.handle), True)

    def decode(self, tokens: Sequence[int]) -> Floats:
        """Returns every token's logits, in llama.cpp's own memory. They change with the next call."""
        ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
        batch = _Batch(len(ids), ids.ctypes.data, logits=wanted.ctypes.data)
        if status := self._ggml.function("llama_decode", "i", "p", _Batch)(self.handle, batch):
            raise EngineFailure.raised(f"an error: llama_decode returned {status}. Its log says why.")
        self._last = self._logits(len(ids))[-1]
        return self._logits(len(ids))

    def _logits(self, count: int) -> Floats:
        if not (address := self._ggml("p llama_get_logits p", self.handle)):
            raise EngineFailure.unsupported("got no logits from this model. Give one that generates text.")
        return np.ctypeslib.as_array(
            ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (count, self._vocab)
        )

    def sample(self, sampling: Sampling | None, history: Any, seed: int) -> int:
        """With llama.cpp's samplers, except for the penalty, whose function's arguments vary by build."""
        ggml, logits, kept = self._ggml, self._last, self._last.copy()
        samplers = [ggml("p llama_sampler_init_greedy")]
        if sampling:
            seen, penalty = np.asarray(history, np.intp), sampling.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
            ggml("- llama_sampler_free p", samplers.pop())
            samplers = [
                ggml("p llama_sampler_init_temp f", sampling.temperature),
                ggml("p llama_sampler_init_top_k i", sampling.top_k),
                ggml("p llama_sampler_init_top_p fz", sampling.top_p, 1),
                ggml("p llama_sampler_init_dist i", seed),
            ]
        chain = ggml("p llama_sampler_chain_init b", True)
        for sampler in samplers:
            ggml("- llama_sampler_chain_add pp", chain, sampler)
        token = ggml("i llama_sampler_sample ppi", chain, self.handle, -1)
        ggml("- llama_sampler_free p", chain)
        logits[:] = kept
        return token
