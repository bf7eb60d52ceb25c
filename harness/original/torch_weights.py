"""Compares the weights and settings of a quantised torch model with its original's."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from harness.core import BF16
from harness.numerics import Precision, match_weight
from harness.original.quantised_modules import fused_modules, is_quantised
from reference import Floats, Stored

_GROUP = 32
_MANY_BITS = 5
"""A group of 32 weights cannot show more, so this stands for any finer grid too."""
_OFF_THE_GRID = 0.01
"""In steps. Rounding to fp32 moves a level far less."""
_CHANCE_REPEATS = 0.002
"""Unrounded fp32 values repeat less often than this, and 8-bit ones over ten times as often."""
_PROBED_COLUMNS = 1024
_SETTINGS = (
    *("kernel_size", "stride", "padding", "padding_mode", "output_padding", "dilation", "groups"),
    *("eps", "num_groups", "negative_slope", "batch_first", "nonlinearity", "ceil_mode", "num_heads"),
)
"""Those of torch's own modules that change a result."""


@dataclass
class ComparedWeights:
    fused: dict[str, list[str]]
    """By a module's path, the later modules whose work it has taken over."""
    quantised: dict[str, int] = field(default_factory=dict)
    """By the path of each quantised module: about how many bits its weights have."""
    wrong: list[tuple[str, str]] = field(default_factory=list)
    """Each weight's name, and how it differs."""
    unpaired: list[str] = field(default_factory=list)
    """The original's parameters that the port does not show."""
    total: int = 0

    @property
    def is_coarse(self) -> bool:
        return bool(self.quantised and np.median(list(self.quantised.values())) < _MANY_BITS)


def compare_weights(port: nn.Module, original: nn.Module) -> ComparedWeights:
    """Of the modules that have the same path in both."""
    ports, found = dict(port.named_modules()), ComparedWeights(fused_modules(port, original))
    taken_over = {path for paths in found.fused.values() for path in paths}
    for path, module in original.named_modules():
        if path in taken_over:
            continue
        if (other := ports.get(path)) is not None and is_quantised(other):
            found.quantised[path] = _MANY_BITS
        for name, expected in _own_weights(module, map(original.get_submodule, found.fused.get(path, ()))):
            actual, full_name = _weight_in(other, name, module), f"{path}.{name}".lstrip(".")
            if actual is None or actual.shape != expected.shape:
                if name in module._parameters and (path in found.quantised or not hasattr(other, name)):
                    found.unpaired.append(full_name)
                continue
            actual = actual.to(expected.device)
            if path in found.fused and name == "bias":  # Its terms may cancel, but their roundings do not.
                is_near = (actual - expected).abs() <= BF16.roundoff * expected.abs().max()
                expected = torch.where(is_near, actual, expected)
            wanted, stored = (torch.atleast_1d(x.detach()).float().cpu().numpy() for x in (expected, actual))
            match = match_weight(Stored(wanted), Stored(stored), None)
            if match and match.wrong and stored.ndim > 1 and (path in found.quantised or _is_rounded(stored)):
                wanted, stored = (x.reshape(len(x), -1) for x in (wanted, stored))
                bits = _bits_of(stored)
                match = match_weight(Stored(wanted), Stored(stored), Precision("", bits, 0))
                found.quantised[path] = min(bits, found.quantised.get(path, bits))
            found.total += 1
            if match and match.wrong:
                found.wrong.append((full_name, match.wrong))
    return found


def wrong_setting(module: nn.Module, port: nn.Module) -> str | None:
    for name in _SETTINGS if type(module).__module__.startswith("torch.") else ():
        expected, actual = (getattr(x, name, None) for x in (module, port))
        if type(expected) is type(actual) and expected != actual:
            return f"its {name} is {actual!r}, and the original's is {expected!r}"
    return None


def _own_weights(module: nn.Module, followers: Iterator[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """With the batch norm folded in, if that is the first of the `followers`."""
    own: dict[str, Tensor] = dict(
        [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    )
    norm = next(followers, None)
    if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.running_var is not None and "weight" in own:
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        axis = int(getattr(module, "transposed", False))
        if own["weight"].shape[axis] == len(scale):
            own["weight"] = (own["weight"].movedim(axis, -1) * scale).movedim(-1, axis)
            centred = own.get("bias", 0) - norm.get_buffer("running_mean")
            own["bias"] = centred * scale + (norm.bias if norm.affine else 0)
    return ((name, x) for name, x in own.items() if x.is_floating_point() and x.numel())


def _weight_in(port: nn.Module | None, name: str, module: nn.Module) -> Tensor | None:
    """The port's values of that weight of `module`, if it shows them."""
    if port is not None and hasattr(port, "get_weight"):  # A recurrent layer of torch.ao.
        return _values({**port.get_weight(), **port.get_bias()}.get(name))  # type: ignore[operator]
    if port is None or not hasattr(port, name):
        return None
    # torch.ao's modules have a method in place of a weight.
    held = own_value() if callable(own_value := getattr(port, name)) else own_value
    if held is None and name == "bias":
        return None if module.bias is None else torch.zeros_like(module.bias)  # type: ignore[arg-type]
    values = _values(held)
    if name == "weight" and (values is None or not isinstance(module, nn.Linear)):
        if isinstance(module, nn.Embedding):
            return _probed(port, module.num_embeddings, True) if values is None else values
        if isinstance(width := getattr(port, "in_features", None), int):
            values = _probed(port, width, False) if values is None else values
            # GPT-2's Conv1D is a linear layer with a transposed weight.
            return values.T if values is not None and type(module).__name__ == "Conv1D" else values
    return values


def _values(x: object) -> Tensor | None:
    """None for packed bytes, and for a quantised vector, which is too short to show its grid."""
    if not isinstance(x, Tensor):
        return None
    if x.is_quantized or hasattr(x, "__tensor_flatten__"):
        try:
            return x.dequantize() if x.dim() > 1 else None
        except (NotImplementedError, RuntimeError):
            return None
    is_packed = getattr(x, "bnb_quantized", False) or x.element_size() == 1
    return x if x.is_floating_point() and not is_packed else None


def _probed(layer: nn.Module, width: int, is_embedding: bool) -> Tensor | None:
    """Whatever its format, a linear layer gives a column of its weight for an input with a single 1."""
    device = next((x.device for x in (*layer.parameters(), *layer.buffers())), None)
    columns = torch.arange(width, device=device)
    try:
        if is_embedding:
            return layer(columns[None])[0]
        # In 16 bits, a large bias would round the weight away.
        with mock.patch.dict(layer._parameters, {"bias": None} if "bias" in layer._parameters else {}):
            bias = layer(torch.zeros(1, width, device=device))
            ones = ((part[:, None] == columns).float() for part in columns.split(_PROBED_COLUMNS))
            return torch.cat([layer(x) - bias for x in ones]).T
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return None


def _is_rounded(weight: Floats) -> bool:
    """Some methods store rounded weights as floats. A row then holds the same values many times."""
    rows = np.sort(weight.reshape(len(weight), -1))
    return int(np.count_nonzero(np.diff(rows) == 0)) > _CHANCE_REPEATS * rows.size


def _bits_of(weight: Floats) -> int:
    """From how many different values neighbours have."""
    # An outlier leaves its neighbours few of int8's levels. Its own row shows that grid.
    row = np.unique(weight[np.abs(weight).max(1).argmax()])
    codes = row / np.diff(row).min(initial=np.inf)
    if np.abs(codes).max().round() in (127, 128) and np.abs(codes - codes.round()).max() < _OFF_THE_GRID:
        return _MANY_BITS
    groups = np.sort(weight.ravel()[: weight.size // _GROUP * _GROUP].reshape(-1, _GROUP)[:4096])
    levels = np.median(1 + np.count_nonzero(np.diff(groups), axis=1)) if len(groups) else 2
    return int(np.clip(np.ceil(np.log2(levels)), 2, _MANY_BITS))
