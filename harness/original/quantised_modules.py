"""Finds the modules of a torch model that are quantised or fused, and pairs them with the original's."""

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from reference import InputError

_LIBRARIES = ("torch.ao.", "torchao.", "bitsandbytes.", "optimum.quanto.", "hqq.")
_MARKERS = ("torch.ao.quantization.", "torch.ao.nn.intrinsic.modules")
"""These are float modules, which only show where to quantise or what to fuse."""


def is_quantised(module: nn.Module) -> bool:
    """By its own class, tensors and graph, and not by its children's."""
    tensors = [*module.parameters(False), *module.buffers(False)]
    if any(map(_is_low_bit, tensors)) or _quantises_activations(module):
        return True
    is_marker = type(module).__module__.startswith(_MARKERS) or type(module).__name__ == "FloatFunctional"
    return not is_marker and any(type(x).__module__.startswith(_LIBRARIES) for x in (module, *tensors))


def is_static(model: nn.Module) -> bool:
    """Whether activations stay quantised between modules, so that any op may round to 8 bits."""
    return any(map(_quantises_activations, model.modules()))


def _quantises_activations(module: nn.Module) -> bool:
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    is_stub = type(module).__name__ == "Quantize" and type(module).__module__.startswith(_LIBRARIES)
    return is_stub or any(x.op == "call_function" and "quantize" in str(x.target) for x in nodes)


def _is_low_bit(x: Tensor) -> bool:
    if nn.parameter.is_lazy(x) or x.dim() < 2 or x.element_size() > 1 or x.dtype == torch.bool:
        return False
    with _disable_current_modes():  # Older models keep a mask in bytes.
        return x.dtype != torch.uint8 or x.is_meta or bool((x > 1).any())


def require_usable_original(model: nn.Module, original: object) -> None:
    if not isinstance(original, nn.Module):
        raise InputError(
            f"original= takes the nn.Module that was quantised, not a {type(original).__name__}."
        )
    if any(map(is_quantised, original.modules())):
        raise InputError(
            "The original is quantised too. Most libraries quantise in place, so give them "
            "copy.deepcopy(original)."
        )
    if any(map(_is_training_norm, original.modules())) and not any(map(_is_training_norm, model.modules())):
        raise InputError(
            "The original's batch norms are in training mode, and the model's are not. Call original.eval()."
        )


def _is_training_norm(module: nn.Module) -> bool:
    return module.training and getattr(module, "running_mean", None) is not None


def path_of_original(port: nn.Module, original: nn.Module) -> str:
    """Of the port's module that has most of the original's paths. It is empty unless the port wraps that."""
    paths = {path for path, _ in original.named_modules()}
    shared = {
        path: len(paths.intersection(name for name, _ in module.named_modules()))
        for path, module in port.named_modules()
    }
    return max(shared, key=shared.__getitem__)


def fused_modules(port: nn.Module, original: nn.Module) -> dict[str, list[str]]:
    """By a module's path, the later modules whose work it has taken over. FX removes those."""
    ports, fused, last = dict(port.named_modules()), dict[str, list[str]](), ""
    for path, module in original.named_modules():
        is_gone = isinstance(ports.get(path), nn.Identity | None) and not isinstance(module, nn.Identity)
        is_activation = isinstance(module, nn.ReLU | nn.LeakyReLU) and applies_activation(ports[last])
        if last and is_gone and (hasattr(module, "running_mean") or is_activation):
            fused.setdefault(last, []).append(path)
        elif not module._modules:
            last = path if path in ports else ""
    return fused


def applies_activation(module: nn.Module) -> bool:
    return ".intrinsic." in type(module).__module__
