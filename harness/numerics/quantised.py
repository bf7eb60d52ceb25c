"""The weights that an engine restores, computed on the host: the `rwkv` package's `i8`, and MLX's."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from harness.core import Format
from harness.numerics.arithmetic import MlxArithmetic, upload_scale
from harness.numerics.casting import round_to
from harness.numerics.declared import Arithmetic
from reference import Array, Floats, Model, Stored, Tensor, Transposed
from reference.loading import MlxQuantised


def as_quantised(model: Model, arithmetic: Arithmetic) -> Model:
    """The model that the engine really runs."""
    tensors = {
        name: _Int8(tensor, upload_scale(arithmetic, name), arithmetic.dtype_at(name), arithmetic.stored)
        for name, tensor in model.tensors.items()
        if arithmetic.quantises(name) and len(tensor.shape) == 2
    }
    return replace(model, tensors={**model.tensors, **tensors}) if tensors else model


def as_packed(model: Model, arithmetic: Arithmetic) -> Model:
    """An MLX conversion as MLX runs it. Any other engine gets its dequantised weights as plain ones."""
    if not isinstance(arithmetic, MlxArithmetic):
        return model
    tensors = {name: _Packed(x, arithmetic.dtype) for name, x in model.tensors.items() if _packed_in(x)}
    return replace(model, tensors={**model.tensors, **tensors}) if tensors else model


def with_scales_in(packed: MlxQuantised, dtype: Format) -> MlxQuantised:
    """As MLX holds it when it runs in that dtype."""
    floats = ("scales", "biases") if packed.mode == "affine" else ()
    cast = {name: round_to(dtype, Stored(packed.parts[name]).read()).astype(np.float32) for name in floats}
    return MlxQuantised({**packed.parts, **cast}, packed.group_size, packed.bits, packed.mode)


def _packed_in(tensor: Tensor) -> MlxQuantised | None:
    matrix = tensor.matrix if isinstance(tensor, Transposed) else tensor
    return matrix if isinstance(matrix, MlxQuantised) else None


class Quantised(Tensor):
    error: Array
    """For each output, how far a restored weight may be off, after rescaling."""
    nbytes: int


class _Packed(Quantised):
    """Each weight is scale·level + bias, with the scale and the bias cast to the dtype.

    Metal's kernel for many rows rounds scale·level to the dtype, and its kernel for one row may round the
    sum of the inputs that the bias multiplies. Either term is about as large as the group's largest weight.
    """

    def __init__(self, tensor: Tensor, dtype: Format) -> None:
        packed = _packed_in(tensor)
        assert packed
        matrix = with_scales_in(packed, dtype)
        self._tensor = matrix if tensor is packed else Stored(Transposed(matrix).read())
        self.shape, self.nbytes = tensor.shape, packed.nbytes
        largest = np.concatenate([np.abs(tile).max(-1) for tile in matrix.tiles()]).astype(np.float64)
        self.error = dtype.roundoff * largest + dtype.underflow

    def rows(self, start: int, stop: int) -> Floats:
        return self._tensor.rows(start, stop)


class _Int8(Quantised):
    """Each weight is (level + ½)·range[output]·range[input] + low[output] + low[input], with 256 levels.

    Levels come from `floor`, so the fp32 steps before it must match the package's bit for bit.
    """

    def __init__(self, original: Tensor, scale: float, dtype: Format, stored: Format | None) -> None:
        self.shape = outputs, inputs = original.shape
        self._original, self._scale, self._stored = original, scale, stored
        self._inputs_first = inputs > outputs
        self._low = [np.zeros((outputs, 1), np.float32), np.zeros((1, inputs), np.float32)]
        self._range = [np.ones_like(low) for low in self._low]
        for axis in (1, 0) if self._inputs_first else (0, 1):
            self._low[axis] = self._extremes(np.min, axis)
        for axis in (0, 1):
            self._range[axis] = self._extremes(np.max, axis)
        self._kept_low = [round_to(dtype, low) for low in self._low]
        self._kept_range = [round_to(dtype, spread / 16) for spread in self._range]

        # The package restores a weight in four steps, each rounded to the dtype.
        sizes = []
        for start, stop in self._spans():
            above, whole = self._restored(start, stop)
            squares = 3 * above**2 + (above + self._kept_low[1]) ** 2 + whole**2
            sizes.append(np.sqrt(squares.mean(-1)))
        self.error = dtype.roundoff * np.concatenate(sizes) + 2 * dtype.underflow
        self.nbytes = self.size

    def _spans(self) -> Iterator[tuple[int, int]]:
        start = 0
        for tile in self._original.tiles():
            yield start, (start := start + len(tile))

    def _normalised(self, start: int, stop: int) -> Floats:
        values = self._original.rows(start, stop) * np.float32(self._scale)
        if self._stored and self._scale != 1:
            values = round_to(self._stored, values).astype(np.float32)
        lows = [self._low[0][start:stop], self._low[1]]
        for low in reversed(lows) if self._inputs_first else lows:
            values -= low
        # The package divides a constant row by zero. Here it stays zero, so that its NaN is reported.
        for spread in (self._range[0][start:stop], self._range[1]):
            values /= np.where(spread == 0, np.float32(1), spread)
        return values

    def _extremes(self, pick: Callable[..., Floats], axis: int) -> Floats:
        """The minimum or maximum for each output (axis 0) or input (axis 1)."""
        parts = [pick(self._normalised(*span), 1 - axis, keepdims=True) for span in self._spans()]
        return pick(np.concatenate(parts), 0, keepdims=True) if axis else np.concatenate(parts)

    def _restored(self, start: int, stop: int) -> tuple[Array, Array]:
        levels = np.clip(np.floor(self._normalised(start, stop) * 256), 0, 255)
        above = (levels + 0.5) * self._kept_range[0][start:stop] * self._kept_range[1]
        return above, above + self._kept_low[1] + self._kept_low[0][start:stop]

    def rows(self, start: int, stop: int) -> Floats:
        return (self._restored(start, stop)[1] / self._scale).astype(np.float32)
