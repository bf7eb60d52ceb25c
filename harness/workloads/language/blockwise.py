"""A language model that holds the weights of one block at a time, so that it need not fit into memory."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from harness.workloads.language.loading import (
    as_stored,
    check_config,
    describe,
    explained,
    folder_of,
    in_dtype,
    pretrained,
)
from harness.workloads.language_model import BlockwiseModel, LanguageModel, LanguageSource, Weights
from reference import Floats, InputError, Stored, Tensor
from reference.loading import CONFIG

_SMALL_MODEL = 1 << 26
"""In bytes, which is less than one block of most models."""


def load_blockwise(source: LanguageSource, seed: int, kept_bytes: int = _SMALL_MODEL) -> BlockwiseModel:
    """A model that takes at most `kept_bytes` keeps the blocks that it has read, to run again sooner."""
    folder = replace(source, place=folder_of(source, seed))
    check_config(Path(folder.place, CONFIG), source.trust_remote_code)
    model = without_weights(folder)
    checkpoint = _Checkpoint(folder, model, kept_bytes)
    tensors = {
        name: _InCheckpoint(name, tuple(x.shape) or (1,), checkpoint, model.layer_of(name))
        for name, x in model.module.named_parameters()
        if x.numel()
    }
    return with_weights(replace(model, name=source.place, tensors=tensors), checkpoint)


def without_weights(source: LanguageSource) -> BlockwiseModel:
    """Its parameters are on the meta device. Buffers that no file holds, such as frequencies, have values."""

    def on_meta(module: nn.Module, name: str, x: nn.Parameter) -> nn.Parameter:
        return x if x.is_meta else nn.Parameter(x.to("meta"), x.requires_grad)

    trust = {"trust_remote_code": source.trust_remote_code}
    with explained(source.place), _disable_current_modes(), torch.random.fork_rng(devices=[]):
        config = transformers.AutoConfig.from_pretrained(source.place, **trust)
        with nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
            # Only eager attention has every term. The fused kinds leave out a cap on the scores.
            module = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", **in_dtype(torch.float32), **trust
            )
    model = describe(source.place, module.eval(), {})
    if not model.layers:
        raise InputError(f"{source.place} has no list of blocks. Check it with crosscheck.check_model.")
    shapes = {name: tuple(x.shape) for name, x in module.state_dict().items()}
    return BlockwiseModel(**{x.name: getattr(model, x.name) for x in fields(LanguageModel)}, shapes=shapes)


def with_weights(model: BlockwiseModel, weights: Weights) -> BlockwiseModel:
    """The same model, with a new module that reads these weights."""
    placeholders = {id(x): nn.Parameter(torch.empty(0), False) for x in model.module.parameters()}
    module = copy.deepcopy(model.module, placeholders)
    loader = _Loader(model, weights, module)
    for layer, block in enumerate(module.get_submodule(model.blocks)):
        _set_hooks(block, _Load(loader, layer, f"{model.blocks}.{layer}."))
    _set_hooks(module, _Load(loader, None, ""))
    _set_hooks(module.get_input_embeddings(), _LoadRows(loader, loader.embedding, ""))
    if loader.head:
        module.set_output_embeddings(_Head(loader, module.get_output_embeddings()))
    return replace(model, module=module, weights=weights)


def embedding_and_head(module: Any) -> tuple[str, str | None]:
    """The names of their weights."""
    paths = {inner: path for path, inner in module.named_modules()}
    head = module.get_output_embeddings()
    head_weight = f"{paths[head]}.weight" if isinstance(head, (nn.Linear, _Head)) else None
    return f"{paths[module.get_input_embeddings()]}.weight", head_weight


class _Checkpoint:
    """Lets transformers load one block, since only it knows how a checkpoint's tensors become parameters."""

    def __init__(self, source: LanguageSource, model: BlockwiseModel, kept_bytes: int) -> None:
        self._source, self._model = source, model
        self._keeps_all = sum(4 * x.numel() for x in model.module.parameters()) <= kept_bytes
        self._loaded: dict[int | None, Mapping[str, Tensor]] = {}
        self._empty: dict[bool, nn.Module] = {}
        """Models without weights, by `layer is None`, since the dtype and the tying of weights differ."""
        self._tied = _tied_between_blocks(model)

    def __call__(self, layer: int | None) -> Mapping[str, Tensor]:
        if layer not in self._loaded:
            if not self._keeps_all:
                self._loaded = {key: x for key, x in self._loaded.items() if key is None}
            self._loaded[layer] = self._load(layer)
        return self._loaded[layer]

    def _load(self, layer: int | None) -> Mapping[str, Tensor]:
        model, whole = self._model, type(self._model.module)
        outer = [name.removesuffix(".weight") for name in embedding_and_head(model.module) if name]
        tied = {name: source for name, source in self._tied.items() if model.layer_of(name) == layer}
        # Tying the head also ties the blocks, so transformers then needs those. They stay mapped.
        kept = set(map(model.layer_of, [*self._tied, *self._tied.values()])) if layer is None else {layer}
        left_out = [f"{model.blocks}.{other}" for other in range(model.layers) if other not in kept]

        def make_part(module: Any, *args: Any, **kwargs: Any) -> None:
            """Making all the blocks for each one would take longer than loading it, so they are copied."""
            if (empty := self._empty.get(layer is None)) is None:
                empty = self._empty[layer is None] = whole(*args, **kwargs)
            paths = left_out if layer is None else left_out + outer
            copies: dict[int, Any] = {id(empty.get_submodule(path)): nn.Identity() for path in paths}
            copies |= {id(empty.get_parameter(name)): None for name in tied}
            vars(module).update(copy.deepcopy(vars(empty), {**copies, id(empty): module}))

        part = type(whole.__name__, (whole,), {"__init__": make_part, "__module__": whole.__module__})
        config = copy.deepcopy(model.module.config)
        config.dtype = None  # The files' own, in which the embedding and the head stay mapped.
        if layer is not None:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        # A block may mix dtypes, and fp32 holds them all.
        module = pretrained(part, self._source, "auto" if layer is None else torch.float32, config=config)
        own = {name: as_stored(x) for name, x in module.state_dict().items() if model.layer_of(name) == layer}
        return own | {name: self(model.layer_of(source))[source] for name, source in tied.items()}


def _tied_between_blocks(model: BlockwiseModel) -> dict[str, str]:
    """Each weight that a block shares with an earlier one, as in Zamba, and its name there."""
    first = {id(x): name for name, x in model.module.named_parameters()}
    sources = {name: first[id(x)] for name, x in model.module.named_parameters(remove_duplicate=False)}
    return {name: x for name, x in sources.items() if model.layer_of(name) != model.layer_of(x)}


class _InCheckpoint(Tensor):
    def __init__(self, name: str, shape: tuple[int, ...], weights: Weights, layer: int | None) -> None:
        self.shape, self._name, self._weights, self._layer = shape, name, weights, layer

    def rows(self, start: int, stop: int) -> Floats:
        return self._weights(self._layer)[self._name].rows(start, stop)


class _Loader:
    """Copies of a module share it."""

    def __init__(self, model: BlockwiseModel, weights: Weights, module: Any) -> None:
        self.weights, self.shapes = weights, model.shapes
        self.embedding, self.head = embedding_and_head(module)

    def __deepcopy__(self, memo: Any) -> "_Loader":
        return self


class _Load:
    """The hooks that give a module its weights before it runs, and take them away after."""

    def __init__(self, loader: _Loader, part: Any, prefix: str) -> None:
        self._loader, self._part, self._prefix = loader, part, prefix

    def _tensors(self, module: nn.Module) -> Iterator[tuple[torch.Tensor, str, Tensor]]:
        loader, own = self._loader, module.state_dict(keep_vars=True, prefix=self._prefix)
        for name, tensor in loader.weights(self._part).items():
            if name not in (loader.embedding, loader.head):
                yield own[name], name, tensor

    def before(self, module: nn.Module, args: Any) -> Any:
        with _disable_current_modes():
            for x, name, tensor in self._tensors(module):
                x.data = _as_torch(tensor).reshape(self._loader.shapes[name])
            # A convolution compares its bias's dtype with its input's before any op runs.
            for inner in module.modules() if self._part is not None else ():
                if isinstance(inner, nn.Conv1d) and inner.bias is not None:
                    inner.bias.data = inner.bias.double()

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        with _disable_current_modes():
            for x in module.parameters():
                x.data = torch.empty(0)


class _LoadRows(_Load):
    """An embedding gets only the rows that it is about to look up."""

    def before(self, module: nn.Module, args: Any) -> Any:
        table = self._loader.weights(None)[self._part]
        with _disable_current_modes():
            ids, places = args[0].unique(return_inverse=True)
            rows = np.concatenate([table.rows(token, token + 1) for token in ids.tolist()])
            module.weight, module.padding_idx = nn.Parameter(torch.from_numpy(rows), False), None  # type: ignore[assignment]
        return (places, *args[1:])


class _Head(nn.Module):
    """Reads its weight a tile at a time. Dequantised, that may be larger than any block."""

    def __init__(self, loader: _Loader, linear: Any) -> None:
        super().__init__()
        self._loader, self.weight, self.bias = loader, linear.weight, linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tiles = self._loader.weights(None)[str(self._loader.head)].tiles()
        y = torch.cat([nn.functional.linear(x, _as_torch(Stored(tile))) for tile in tiles], -1)
        return y if self.bias is None else y + self.bias


def _set_hooks(module: nn.Module, load: _Load) -> None:
    """Replaces those that the module had for other weights."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), _Load)]:
            del hooks[key]
    module.register_forward_pre_hook(load.before)
    module.register_forward_hook(load.after)


def _as_torch(tensor: Tensor) -> torch.Tensor:
    array = tensor.array if isinstance(tensor, Stored) else tensor.read()
    with warnings.catch_warnings(), _disable_current_modes():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # No op writes to it.
        if array.dtype == np.uint16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
