"""Checks the recurrent layers of dynamic quantisation, whose kernels do not show their steps.

Each step rounds its input to 8 bits, so the smallest change can move all later steps far more than fp32 does.
The layer is therefore run again in the ops that its kernel uses. Each of those is checked against fp64, and
the kernel must give what they give.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.capture.host import to_host
from harness.core import describe_wrong_values
from harness.numerics import A
from harness.ops import Arguments, NotChecked, OpError

RunOp = Callable[..., Any]
"""Takes an op and its arguments. Returns its result, and checks that."""
_Linear = Callable[[Tensor], Tensor]
_SAME = 16 * A
_MOVED_BY_TIES = 0.05
"""As shares of the largest result: what the same ops explain, and what ties that round otherwise may."""

KINDS = {
    "quantized_lstm": "lstm",
    "quantized_gru": "gru",
    **{f"quantized.quantized_{x}_cell_dynamic": x for x in ("lstm", "gru", "rnn_relu", "rnn_tanh")},
}
aten = torch.ops.aten


def _step(run: RunOp, kind: str, given: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """`given` and `recurrent` are the products of the input and of the state."""
    add, sub, mul = (functools.partial(run, op.Tensor) for op in (aten.add, aten.sub, aten.mul))
    # As in the kernel, these work in place on a part of each row. That decides which elements are vectorised.
    sigmoid, tanh, relu = (
        functools.partial(run, op.default) for op in (aten.sigmoid_, aten.tanh_, aten.relu)
    )
    if kind == "gru":
        (given_r, given_z, given_n), (r, z, n) = given.unsafe_chunk(3, -1), recurrent.unsafe_chunk(3, -1)
        r, z = sigmoid(run(aten.add_.Tensor, r, given_r)), sigmoid(run(aten.add_.Tensor, z, given_z))
        n = tanh(add(given_n, mul(n, r)))
        return [add(mul(sub(state[0], n), z), n)]
    gates = add(recurrent, given)
    if kind != "lstm":
        return [relu(gates) if kind == "rnn_relu" else tanh(gates)]
    i, f, g, o = gates.unsafe_chunk(4, -1)
    cell = add(mul(sigmoid(f), state[1]), mul(sigmoid(i), tanh(g)))
    return [mul(sigmoid(o), run(aten.tanh.default, cell)), cell]


def _linear(run: RunOp, packed: Any, reduce_range: bool) -> _Linear:
    return lambda x: run(torch.ops.quantized.linear_dynamic.default, x, packed, reduce_range)


def _direction(
    run: RunOp, kind: str, params: Any, x: Tensor, sizes: list[int], state: list[Tensor], is_reversed: bool
) -> tuple[Tensor, list[Tensor]]:
    """`x` has the rows of all steps, and `sizes` says how many sequences take part in each."""
    name, _, _, flags, weights = params.__getstate__()[0]
    if name not in ("quantized_dynamic", "quantized_fp16"):
        raise NotChecked("no_reference")
    of_input, of_state = (_linear(run, w, any(flags)) for w in weights)
    given, outputs = of_input(x).split(sizes), []
    for rows in given[::-1] if is_reversed else given:
        active = [values[: len(rows)] for values in state]
        new = _step(run, kind, rows, of_state(active[0]), active)
        state = [torch.cat([y, values[len(rows) :]]) for y, values in zip(new, state, strict=True)]
        outputs.append(new[0])
    return torch.cat(outputs[::-1] if is_reversed else outputs), state


def _in_steps(run: RunOp, kind: str, args: Arguments) -> list[Tensor]:
    states = list(args["hx"]) if kind == "lstm" else [args["hx"]]
    if "w_ih" in args:
        given, recurrent = _linear(run, args["w_ih"], True), _linear(run, args["w_hh"], True)
        return _step(run, kind, given(args["input"]), recurrent(states[0]), states)
    if args["dropout"] and args["train"] and args["num_layers"] > 1:
        raise NotChecked("hidden_randomness")
    if "data" in args:
        x, sizes = args["data"], args["batch_sizes"].tolist()
    else:
        x = args["input"].transpose(0, 1) if args["batch_first"] else args["input"]
        x, sizes = x.flatten(0, 1), [x.shape[1]] * len(x)
    directions, last = 1 + args["bidirectional"], []
    for first in range(0, len(args["params"]), directions):
        passes = [
            _direction(run, kind, args["params"][n], x, sizes, [values[n] for values in states], n > first)
            for n in range(first, first + directions)
        ]
        x = torch.cat([y for y, _ in passes], -1)
        last += [state for _, state in passes]
    if "data" not in args:
        x = x.unflatten(0, (len(sizes), -1)).transpose(0, int(args["batch_first"]))
    return [x, *map(torch.stack, zip(*last, strict=True))]


def compare_with_steps(run: RunOp, name: str, args: Arguments, results: Sequence[Tensor]) -> OpError | None:
    is_close = True
    for number, pair in enumerate(zip(results, _in_steps(run, KINDS[name], args), strict=True)):
        got, expected = (to_host(y).wide() for y in pair)
        if got.shape != expected.shape:
            return OpError(
                "wrong_shape", f"Its result {number} has the shape {got.shape} (expected {expected.shape})."
            )
        errors, size = np.nan_to_num(np.abs(got - expected), nan=np.inf), np.abs(expected).max(initial=0)
        if (wrong := errors > _MOVED_BY_TIES * size).any():
            worst = errors.argmax()
            text = describe_wrong_values(int(wrong.sum()), wrong.size, expected.flat[worst], got.flat[worst])
            return OpError("wrong_values", f"In its result {number}, {text}")
        is_close &= not (errors > _SAME * size).any()
    if not is_close:
        raise NotChecked("ill_conditioned")
    return None
