"""Copies a model or its inputs, so that running the copy leaves the user's own untouched."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_Copied = TypeVar("_Copied")
_Convert = Callable[[Tensor], Tensor]


class _Converting(TorchFunctionMode):
    """Torch refuses to deep-copy a tensor that has a gradient function, and copies all others whole."""

    def __init__(self, convert: _Convert) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._convert(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def clone(x: Tensor) -> Tensor:
    return x.detach().clone()


def copy_of(value: _Copied, convert: _Convert = clone, weights: _Convert | None = None) -> _Copied:
    """A deep copy, in which each tensor is what `convert` makes of it. Tied weights stay tied.

    `weights` converts a model's parameters. It may return them as they are, and then memory is shared.
    """
    converted: dict[int, Any] = {}
    for weight in value.parameters() if weights and isinstance(value, nn.Module) else ():
        assert weights
        converted[id(weight)] = nn.Parameter(weights(weight).detach(), weight.requires_grad)
    with _Converting(convert):
        return copy.deepcopy(value, converted)


def require_own_forward(model: nn.Module) -> None:
    """A function is not copied, so in a copy it would go on calling the original module."""
    for name, module in model.named_modules():
        is_torchs = hasattr(module, "_orig_mod") or name.endswith("_guards_fn")  # From compile or export.
        if inspect.isfunction(vars(module).get("forward")) and not is_torchs:
            raise TypeError(f"the forward of {name or type(module).__name__} was replaced by a function")


def is_large(weight: Tensor) -> bool:
    """Copies share such a weight with the model."""
    return weight.numel() >= 1 << 14


def without_user_hooks(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors. A user's hook may record what it sees, so it must not run."""
    require_own_forward(model)
    model = copy_of(model, Tensor.detach, Tensor.detach)
    for hooks in (
        x for module in model.modules() for x in (module._forward_pre_hooks, module._forward_hooks)
    ):
        for key, hook in list(hooks.items()):
            if not getattr(hook, "__module__", "").startswith("torch."):
                del hooks[key]
    return model


def for_inference(model: nn.Module) -> nn.Module:
    """Switches dropout off in a copy. A batch norm that is training goes on using the batch's statistics."""
    norms = [(norm, norm.training) for norm in model.modules() if hasattr(norm, "running_mean")]
    with contextlib.suppress(NotImplementedError):  # An exported graph keeps the mode that it had.
        model.eval()
    for norm, training in norms:
        norm.training = training
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):  # Ops on nested tensors cannot be checked.
            module.enable_nested_tensor = module.use_nested_tensor = False
    return model
