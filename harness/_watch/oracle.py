"""Judges one call of an ATen op."""

from typing import Any

import torch
from torch import Tensor

from harness._engines.pytorch import errors
from harness._watch import choices, scales
from harness._watch.compare import dtype_name, is_right, own_errors, wrong_values
from harness._watch.kinds import base_name, is_attention, kind_of, named_arguments
from harness._watch.replay import Replay, switched_off, tensors_in, to_host
from harness._watch.verdicts import Evidence, Unjudged, Wrong

_MARGIN = 256
"""Elements on each side of a written view that must stay as they were."""
_TF32 = 2.0**-10
_ALL_RESULTS_MATTER = ("var_mean", "_native_multi_head_attention")
_FUSED_PRODUCTS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_OVERWRITING = ("scatter", "index_put", "_index_put_impl", "index_copy")
_INDEXING = ("embedding", "index_select", "index", "gather")


class Observation:
    """Made just before the call, since an op that writes destroys what its replay needs."""

    def __init__(self, func: Any, args: Any, kwargs: Any) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.tensors = tensors_in([args, kwargs])
        self._operands: list[Tensor] | None = None
        self._surroundings: list[tuple[Tensor, Tensor, Tensor]] = []
        self._unjudged: Unjudged | None = None
        self._shapes = [each.shape for each in self.tensors if not each.is_nested]
        if func._schema.is_mutable and kind_of(func) != "unknown":
            try:
                self._operands = [to_host(each, copy=True) for each in self.tensors]
                self._surroundings = self._look_around()
            except Exception as error:  # Nothing that goes wrong in judging may change the program.
                self._unjudged = Unjudged.from_error(error)

    @property
    def operands(self) -> list[Tensor]:
        if self._unjudged:
            raise self._unjudged
        if self._operands is None:
            self._operands = [to_host(each) for each in self.tensors]
        return self._operands

    def _look_around(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        named = named_arguments(self.func, self.args, self.kwargs)
        parameters = self.func._schema.arguments
        written = tensors_in(
            [named[each.name] for each in parameters if each.alias_info and each.alias_info.is_write]
        )
        if len(written) != 1 or not (target := written[0]).numel():
            return []
        size, start = target.untyped_storage().nbytes() // target.element_size(), int(target.storage_offset())
        span = 1 + sum((n - 1) * stride for n, stride in zip(target.shape, target.stride(), strict=True))
        edges = ((max(0, start - _MARGIN), start), (start + span, min(size, start + span + _MARGIN)))
        zones = [
            target.detach().as_strided((end - first,), (1,), first) for first, end in edges if end > first
        ]
        return [(target, zone, to_host(zone, copy=True)) for zone in zones]

    def judge(self, result: Any) -> Wrong | None:
        """Raises `Unjudged`."""
        if kind_of(self.func) == "unknown":
            raise Unjudged("Crosscheck has no error model for it")
        got = [torch.tensor(result)] if isinstance(result, bool) else tensors_in(result)
        sources = (
            [f"result[{number}]" for number in range(len(got))]
            if isinstance(result, (tuple, list))
            else ["result"]
        )
        if kind_of(self.func) == "composite" and base_name(self.func) not in _ALL_RESULTS_MATTER:
            got = got[:1]  # The others are for the backward pass, and differ between backends.
        if base_name(self.func) in ("_to_copy", "copy") and named_arguments(
            self.func, self.args, self.kwargs
        ).get("non_blocking"):
            for each in self.tensors:
                each.cpu()  # Waits for the copy.
        if self._surroundings and self._shapes != [each.shape for each in self.tensors]:
            self._surroundings = []  # An `out` that was too small has grown.
        got, operands = [to_host(each) for each in got], self.operands
        zones = [(target, zone, before, to_host(zone)) for target, zone, before in self._surroundings]
        with switched_off("TorchDispatch"):
            replay = Replay(self.func, self.args, self.kwargs, operands)
            return _judge(replay, got, sources, self._shortcut()) or self._stray_write(zones)

    def refusal(self, error: Exception) -> Wrong | None:
        """None if the program is at fault: the CPU would refuse the call too."""
        failure, operands = errors.explain(error), self.operands
        lacks = failure.verdict == "unsupported"
        if not lacks and len({each.device for each in self.tensors if each.dim()}) > 1:
            return None
        with switched_off("TorchDispatch"), torch.random.fork_rng(devices=[]):
            replay = Replay(
                self.func,
                self.args,
                {key: value for key, value in self.kwargs.items() if key != "generator"},
                operands,
            )
            try:
                replay.exact() if lacks else replay.as_it_was()
            except Exception:
                return None
        return Wrong("unsupported" if lacks else "raised", f"was refused: the device {failure.detail}")

    def _shortcut(self) -> tuple[str, float] | None:
        """The cheaper arithmetic that flags allow in this call, and how far it may cut a product's terms."""
        if not (
            kind_of(self.func) == "product"
            or is_attention(self.func)
            or base_name(self.func) in _FUSED_PRODUCTS
        ):
            return None
        first = self.tensors[0]
        if first.dtype == torch.float32:
            return ("TF32", _TF32) if self._allows_tf32() else None
        # CUDA's default lets a split product add its parts in 16 bits.
        flag = f"allow_{dtype_name(first.dtype)}_reduced_precision_reduction"
        allowed = first.is_cuda and first.element_size() == 2 and getattr(torch.backends.cuda.matmul, flag)
        return ("16-bit sums", 2 * scales.roundoff(first.dtype)) if allowed else None

    def _allows_tf32(self) -> bool:
        if "convolution" in self.func.__name__:
            return self.tensors[0].is_cuda and torch.backends.cudnn.allow_tf32
        try:
            return torch.get_float32_matmul_precision() != "highest" or torch.backends.cuda.matmul.allow_tf32
        except RuntimeError:  # Torch raises this once its newer switches have been used to allow it.
            return True

    def _stray_write(self, zones: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> Wrong | None:
        for target, zone, before, after in zones:
            changed = (before != after) & ~(before.isnan() & after.isnan())
            if changed.any():
                first = int(changed.nonzero()[0])
                number = next(n for n, each in enumerate(self.tensors) if each is target)
                observed = f"host(memory{number})[{int(zone.storage_offset()) + first}]"
                text = f"changed {int(changed.sum()):,} elements next to the view that it was to write."
                return Wrong("stray write", text, None, Evidence(observed, (before[first].item(),)))
        return None


def _judge(
    replay: Replay, got: list[Tensor], sources: list[str], shortcut: tuple[str, float] | None
) -> Wrong | None:
    kind = kind_of(replay.func)
    if not got:
        raise Unjudged("it gives no tensor")
    if kind == "random":
        return choices.judge_draw(replay, got)
    if kind == "selects":
        return choices.judge_selection(replay, got)
    for replay.skipped, y in enumerate(got):
        # A further result that was not asked for is empty.
        if (y.numel() or not replay.skipped) and (
            wrong := _judge_one(replay, y, sources[replay.skipped], shortcut)
        ):
            return wrong
    return None


def _judge_one(replay: Replay, y: Tensor, source: str, shortcut: tuple[str, float] | None) -> Wrong | None:
    kind = kind_of(replay.func)
    try:
        exact = replay.exact(floats=y.is_floating_point())[0]
    except (IndexError, RuntimeError) as error:
        if replay.name in _INDEXING and "out of" in str(error):
            return Wrong(
                "bad call accepted", "took an index that is out of range, where the CPU raises an error."
            )
        raise Unjudged("the CPU cannot run it in fp64") from error
    if y.shape != exact.shape:
        evidence = Evidence(f"np.array({source}.shape == {tuple(exact.shape)})", (1,))
        return Wrong(
            "wrong shape", f"gave the shape {tuple(y.shape)}, not {tuple(exact.shape)}.", None, evidence
        )
    dtypes = {each.dtype for each in replay.operands}
    if kind == "product" and len(dtypes) == 1 and y.dtype not in dtypes and "out_dtype" not in replay.named:
        evidence = Evidence(f"np.array({source}.dtype == x0.dtype)", (1,))
        return Wrong("wrong shape", f"gave a result in {dtype_name(y.dtype)}.", None, evidence)
    if not y.is_floating_point():
        return _judge_integers(replay, y, exact, source)

    exact, strict = exact.double(), kind in ("moves", "pointwise")
    ratios = own_errors(y, exact, scales.at_a_glance(replay, exact, y.dtype), strict)
    if not is_right(ratios):
        allowed = scales.allowance(replay, exact, y.dtype)
        ratios = own_errors(y, exact, allowed, strict)
    if is_right(ratios):
        return _out_of_range(replay, y, exact)
    if replay.name in _OVERWRITING and _writes_twice(replay):
        raise Unjudged("it writes one place twice, and either value may win")
    if replay.name in (
        "remainder",
        "fmod",
        "floor_divide",
        "div",
    ):  # A constant may be rounded to the dtype first.
        other = replay.exact(scalars=lambda x: torch.tensor(x).to(y.dtype).item(), floats=True)[0]
        if is_right(ratios.minimum(own_errors(y, other, allowed))):
            return None
    if "nearest" in replay.name and torch.equal(y, replay.as_it_was()):
        return None  # Halfway between two pixels, fp32 and fp64 coordinates pick differently.
    if shortcut and is_right(
        own_errors(y, exact, scales.allowance(replay, exact, y.dtype, shortcut[1]), strict)
    ):
        return Wrong(
            "cheaper arithmetic", f"has the error of {shortcut[0]}, which the backend's flags allowed."
        )
    return wrong_values(y, exact, allowed, ratios, source)


def _judge_integers(replay: Replay, y: Tensor, exact: Tensor, source: str) -> Wrong | None:
    ratios = own_errors(y, exact, 0.0)
    if not is_right(ratios) and replay.read:
        # A constant is rounded to the dtype before it is compared, and a cast of what does not fit is open.
        dtype = replay.read[0].dtype
        ratios = ratios.minimum(
            own_errors(y, replay.exact(scalars=lambda x: torch.tensor(x).to(dtype).item())[0], 0.0)
        )
        if len({each.dtype for each in replay.operands}) > 1 and kind_of(replay.func) == "pointwise":
            ratios = ratios.minimum(own_errors(y, replay.as_it_was(), 0.0))
        if replay.name in ("_to_copy", "copy") and y.dtype != torch.bool:
            limits, values = torch.iinfo(y.dtype), replay.read[-1].double()
            ratios = ratios.masked_fill(~((values > limits.min - 1) & (values < limits.max)), 0)
    if is_right(ratios):
        return None
    if replay.name in _OVERWRITING and _writes_twice(replay):
        raise Unjudged("it writes one place twice, and either value may win")
    return wrong_values(y, exact, 0.0, ratios, source)


def _writes_twice(replay: Replay) -> bool:
    named = replay.named
    if "indices" not in named:
        ids = named["index"]
        return bool(
            ids.dim()
            and (
                ids.sort(named["dim"] if ids.dim() > 1 else 0).values.diff(
                    dim=named["dim"] if ids.dim() > 1 else 0
                )
                == 0
            ).any()
        )
    counts = torch.zeros(replay.args[0].shape)
    return bool(torch.ops.aten.index_put(counts, named["indices"], torch.ones(()), True).max() > 1)


def _out_of_range(replay: Replay, y: Tensor, exact: Tensor) -> Wrong | None:
    """The backend was right, but the program now holds a value that it may not want."""
    if y.sum(dtype=torch.float64).isfinite():
        return None
    if (
        (y.isnan() & exact.isnan()).any()
        and not any(each.isnan().any() for each in replay.read)
        and replay.read
        and kind_of(replay.func) != "moves"
    ):
        inputs = "finite inputs" if all(each.isfinite().all() for each in replay.read) else "an infinity"
        return Wrong("own NaN", f"turned {inputs} into NaN. So does fp64, so the backend is not at fault.")
    # Adding a mask of the dtype's lowest value overflows on purpose.
    overflowed = (y == torch.inf) if replay.name == "add" or kind_of(replay.func) == "moves" else y.isinf()
    if (overflowed & exact.isfinite()).any():
        return Wrong("overflow", f"gave a value beyond the range of {dtype_name(y.dtype)}. Use bf16 or fp32.")
    return None
