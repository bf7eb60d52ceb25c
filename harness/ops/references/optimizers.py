"""The fused optimizers, for one parameter at a time, and GradScaler's ops."""

from typing import Any

import numpy as np

from harness.core import FP32, Format
from harness.numerics import A, Rounding, thresholds
from harness.ops.recorded import Arguments, Key, Values
from harness.ops.references import errors, pointwise
from harness.ops.references.base import Cut, Lookup, Reference, Sample, Tile, each_axis

_Optional = Values | None
_Results = dict[Key, _Optional]


def _optimizer(update: Any, state: str, optimizer: str, gain: float = 1e-5) -> Reference:
    """The reference of a fused optimizer. `update(args, gradient)` returns the new weights and state."""
    written = ["self", "grads", *state.split()]

    def formula(args: Arguments) -> _Results:
        before: _Results = {name: args[name] for name in (*written, "state_steps") if name in args}
        if args.get("found_inf") is not None and args["found_inf"] == 1:
            return before
        grad = args["grads"] if args.get("grad_scale") is None else args["grads"] / args["grad_scale"]
        return before | {"grads": grad} | update(args, -grad if args["maximize"] else grad)

    def cuts(args: Arguments) -> list[Cut]:
        return [{**cut, **dict.fromkeys(written, cut[0])} for cut in each_axis(args)]

    sample = f"torch.optim.{optimizer}([with_gradient(randn(40))], 0.1, fused=True).step()"
    select = pointwise.DEFAULT.elements
    return Reference(formula, _error, _lower_bound, cuts, sample=Sample(sample, gain), elements=select)


def _sgd(args: Arguments, grad: Values) -> _Results:
    grad = grad + args["weight_decay"] * args["self"] if args["weight_decay"] else grad
    if (buffer := args["momentum_buffer_list"]) is not None:
        buffer = grad if args["is_first_step"] else args["momentum"] * buffer + (1 - args["dampening"]) * grad
        grad = grad + args["momentum"] * buffer if args["nesterov"] else buffer
    return {"self": args["self"] - args["lr"] * grad, "momentum_buffer_list": buffer}


def _adam(args: Arguments, grad: Values, decoupled: bool = False) -> _Results:
    weights, beta1, beta2, step = args["self"], args["beta1"], args["beta2"], args["state_steps"]
    if decoupled:
        weights = weights * (1 - args["lr"] * args["weight_decay"])
    elif args["weight_decay"]:
        grad = grad + args["weight_decay"] * weights
    mean = beta1 * args["exp_avgs"] + (1 - beta1) * grad
    square = divisor = beta2 * args["exp_avg_sqs"] + (1 - beta2) * grad * grad
    results: _Results = {"exp_avgs": mean, "exp_avg_sqs": square}
    if args["amsgrad"]:
        results["max_exp_avg_sqs"] = divisor = np.maximum(args["max_exp_avg_sqs"], square)
    change = mean / (1 - beta1**step) / (np.sqrt(divisor / (1 - beta2**step)) + args["eps"])
    return results | {"self": weights - args["lr"] * change}


def _adagrad(args: Arguments, grad: Values) -> _Results:
    grad = grad + args["weight_decay"] * args["self"] if args["weight_decay"] else grad
    total, step = args["state_sums"] + grad * grad, args["state_steps"]
    rate = args["lr"] / (1 + (step - 1) * args["lr_decay"])
    return {"self": args["self"] - rate * grad / (np.sqrt(total) + args["eps"]), "state_sums": total}


def _error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The error of an optimizer's step, which is computed in fp32 from state that may be rounded first. The
    step is small compared with the weights, so they are allowed only their own rounding."""

    def size(name: str, x: Any, dtype: Format | None) -> float:
        if name == "found_inf":  # A flag, which must stay exactly 1.
            return 0.0
        return r.u + A if np.ndim(x) and name != "self" else A

    noise = errors.noise(tile, key, size, thresholds.ROUNDING_DRAWS[r.thorough], r.u, rounds_inputs=False)
    return noise + _step_error(r, tile, key)


def _step_error(r: Rounding, tile: Tile, key: Key) -> Values:
    """The part of that error which is relative to how much the value changed."""
    relative = r.u + thresholds.FUNCTION_ULPS * A
    if key == "self" and "beta2" in tile.args and tile.whole.kernels != "cpu":
        relative += _correction_error(tile.args)
    is_uninitialised = key == "momentum_buffer_list" and tile.args["is_first_step"]
    return relative * np.abs(tile.y(key) - (0 if is_uninitialised else tile.args[str(key)]))


def _lower_bound(r: Rounding, tile: Tile, key: Key) -> Values:
    """Every draw of the noise changes beta by A. For Adam's mean square, half of that effect counts here."""
    bound = _step_error(r, tile, key)
    if key != "exp_avg_sqs":
        return bound
    beta = tile.args["beta2"]
    return bound + A / 2 * beta * np.abs(tile.y(key) - tile.args["exp_avg_sqs"]) / (1 - beta)


def _correction_error(args: Arguments) -> Any:
    """A GPU computes Adam's `1 - beta**step` in fp32. In the first steps, that cancels most of its digits."""
    first, second = (args[name] ** args["state_steps"] for name in ("beta1", "beta2"))
    return A * (first / (1 - first) + second / (1 - second) / 2)


def _found_inf(self: list[Lookup], found_inf: Values) -> _Results:
    finite = all(np.isfinite(grad.tensor.values()).all() for grad in self)
    return {"found_inf": found_inf if finite else np.ones(found_inf.shape)}


def _update_scale(
    self: Values,
    growth_tracker: Values,
    found_inf: Values,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> _Results:
    if found_inf.any():
        return {0: self * scale_backoff_factor, "growth_tracker": 0 * growth_tracker}
    if (growth_tracker + 1 != growth_interval).any():
        return {0: self, "growth_tracker": growth_tracker + 1}
    grown = self * scale_growth_factor
    return {0: np.where(grown > FP32.largest, self, grown), "growth_tracker": 0 * growth_tracker}


_ADAM_STATE = "exp_avgs exp_avg_sqs max_exp_avg_sqs"
_ADAM_GAIN = 1e-3
"""Adam's samples need a larger error than others, because in fp32, 1 - 0.999 has only four digits."""

REFERENCES = {
    "_fused_sgd": _optimizer(_sgd, "momentum_buffer_list", "SGD"),
    "_fused_adam": _optimizer(_adam, _ADAM_STATE, "Adam", _ADAM_GAIN),
    "_fused_adamw": _optimizer(
        lambda args, grad: _adam(args, grad, decoupled=True), _ADAM_STATE, "AdamW", _ADAM_GAIN
    ),
    "_fused_adagrad": _optimizer(_adagrad, "state_sums", "Adagrad"),
    "_amp_foreach_non_finite_check_and_unscale": Reference(
        _found_inf,
        sample=Sample(
            "torch._amp_foreach_non_finite_check_and_unscale_([torch.ones(3) / 0],"
            " torch.zeros(1), torch.ones(1))",
            1e-6,
        ),
        exact=True,
        lookups=("self",),
    ),
    "_amp_update_scale": Reference(
        _update_scale,
        errors.nothing,
        sample=Sample(
            "torch._amp_update_scale_(torch.ones(1), torch.zeros(1).int(), torch.ones(1), 2, 0.5, 9)", 1e-6
        ),
    ),
}
