"""The `rwkv` package's `i8` weights, computed on the host from the checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from harness.core import Format
from harness.numerics.arithmetic import upload_scale
from harness.numerics.casting import round_to
from harness.numerics.declared import Arithmetic
from reference import Array, Floats, Model, Tensor


def as_quantised(model: Model, arithmetic: Arithmetic) -> Model:
    """The model that the engine really runs."""
    tensors = {
        name: Quantised(tensor, upload_scale(arithmetic, name), arithmetic.dtype_at(name), arithmetic.stored)
        for name, tensor in model.tensors.items()
        if arithmetic.quantises(name) and len(tensor.shape) == 2
    }
    return replace(model, tensors={**model.tensors, **tensors}) if tensors else model


class Quantised(Tensor):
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
        self.error: Array = dtype.roundoff * np.concatenate(sizes) + 2 * dtype.underflow
        """For each output, how far a restored weight may be off, after rescaling."""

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
