"""Recurrent layers in plain ops. Their fused kernels have no fp64 form on the CPU."""

import queue
from _thread import start_new_thread
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from harness.capture.kinds import info_of
from harness.numerics import A
from harness.ops import Arguments

_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")
"""Torch's recurrent layers, in the order of cuDNN's numbers for them."""
_Layers = Callable[[Arguments], Sequence[Tensor | None]]


def _layers(
    mode: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], biases: bool, args: Arguments
) -> Sequence[Tensor]:
    """Runs torch's own recurrent layers. In fp64, those use only matmuls and elementwise ops."""
    state = list(states) if mode == "lstm" else states[0]
    settings = (weights, biases, args["num_layers"], 0.0, True, args["bidirectional"])

    def run() -> Sequence[Tensor]:
        if args.get("batch_sizes"):
            return getattr(torch, mode)(x, torch.tensor(args["batch_sizes"]), state, *settings)
        return getattr(torch, mode)(x, state, *settings, args["batch_first"])

    def run_with_errors() -> Sequence[Tensor]:
        with _GateErrors(*args["gate_error"]):
            return run()

    return _in_new_thread(run_with_errors) if args["gate_error"] else run()


class _GateErrors(TorchDispatchMode):
    """Adds a random error to each gate's output. An error in the input would not move a saturated gate."""

    def __init__(self, roundoff: float, seed: int) -> None:
        super().__init__()
        self._roundoff, self._generator = roundoff, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if info_of(func).name in ("sigmoid", "tanh"):
            signs = torch.randn(y.shape, generator=self._generator, dtype=y.dtype, device="cpu").sign()
            y += signs * (self._roundoff * y.abs() + A)
        return y


def _cudnn(args: Arguments) -> Sequence[Tensor | None]:
    biases = args["weight_stride0"] >= 4
    gates = {"lstm": 4, "gru": 3}.get(mode := _MODES[args["mode"]], 1) * args["hidden_size"]
    shapes = [(gates, -1)] * 2 + [(gates,)] * 2 * biases + [(-1, args["hidden_size"])]
    # Under autocast, each weight arrives as one column.
    weights = [x.reshape(shapes[number % args["weight_stride0"]]) for number, x in enumerate(args["weight"])]
    results = _layers(mode, args["input"], [args["hx"], args["cx"]], weights, biases, args)
    return [*results, None, None, None][:5]


def _mps(args: Arguments) -> Sequence[Tensor | None]:
    results = _layers("lstm", args["input"], args["hx"], args["params"], args["has_biases"], args)
    return [*results, None, None, None]


def _mkldnn(args: Arguments) -> Sequence[Tensor | None]:
    """Computes oneDNN's LSTM op: one layer in one direction, with time as the first axis."""
    weights = [x for name, x in args.items() if name.startswith("weight")][: 4 if args["has_biases"] else 2]
    hx, cx = (args[name] for name in ("hx_", "cx_" if "cx_" in args else "cx_tmp"))
    flipped = [0] if args["reverse"] else []
    one_layer = {
        "num_layers": 1,
        "bidirectional": False,
        "batch_first": False,
        "gate_error": args["gate_error"],
    }
    states = [state.reshape(1, *state.shape[-2:]) for state in (hx, cx)]
    y, hy, cy = _layers("lstm", args["input"].flip(flipped), states, weights, args["has_biases"], one_layer)
    return y.flip(flipped), hy.reshape(hx.shape), cy.reshape(cx.shape), None


def _backward(forward: _Layers, inputs: str, gradients: str) -> Callable[[Arguments], Any]:
    """Makes the backward op by autograd. `inputs` and `gradients` hold argument names, split by spaces."""

    def differentiate(args: Arguments) -> list[Any]:
        leaves = {name: map_aggregate(args[name], _leaf) for name in inputs.split()}
        outputs = zip(forward(args | leaves), (args[name] for name in gradients.split()), strict=False)
        pairs = [(y, grad.reshape(y.shape)) for y, grad in outputs if y is not None and grad is not None]
        torch.autograd.backward(*zip(*pairs, strict=True))
        return [map_aggregate(leaf, lambda x: getattr(x, "grad", None)) for leaf in leaves.values()]

    return lambda args: _in_new_thread(lambda: differentiate(args))


def _leaf(x: Any) -> Any:
    return None if x is None else x.clone().requires_grad_()


def _in_new_thread(work: Callable[[], Any]) -> Any:
    """Runs `work` in a new thread, which has no dispatch mode. Inside a dispatch mode, autograd is off."""
    outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put(work())
        except Exception as error:
            outcome.put(error)

    start_new_thread(run, ())  # Imported before `watching` patched it, so this thread is not watched.
    if isinstance(result := outcome.get(), Exception):
        raise result
    return result


def _gates(args: Arguments, count: int) -> list[Sequence[Tensor]]:
    biases = (0 if args[f"{name}_bias"] is None else args[f"{name}_bias"] for name in ("input", "hidden"))
    return [
        (args[f"{name}_gates"] + bias).chunk(count, 1)
        for name, bias in zip(("input", "hidden"), biases, strict=True)
    ]


def _lstm_cell(args: Arguments) -> Sequence[Tensor]:
    i, f, g, o = (a + b for a, b in zip(*_gates(args, 4), strict=True))
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * args["cx"] + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(args: Arguments) -> Sequence[Tensor | None]:
    (i, f, g, o), squashed = args["workspace"].chunk(4, 1), args["cy"].tanh()
    grad_hy, grad_cy = (0 if args[name] is None else args[name] for name in ("grad_hy", "grad_cy"))
    grad = grad_hy * o * (1 - squashed**2) + grad_cy
    parts = [
        grad * g * i * (1 - i),
        grad * args["cx"] * f * (1 - f),
        grad * i * (1 - g**2),
        grad_hy * squashed * o * (1 - o),
    ]
    gates = torch.cat(parts, 1)
    return gates, grad * f, gates.sum(0) if args["has_bias"] else None


def _gru_cell(args: Arguments) -> Sequence[Tensor]:
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = _gates(args, 3)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (args["hx"] - n), torch.cat([r, z, n, args["hx"], hidden_n], 1)


def _gru_cell_backward(args: Arguments) -> Sequence[Tensor | None]:
    (r, z, n, hx, hidden_n), grad = args["workspace"].chunk(5, 1), args["grad_hy"]
    grad_n, grad_z = grad * (1 - z) * (1 - n**2), grad * (hx - n) * z * (1 - z)
    grad_r = grad_n * hidden_n * r * (1 - r)
    gates = [torch.cat([grad_r, grad_z, last], 1) for last in (grad_n, grad_n * r)]
    return *gates, grad * z, *(part.sum(0) if args["has_bias"] else None for part in gates)


IN_PLAIN_OPS: dict[str, Callable[[Arguments], Any]] = {
    "_cudnn_rnn": _cudnn,
    "_cudnn_rnn_backward": _backward(_cudnn, "input hx cx weight", "grad_output grad_hy grad_cy"),
    "_lstm_mps": _mps,
    "lstm_mps_backward": _backward(_mps, "input hx params", "grad_y grad_hy grad_cy"),
    "mkldnn_rnn_layer": _mkldnn,
    "mkldnn_rnn_layer_backward": _backward(
        _mkldnn, "input weight1 weight2 weight3 weight4 hx_ cx_tmp", "grad_output grad_hy grad_cy"
    ),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
