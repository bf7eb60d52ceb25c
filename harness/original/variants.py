"""Changes to the original that explain the commonest mistakes in a port, if the port then agrees with it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

Variant = Callable[[nn.Module, contextlib.ExitStack], Any]
"""Changes a copy of the model. Whatever else it changes lasts until the stack closes."""

_EPS_NAMES = ("variance_epsilon", "eps")
_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
_USUAL_BASES = (1e4, 1e5, 5e5, 1e6, 5e6, 1e7)
_TANH_GELUS = ("GELUTanh", "NewGELUActivation", "PytorchGELUTanh", "FastGELUActivation")


def known_variants(model: Any) -> Iterator[tuple[str, Variant]]:
    """Each with the words that complete "The port agrees with the original if that ..."."""
    for eps in _USUAL_EPS:
        yield f"uses an eps of {eps:g} in its norms", functools.partial(_set, _EPS_NAMES, eps)
    if any(name.endswith("inv_freq") for name, _ in model.named_buffers()):
        yield "rotates neighbouring pairs of each head, and not its two halves", _rotate_neighbours
        for base in _USUAL_BASES:
            yield f"uses a rotary base of {base:,.0f}, with no scaling", functools.partial(_set_base, base)
    config = model.config.get_text_config()
    if "long_factor" in (getattr(config, "rope_parameters", None) or {}):
        yield "uses the rotary factors for long texts in short ones too", _with_long_factors
    if getattr(config, "sliding_window", None):
        yield "has no sliding window", _without_window
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "final_logit_softcapping", None):
        yield "has no cap on its scores and logits", _without_caps


def swap_gelu(model: nn.Module) -> bool:
    """Replaces each exact GELU by its approximation with tanh, or the reverse. False if there is none."""
    swapped = False
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            kind = type(child).__name__
            if kind in (*_TANH_GELUS, "GELU", "GELUActivation"):
                has_tanh = kind in _TANH_GELUS or getattr(child, "approximate", None) == "tanh"
                setattr(parent, name, nn.GELU("none" if has_tanh else "tanh"))
                swapped = True
    return swapped


def _set(names: tuple[str, ...], value: float | None, model: nn.Module, stack: contextlib.ExitStack) -> None:
    for module in model.modules():
        for name in vars(module).keys() & names:
            setattr(module, name, value)


def _set_base(base: float, model: nn.Module, stack: contextlib.ExitStack) -> None:
    for name, x in model.named_buffers():
        if name.endswith("inv_freq"):
            x.copy_(base ** -(torch.arange(len(x), dtype=torch.float64) / len(x)))
    _set(("attention_scaling",), 1.0, model, stack)


def _with_long_factors(model: Any, stack: contextlib.ExitStack) -> None:
    rope = model.config.get_text_config().rope_parameters
    short, long = (torch.tensor(rope[key], dtype=torch.float64) for key in ("short_factor", "long_factor"))
    for name, x in model.named_buffers():
        if name.endswith("inv_freq"):
            x.mul_(short / long)


def _rotate_neighbours(model: nn.Module, stack: contextlib.ExitStack) -> None:
    code = sys.modules[type(model).__module__]
    if rotate := getattr(code, "apply_rotary_pos_emb", None):

        def as_halves(x: torch.Tensor) -> torch.Tensor:
            return torch.cat([x[..., 0::2], x[..., 1::2]], -1)

        def changed(q: torch.Tensor, k: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return rotate(as_halves(q), as_halves(k), *args, **kwargs)

        stack.enter_context(mock.patch.object(code, "apply_rotary_pos_emb", changed))


def _without_window(model: Any, stack: contextlib.ExitStack) -> None:
    model.config.get_text_config().sliding_window = 1 << 30


def _without_caps(model: Any, stack: contextlib.ExitStack) -> None:
    model.config.get_text_config().final_logit_softcapping = None
    _set(("attn_logit_softcapping",), None, model, stack)
