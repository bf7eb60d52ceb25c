"""Finds the modules of a torch model that are quantised, and compares their weights with the original's."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from harness.numerics import Precision, match_weight
from reference import Floats, Stored

_LIBRARIES = ("torch.ao.", "torchao.", "bitsandbytes.", "optimum.quanto.", "hqq.")
_GROUP = 32
_MANY_BITS = 5
"""A group of 32 weights cannot show more, so this stands for any finer grid too."""
_PROBED_COLUMNS = 1024


def is_quantised(module: nn.Module) -> bool:
    """By its own class and tensors, and not by its children's."""
    tensors = [*module.parameters(False), *module.buffers(False)]
    is_low_bit = any(x.dim() > 1 and x.element_size() == 1 and x.dtype != torch.bool for x in tensors)
    # These are float modules, which only show where to quantise or what to fuse.
    is_marker = type(module).__module__.startswith(
        ("torch.ao.quantization.", "torch.ao.nn.intrinsic.modules")
    )
    is_marker |= type(module).__name__ == "FloatFunctional"
    return is_low_bit or (
        not is_marker and any(type(x).__module__.startswith(_LIBRARIES) for x in (module, *tensors))
    )


@dataclass
class ComparedWeights:
    quantised: dict[str, int] = field(default_factory=dict)
    """By the path of each quantised module: about how many bits its weights have."""
    fused: dict[str, list[str]] = field(default_factory=dict)
    """By a module's path, the later modules whose work it has taken over."""
    wrong: list[tuple[str, str]] = field(default_factory=list)
    """Each weight's name, and how it differs."""
    total: int = 0

    @property
    def is_coarse(self) -> bool:
        return bool(self.quantised and np.median(list(self.quantised.values())) < _MANY_BITS)


def compare_weights(port: nn.Module, original: nn.Module) -> ComparedWeights:
    """Of the modules that have the same path in both."""
    ports, found = dict(port.named_modules()), ComparedWeights()
    pairs = [(path, module, ports[path]) for path, module in original.named_modules() if path in ports]
    last = ""
    for path, module, other in pairs:
        if isinstance(other, nn.Identity) and not isinstance(module, (nn.Identity, nn.Dropout)):
            found.fused.setdefault(last, []).append(path)
        elif not module._modules:
            last = path
    for path, module, other in pairs:
        if is_quantised(other):
            found.quantised[path] = _MANY_BITS
        for name, expected, actual in () if path in found.fused else _weights(module, other):
            match = match_weight(Stored(expected), Stored(actual), None)
            if match and match.wrong and actual.ndim > 1:  # Some methods store rounded weights as floats.
                bits = _bits_of(actual)
                wanted, stored = (Stored(x.reshape(len(x), -1)) for x in (expected, actual))
                match = match_weight(wanted, stored, Precision("", bits, 0))
                found.quantised[path] = min(bits, found.quantised.get(path, bits))
            found.total += 1
            if match and match.wrong:
                found.wrong.append((f"{path}.{name}".lstrip("."), match.wrong))
    return found


def _weights(module: nn.Module, port: nn.Module) -> Iterator[tuple[str, Floats, Floats]]:
    """Each weight that the port shows, with its values in the original and in the port."""
    own = {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}
    for name, expected in own.items():
        if not expected.is_floating_point() or not expected.numel() or not hasattr(port, name):
            continue
        actual = _values(getattr(port, name))
        if actual is None and name == "bias" and getattr(port, name) is None:
            actual = torch.zeros_like(expected)
        if actual is None and name == "weight" and isinstance(module, nn.Linear):
            actual = _probed(port, module.in_features)
        if actual is not None and actual.shape == expected.shape:
            yield name, *(torch.atleast_1d(x.detach()).float().cpu().numpy() for x in (expected, actual))


def _values(weight: object) -> Tensor | None:
    """None for packed bytes. torch.ao's modules have a method in place of a weight."""
    x = weight() if callable(weight) else weight
    if not isinstance(x, Tensor):
        return None
    if x.is_quantized or hasattr(x, "__tensor_flatten__"):
        try:
            return x.dequantize()
        except (NotImplementedError, RuntimeError):
            return None
    return x if x.is_floating_point() and x.element_size() > 1 else None


def _probed(linear: nn.Module, width: int) -> Tensor | None:
    """Whatever its format, a linear layer gives a column of its weight for an input with a single 1."""
    device = next((x.device for x in (*linear.parameters(), *linear.buffers())), None)
    try:
        bias = linear(torch.zeros(1, width, device=device))
        return torch.cat([linear(x) - bias for x in torch.eye(width, device=device).split(_PROBED_COLUMNS)]).T
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return None


def _bits_of(weight: Floats) -> int:
    """From how many different values neighbours have."""
    groups = np.sort(weight.ravel()[: weight.size // _GROUP * _GROUP].reshape(-1, _GROUP)[:4096])
    levels = np.median(1 + np.count_nonzero(np.diff(groups), axis=1)) if len(groups) else 2
    return int(np.clip(np.ceil(np.log2(levels)), 2, _MANY_BITS))
