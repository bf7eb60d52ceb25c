"""Device buffers, each between two guard zones.

Poison is a signalling NaN, which no arithmetic gives. Each buffer has its own, so that poison copied from
another buffer still shows as a write.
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
"""More than a work-group of surplus items writes."""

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
        if size > (most := largest_buffer(queue.device)):
            raise EngineFailure.unsupported(
                f"needs a buffer of {size:,} bytes, and allows {most:,}. Try a smaller model or prompt.",
            )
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
        """The stored bits. It waits for all that was launched before."""
        bits = np.empty((self.rows, self.width), self._bits)
        cl.enqueue_copy(self.queue, bits, self._whole, src_offset=self._guard)
        return bits

    def poison(self) -> "Buffer":
        """Guards and all. Written from the host, since `clEnqueueFillBuffer` is broken on some drivers."""
        cl.enqueue_copy(
            self.queue, self._whole, np.full(self._whole.size // self._bits.itemsize, self._poison)
        )
        return self

    def with_guards(self) -> NDArray[Any]:
        bits = np.empty(self._whole.size // self._bits.itemsize, self._bits)
        cl.enqueue_copy(self.queue, bits, self._whole)
        return bits

    def inspect(self, site: str) -> tuple[Floats, list[BadWrite]]:
        """The values of a poisoned buffer, and what was written that should not be, or the reverse."""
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
                bad_writes.append(
                    BadWrite(site, "unwritten", *divmod(int(missed[0]), self.width), missed.size)
                )
        return values.reshape(self.rows, self.width), bad_writes
