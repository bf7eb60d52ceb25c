"""Loads RWKV-7 into mlx-lm's model of it, and names what its modules show after the reference's sites."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from harness.backends.mlx.arrays import DTYPES, read_back
from harness.backends.mlx.loading import from_mlx_lm, load_folder
from harness.backends.mlx.recording import recording
from harness.core import FORMATS, EngineFailure
from harness.numerics import MlxArithmetic
from reference import Floats, Model, ops
from reference.loading import from_fla_name, is_mlx_folder

_KERNEL_LANES = 32
"""mlx-lm's Metal kernel gives each of this many threads an equal part of a head, and drops the rest."""

_PROJECTIONS = {"r": "receptance", "k": "key", "v": "value"}
_BLOCK_SITES = {
    "pre_norm": "ln0",
    "attn_norm": "ln1",
    "attn.token_shift": "att.shift",
    **{f"attn.{x}_proj.input": f"att.x_{x}" for x in _PROJECTIONS},
    **{f"attn.{x}_proj": f"att.{name}" for x, name in _PROJECTIONS.items()},
    **{f"attn.{x}_lora.input": f"att.x_{x}" for x in "wag"},
    **{f"attn.{x}_lora.lora.0": f"att.{x}1" for x in "wavg"},
    **{f"attn.{x}_lora": f"att.{x}0" for x in "wav"},
    "attn.w_lora.lora.2.input": "att.w1.tanh",
    "attn.g_lora.lora.2.input": "att.g1.sigmoid",
    "attn.g_lora": "att.g2",
    "attn.g_norm.input": "att.wkv",
    "attn.g_norm": "att.ln_x",
    "attn.o_proj.input": "att.gated",
    "attn.o_proj": "att.output",
    "ffn_norm.input": "att.residual",
    "ffn_norm": "ln2",
    "ffn.token_shift": "ffn.shift",
    "ffn.key.input": "ffn.x_k",
    "ffn.key": "ffn.key",
    "ffn.value.input": "ffn.key.relu2",
    "ffn.value": "ffn.value",
    "": "ffn.residual",
}
_OTHER_SITES = {"model.embeddings": "emb", "model.norm": "ln_out"}
_RECURRENCE = ("self", "r", "w", "k", "v", "a", "b", "state")
"""The parameters of the time mix's private method `_wkv7`. If a release changes them, it is not recorded."""


def load(model: Model, dtype: str) -> tuple[Any, MlxArithmetic]:
    if why := _why_not(model):
        raise EngineFailure.unsupported(f"cannot run this model: mlx-lm {why}. Use another engine.")
    module, notes = None, []
    if model.folder:
        try:
            module = load_folder(model.folder, dtype)
        except EngineFailure:
            if is_mlx_folder(model.folder):
                raise
            notes.append("mlx-lm does not load this folder as it is, so Crosscheck gave it the weights.")
    if module is None:
        module = _from_tensors(model, dtype)
    eps = module.layers[0].attn.g_norm.eps
    if math.isclose(eps, model.group_norm_eps):
        eps = model.group_norm_eps
    else:
        notes.append(f"This model's GroupNorm eps is {model.group_norm_eps:g}, but mlx-lm uses {eps:g}.")
    if dtype != "fp32":
        notes.append(f"mlx-lm keeps RWKV's state and decay in {dtype}, where other engines use fp32.")
    return module, MlxArithmetic(FORMATS[dtype], group_norm_eps=eps, notes=tuple(notes))


def _why_not(model: Model) -> str | None:
    if model.version != "7":
        return f"has only RWKV-7, and this is RWKV-{model.version}"
    if model.has_tuned_state:
        return "starts from a state of zeros, and this model has a tuned state"
    if model.sizes["att"] != model.width:
        return "needs a time mix that is as wide as the model"
    if model.sizes["head"] % _KERNEL_LANES and mx.default_device() == mx.gpu and mx.metal.is_available():
        return f"needs a head size that is a multiple of {_KERNEL_LANES} on Metal, not {model.sizes['head']}"
    return None


def _from_tensors(model: Model, dtype: str) -> Any:
    rwkv7, sizes = from_mlx_lm("models.rwkv7"), model.sizes
    module = rwkv7.Model(
        rwkv7.ModelArgs(
            model_type="rwkv7",
            vocab_size=model.vocab,
            hidden_size=model.width,
            intermediate_size=sizes["ffn"],
            norm_eps=ops.LAYER_NORM_EPS,
            head_dim=sizes["head"],
            num_hidden_layers=model.layers,
            a_low_rank_dim=sizes["a_rank"],
            v_low_rank_dim=sizes.get("v_rank", 0),
            gate_low_rank_dim=sizes["g_rank"],
            decay_low_rank_dim=sizes["w_rank"],
        )
    )
    weights = []
    for path, shape in [(path, x.shape) for path, x in tree_flatten(module.parameters())]:
        name = from_fla_name(path)
        values = model.tensors[name].read()
        values = np.ascontiguousarray(values.T if name.endswith(("1", "2")) else values).reshape(shape)
        mx.eval(x := mx.array(values).astype(DTYPES[dtype]))
        weights.append((path, x))
    return module.load_weights(weights).eval()


@contextlib.contextmanager
def recording_sites(module: Any, tokens: int) -> Iterator[dict[str, Floats]]:
    """The sites are there once the block has ended. A call shows only its last position's state."""
    time_mix, arrays = type(module.layers[0].attn), {}
    recurrence: Any = getattr(time_mix, "_wkv7", lambda: None)

    def recorded(self: Any, r: Any, w: Any, k: Any, v: Any, a: Any, b: Any, state: Any) -> Any:
        y, following = recurrence(self, r, w, k, v, a, b, state)
        shown = {"decay": w, "k_a": k, "k_k.normalize": a, "state": following}
        shown |= {"value.residual": v} if self.layer_idx else {}
        arrays.update({f"blocks.{self.layer_idx}.att.{site}": x for site, x in shown.items()})
        return y, following

    sites: dict[str, Floats] = {}
    known = tuple(inspect.signature(recurrence).parameters) == _RECURRENCE
    patch = mock.patch.object(time_mix, "_wkv7", recorded) if known else contextlib.nullcontext()
    with patch, recording(module) as seen:
        yield sites
    arrays |= {site: x.values for x in seen if (site := _site_of(x.module + x.suffix))}
    for site, x in arrays.items():
        rows = read_back(x).reshape(1 if site.endswith("state") else tokens, -1)
        sites[site] = -rows if site.endswith("normalize") else rows  # The recurrence takes it negated.


def _site_of(path: str) -> str | None:
    if (block := re.fullmatch(r"model\.layers\.(\d+)\.?(.*)", path)) and block[2] in _BLOCK_SITES:
        return f"blocks.{block[1]}.{_BLOCK_SITES[block[2]]}"
    return _OTHER_SITES.get(path)
