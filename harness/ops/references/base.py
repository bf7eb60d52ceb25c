"""What is known about an op, and how it is computed exactly on one tile of a call."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from harness.core import FP32, Code, Format
from harness.numerics import Rounding, round_to
from harness.ops.recorded import Arguments, HostTensor, Key, RecordedCall, Values, host_tensors
from harness.ops.verdicts import NotChecked

Cut = Mapping[Key, int | None]
"""A way to split a call: the axis of each argument and result that is split. None marks a result that is
the sum of the parts' results. A result that is not listed cannot be computed in parts this way."""

Change = Callable[[str, Any, Format | None], Any]
"""Takes an argument's name, its value (an fp64 array or a number) and its format. Returns a new value."""

Error = Callable[[Rounding, "Tile", Key], Any]
"""Returns the error that a result may have before it is rounded to its dtype."""


@dataclass(frozen=True)
class Identity:
    """An equation that the results must satisfy, for an op with many right answers or a loose tolerance."""

    residual: Callable[..., Any]
    """Returns zero if the equation holds. It is copied into repro scripts, so it may use only `np`. It takes
    the op's arguments by name, and its results as `r0`, `r1`, … Leading axes are a batch, in and out."""
    failure: str
    tolerance: Callable[[Rounding, "Tile"], Any]
    may_be_empty: Collection[str] = ()
    """The parameters that may be empty. If another is, the call did not compute it, so this is skipped."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Maps a parameter to the result that it stands for, where several ops share one residual."""


class Picks(NamedTuple):
    """Describes a result that holds indices. Among equal values, any index is right."""

    values: Callable[[Arguments], tuple[Values, int]]
    """Returns the values that the indices point at, and the axis along which they point."""
    key: Key = 1
    distinct: bool = False


class Matmul(NamedTuple):
    """The names of a matmul's operands in the op's schema."""

    left: str
    right: str
    bias: str


@dataclass(frozen=True)
class Exemption:
    """Elements that may be far from the exact result, for a stated reason. It is tried only after a mismatch,
    and all other elements must still be right."""

    elements: Callable[[Rounding, "Tile", Key, Values], Values]
    """Takes the actual values last, and returns a mask of the exempt elements."""
    outcome: Code | Literal["right", "unspecified"]
    """A warning's code; `right` if torch allows these values too; or `unspecified` if it promises nothing."""
    reason: str = ""
    """The explanation that a warning gives, in full sentences."""


class Sample(NamedTuple):
    """A call that the tests make. It must pass, and must fail if its result is too large by `gain`."""

    call: str
    """A Python expression. It may use `torch`, `F`, `nn`, `aten`, `device`, `ids(high, *shape)`,
    `with_gradient(x)`, and `randn` and `rand`, whose tensors require gradients. The backward runs too."""
    gain: float = 1e-4
    """The relative error that must be caught in fp32."""
    device: str = "cpu"
    """`cpu`, or the simulated device that has this op. With `quantised`, it runs on the CPU, and may also use
    `ops` for `torch.ops.quantized`, and `bnb` for `bitsandbytes.functional`."""


class Step(NamedTuple):
    """One result of a quantised op, as the result of an ordinary op."""

    reference: "Reference"
    args: Arguments
    got: HostTensor | None
    name: str = ""
    """What a message calls it, if the op has several."""


def where_nan(tile: "Tile", key: Key) -> Values:
    return np.isnan(tile.y(key))


@dataclass(frozen=True)
class Reference:
    """Everything that is known about an op. `Reference()` is the default: torch replays the op in fp64, and
    each element's tolerance is measured."""

    # What the op computes
    formula: Callable[..., Any] | None = None
    """The op in NumPy. It takes arguments by name, or all as `args`, or all in order if it is elementwise. It
    returns an array, a tuple or a dictionary. In place of a result that has no specified value, it returns a
    sentence that says why. If it raises NotImplementedError, torch replays the call."""
    error: Error | None = None
    lower_bound: Error | None = None
    """A part of `error` that is quick to compute."""
    cuts: Callable[[Arguments], Sequence[Cut]] | None = None
    combine: Callable[[Arguments, Values, Values], Values] = lambda args, a, b: a + b
    prepare: Callable[[RecordedCall], RecordedCall] | None = None
    """Renames or reshapes arguments, so that an op's variants share one formula."""
    sample: Sample | None = None
    steps: Callable[[RecordedCall], Iterable[Step]] | None = None
    """For a quantised op, in place of all the other fields but `sample`."""
    exact: bool = False
    """Whether the op only copies, compares or selects."""
    lookups: Collection[str] = ()
    """Arguments of which the formula reads only a part. It gets them as a `Lookup`."""
    ignored: Mapping[Key, str] = field(default_factory=dict)
    """The results that are not compared with exact ones, each with the reason. A call that has any other
    result with no exact value counts as not checked."""
    identities: Sequence[Identity] = ()
    picks: Picks | None = None
    exemptions: Sequence[Exemption] = ()
    explain: Callable[[int], str] | None = None
    """Takes the flat index of a wrong element. Returns sentences on the cause, if it recognises one."""
    checks_indices: bool = False
    """Whether the op must raise an error for an index that is out of range."""
    selects_by_value: bool = False
    """Whether the meta device cannot run the op. Its result's dtype is then checked against its input's."""
    mixes_dtypes: bool = False
    """Whether backends differ in the result's dtype, if some operands are in fp32 and others in 16 bits."""

    # What its results depend on
    elementwise: bool = False
    reach: Callable[["Tile", Key], Values] = where_nan
    """Takes a tile with NaN in some input elements. Returns a mask of the results that a kernel may mix
    those elements into."""
    spreads: bool = False
    """Whether kernels differ in multiplying a NaN or an infinity by zero, or skipping it. If so, within the
    `reach` a result may be NaN where the exact one is not, and the other way round."""
    masks: bool = False
    """Whether -inf is an ordinary input, as it is for a softmax."""
    adds_masks: bool = False
    """Whether the op may add a mask of the dtype's lowest value, and so overflow to -inf on purpose."""
    squares: Collection[str] = ()
    """The arguments that the op squares. Their squares may overflow or underflow where they do not."""

    # How kernels compute it
    products: bool = False
    """Whether the op multiplies matrices, so that torch's flags may allow TF32 or 16-bit sums."""
    matmul: Matmul | None = None
    bias: float = 0.0
    """The mean relative error that a kernel may have, because it cuts its terms and does not round them."""
    serial: bool = False
    """Whether torch's kernels may add any number of the op's terms one after another."""
    narrow: Literal["sums", "steps"] | None = None
    """What a kernel may keep in 16 bits, where fp16 can overflow. `sums`: the running sums of the result.
    `steps`: also other intermediate values, which are about as large as the inputs."""
    reads_exactly: bool = False
    """Whether no kernel rounds to 16 bits before a step that would magnify the error. That is so for a single
    function such as `sin`, and for a difference of two inputs."""
    rounds_constants: bool = False
    """Whether an exact op first converts its constants and mixed operands to one dtype."""
    fp32_steps: bool = False
    """Whether kernels compute a part of the op in fp32, even for fp64 tensors."""

    # Checking it quickly
    elements: Callable[[Arguments, tuple[int, ...], tuple[Values, ...]], Arguments | None] | None = None
    """Takes a result's shape, and some elements' indices. Returns the arguments of a smaller call that
    computes only those, with the same rule for their tolerance. None if that saves no time."""
    unwidened: Callable[[Arguments], Values | None] | None = None
    """`formula` for `HostTensor`s, which it widens in cache-sized parts. None if that saves no time."""
    stacks: Literal["rows", "axes", "batch", "cast"] | None = None
    """How calls that differ only in their values are checked as one: as more rows of a matmul, by shifting
    `dim`, or along a new first axis. A `cast` does that too, and its result may have another dtype than its
    input. An elementwise op needs no entry."""


@dataclass(frozen=True)
class Lookup:
    """A tensor that is converted to fp64 only where it is indexed."""

    tensor: HostTensor
    widen: Callable[[HostTensor], Values]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def __getitem__(self, index: Any) -> Values:
        return self.widen(self.tensor[index])


@functools.cache
def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def operand_format(call: RecordedCall) -> Format | None:
    """The least precise format among the operands. As in torch, a 0-d tensor counts only if all are 0-d."""
    floats = [x for x in host_tensors(call.args) if x.format]
    formats = [x.format for x in [x for x in floats if x.shape] or floats if x.format]
    return min(formats, key=lambda dtype: (dtype.digits, dtype.size), default=None)


class Tile:
    """A part of a call that is small enough to compute in fp64. Usually it is the whole call."""

    def __init__(
        self, whole: RecordedCall, reference: Reference, pieces: Sequence[Arguments], widens: bool = True
    ) -> None:
        """The results are the sum of the `pieces`' results. Without `widens`, tensors keep their dtypes."""
        self.whole, self.reference, self.pieces, self.widens = whole, reference, pieces, widens
        has_floats = any(x.format for x in host_tensors([whole.args, dict(whole.results)]))
        has_floats = has_floats or any(type(x) is float for x in whole.args.values())
        self._promotes = has_floats and (reference.elementwise or whole.pointwise)
        """Whether integer operands are converted to floats."""
        self._wide: dict[HostTensor, HostTensor] = {}
        self.cache: dict[Any, Any] = {}
        """Values that the tolerances reuse, since a tolerance is computed several times."""

    # Before Python 3.12, `functools.cached_property` has one lock for all tiles, so threads would take turns.
    @property
    def args(self) -> Arguments:
        """The arguments in fp64. Valid only for a tile of one piece."""
        if "args" not in self.cache:
            self.cache["args"] = self._arguments(self.pieces[0], None, arrays=True)
        return self.cache["args"]

    @property
    def exact(self) -> Mapping[Key, Values | None]:
        """The exact results. A result that has no specified value is None."""
        if "exact" not in self.cache:
            self.cache["exact"] = self.evaluate()
        return self.cache["exact"]

    def y(self, key: Key) -> Values:
        exact = self.exact[key]
        assert exact is not None
        return exact

    def operands(self) -> list[HostTensor]:
        return [x for x in host_tensors(self.pieces) if x.format]

    def with_inputs(self, change: Callable[[str, Values], Values]) -> "Tile":
        """A copy of this tile in which `change(name, fp64 values)` has replaced each float tensor."""

        def changed(name: str, x: Any) -> Any:
            if isinstance(x, (list, tuple)):
                return [changed(name, item) for item in x]
            is_float = isinstance(x, HostTensor) and x.format and x.sparse is None
            return HostTensor(np.asarray(change(name, x.wide())), x.dtype) if is_float else x

        pieces = [{name: changed(name, x) for name, x in piece.items()} for piece in self.pieces]
        return Tile(self.whole, self.reference, pieces)

    def y_with(self, key: Key, name: str, value: Values) -> Values:
        """Computes a result again, with `value` in place of the argument `name`."""
        return np.asarray(self.evaluate(lambda other, x, _: value if other == name else x)[key])

    def reached_by(self, key: Key, chosen: Callable[[str, Values], Values]) -> Values:
        """The elements of a result that may depend on the input elements for which `chosen` is true."""

        def marked(name: str, x: Values) -> Values:
            is_ordinary = np.isfinite(x) | (self.reference.masks & (x == -np.inf))
            return np.where(chosen(name, x), np.nan, np.where(is_ordinary, x, 1))

        poisoned = self.with_inputs(marked)
        return np.broadcast_to(self.reference.reach(poisoned, key), self.y(key).shape)

    def evaluate(self, change: Change | None = None) -> Mapping[Key, Values | None]:
        total = self._evaluate(self.pieces[0], change)
        for piece in self.pieces[1:]:
            more = self._evaluate(piece, change)
            for key, y in total.items():
                other = more.get(key)
                summed = y is not None and other is not None and y.shape == other.shape
                total[key] = np.asarray(self.reference.combine(piece, y, other)) if summed else None  # type: ignore[arg-type]
        return total

    def with_rounded_inputs(self) -> Mapping[Key, Values | None]:
        """Evaluates the tile after rounding its constants and operands to one dtype, as torch may do."""
        dtype = operand_format(self.whole) or FP32

        def rounded(name: str, x: Any, own: Format | None) -> Any:
            if np.iscomplexobj(x) or dtype.name == "fp64":
                return x
            y = round_to(dtype, np.array(x, np.float64, ndmin=1)).reshape(np.shape(x))
            y = np.where(np.isfinite(x), np.where(np.abs(y) > dtype.largest, y * np.inf, y), x)
            return y if isinstance(x, np.ndarray) else float(y)

        return self.evaluate(rounded)

    def _evaluate(self, piece: Arguments, change: Change | None) -> dict[Key, Values | None]:
        if not change and self.reference.unwidened and (y := self.reference.unwidened(piece)) is not None:
            return {0: y}
        if formula := self.reference.formula:
            args = self._arguments(piece, change, arrays=True)
            try:
                if self.reference.elementwise:
                    results = formula(*args.values())
                elif parameters(formula) == ("args",):
                    results = formula(args)
                else:
                    results = formula(**{name: args[name] for name in parameters(formula) if name in args})
            except NotImplementedError:
                pass
            else:
                if not isinstance(results, dict):
                    results = dict(enumerate(results if isinstance(results, tuple) else [results]))
                given = {key: y for key, y in results.items() if y is not None}
                return {key: None if isinstance(y, str) else np.asarray(y) for key, y in given.items()}
        if not self.whole.replay:
            raise NotChecked("no_reference")
        replayed = self.whole.replay(self._arguments(piece, change, arrays=False))
        return {key: y for key, y in replayed.items() if y is not None}

    def _arguments(self, piece: Arguments, change: Change | None, arrays: bool) -> Arguments:
        return {name: self._argument(name, x, change, arrays) for name, x in piece.items()}

    def _argument(self, name: str, x: Any, change: Change | None, arrays: bool) -> Any:
        if isinstance(x, (list, tuple)):
            return [self._argument(name, item, change, arrays) for item in x]
        if not isinstance(x, HostTensor):
            is_number = isinstance(x, (float, complex)) or (
                self._promotes and type(x) is int and name in _NUMBER_OPERANDS
            )
            return change(name, x, None) if change and is_number else x
        widen = (
            functools.partial(_widened, name, change, self._promotes) if self.widens else HostTensor.values
        )
        if arrays and name in self.reference.lookups:
            return Lookup(x, widen)
        if not self.widens:
            return x.values() if arrays else x
        if len(self.pieces) == 1:
            x = self._wide.get(x) or self._wide.setdefault(
                x, HostTensor(x.wide(), x.dtype, x.source, x.sparse)
            )
        return widen(x) if arrays else replace(x, raw=widen(x))


def _widened(name: str, change: Change | None, promotes: bool, x: HostTensor) -> Values:
    values = x.wide()
    if promotes and values.dtype.kind in "iu":
        values = values.astype(np.float64)
    return np.asarray(change(name, values, x.format)) if change and values.dtype.kind in "fc" else values


_NUMBER_OPERANDS = ("other", "scalar", "scalars", "alpha", "value")
"""Arguments that are operands even if they are given as integers."""


def each_axis(args: Arguments) -> list[Cut]:
    """The cuts of an elementwise op."""
    tensors = {name: x for name, x in args.items() if isinstance(x, HostTensor)}
    rank = max((len(x.shape) for x in tensors.values()), default=0)
    keys: list[Key] = [*tensors, 0, 1]
    return [dict.fromkeys(keys, axis) for axis in range(-rank, 0)]


def along(axis: int, *keys: Key) -> Callable[[Arguments], list[Cut]]:
    return lambda args: [dict.fromkeys(keys, axis)]


def axes_of(dim: Any, rank: int) -> tuple[int, ...]:
    """The axes that a `dim` argument names, counted from 0. As in torch, None or an empty list means all."""
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return tuple(axis % rank for axis in dims) if rank else ()


def other_axes(args: Arguments, summed: bool = False) -> list[Cut]:
    """The cuts of an op that works along `dim`. If `summed`, the axes in `dim` may be cut too."""
    tensors = {name: x for name, x in args.items() if isinstance(x, HostTensor)}
    rank = len(next(iter(tensors.values())).shape)
    names = [name for name, x in tensors.items() if len(x.shape) == rank]
    dims = axes_of(args.get("dim"), rank)
    cuts: list[Cut] = []
    for axis in range(rank):
        place = axis if args.get("keepdim", True) else axis - sum(dim < axis for dim in dims)
        if axis not in dims or summed:
            cut: dict[Key, int | None] = dict.fromkeys(names, axis)
            cuts.append(cut | dict.fromkeys((0, 1), None if axis in dims else place))
    return cuts


def in_range(ids: Values) -> Values:
    """Raises IndexError for a negative index, which these ops forbid and NumPy would count from the end."""
    if ids.size and ids.min() < 0:
        raise IndexError("negative index")
    return ids


def renaming(**names: str) -> Callable[[RecordedCall], RecordedCall]:
    """A `prepare` that gives the argument `old` the name `new`, for each `old=new`."""
    return lambda call: replace(call, args={names.get(name, name): x for name, x in call.args.items()})


def each(names: str, reference: Reference) -> dict[str, Reference]:
    return dict.fromkeys(names.split(), reference)
