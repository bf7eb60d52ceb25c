"""Device buffers, each between two guard zones.

To detect bad writes, a buffer is filled with "poison": a signalling NaN, which arithmetic never produces.
Each buffer has its own NaN, so that poison copied from another buffer still shows as a write.
"""

import itertools
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from harness.backends.base import BadWrite
from harness.core import BF16, FP16, FP32, EngineFailure, Format
from harness.numerics import round_to
from reference import Floats

GUARD_BYTES = 4096
"""More than the surplus work-items of one work-group can write."""

_POISON = {FP32: 0x7FA5A500, FP16: 0x7D40, BF16: 0x7F80}
_payloads = itertools.cycle(range(1, 64))


def guard_bytes(device: cl.Device) -> int:
    """Oclgrind checks every access itself, and guards would hide a stray one from it."""
    return 0 if device.platform.name == "Oclgrind" else max(GUARD_BYTES, device.mem_base_addr_align // 8)


def largest_buffer(device: cl.Device) -> int:
    """Kernels index with `int`."""
    return min(device.max_mem_alloc_size - 2 * guard_bytes(device), 2**31 - 1)


def encode(values: Floats, stored: Format) -> NDArray[Any]:
    """Rounds on the host."""
    if stored == BF16:
        return (round_to(BF16, values).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float32 if stored == FP32 else np.float16)


def decode(bits: NDArray[Any], stored: Format) -> Floats:
    if stored == BF16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return bits.view(np.float32) if stored == FP32 else bits.view(np.float16).astype(np.float32)


class Buffer:
    """`rows` × `width` numbers. Integers are kept in a buffer of a format with their size."""

    def __init__(self, queue: cl.CommandQueue, rows: int, width: int, stored: Format) -> None:
        self.queue, self.rows, self.width, self.stored = queue, rows, width, stored
        size, self._guard = rows * width * stored.size, guard_bytes(queue.device)
        if size > (limit := largest_buffer(queue.device)):
            detail = f"needs a buffer of {size:,} bytes, but the device's limit is {limit:,}."
            raise EngineFailure.unsupported(f"{detail} Try a smaller model or prompt.")
        self._bits = np.dtype(f"u{stored.size}")
        self._poison = self._bits.type(_POISON[stored] | next(_payloads))
        self._whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size + 2 * self._guard)
        self.inner = self._whole.get_sub_region(self._guard, size) if self._guard else self._whole

    def write(self, values: NDArray[Any], first_row: int = 0) -> "Buffer":
        """Takes values that are already in their stored form."""
        start = self._guard + first_row * self.width * self.stored.size
        cl.enqueue_copy(self.queue, self._whole, values, dst_offset=start)
        return self

    def read(self) -> NDArray[Any]:
        """Waits for all earlier launches, and returns the stored bits."""
        bits = np.empty((self.rows, self.width), self._bits)
        cl.enqueue_copy(self.queue, bits, self._whole, src_offset=self._guard)
        return bits

    def poison(self) -> "Buffer":
        """Fills the buffer and its guards, from the host: `clEnqueueFillBuffer` is broken on some drivers."""
        bits = np.full(self._whole.size // self._bits.itemsize, self._poison)
        cl.enqueue_copy(self.queue, self._whole, bits)
        return self

    def with_guards(self) -> NDArray[Any]:
        bits = np.empty(self._whole.size // self._bits.itemsize, self._bits)
        cl.enqueue_copy(self.queue, bits, self._whole)
        return bits

    def inspect(self, site: str) -> tuple[Floats, list[BadWrite]]:
        """Returns a poisoned buffer's values, and any writes to its guards or elements left unwritten."""
        bits = self.with_guards()
        guard, size = self._guard // self._bits.itemsize, self.rows * self.width
        inside = slice(guard, guard + size)
        wrong = bits != self._poison
        wrong[inside] = ~wrong[inside]
        values = decode(bits[inside], self.stored)
        bad_writes = []
        if wrong.any():
            values[wrong[inside]] = np.nan
            if (stray := np.flatnonzero(wrong[guard + size :])).size:
                bad_writes.append(BadWrite(site, "past the end", self.rows - 1, int(stray[0]), stray.size))
            if (stray := np.flatnonzero(wrong[:guard][::-1])).size:
                bad_writes.append(BadWrite(site, "before the start", 0, int(stray[0]), stray.size))
            if (missed := np.flatnonzero(wrong[inside])).size:
                row, element = divmod(int(missed[0]), self.width)
                bad_writes.append(BadWrite(site, "unwritten", row, element, missed.size))
        return values.reshape(self.rows, self.width), bad_writes
