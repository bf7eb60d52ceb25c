"""The simulated device's time. Work runs up a debt, which is paid only when the host waits for the device."""

import time

BYTES_PER_SECOND = 2e9
SECONDS_PER_OP = 2e-5
"""Slow enough that the device's time outweighs the host's, as on a real accelerator with a real model."""


class Clock:
    def __init__(self) -> None:
        self._owed = 0.0

    def charge(self, size: int) -> None:
        self._owed += SECONDS_PER_OP + size / BYTES_PER_SECOND

    def wait(self) -> None:
        owed, self._owed = self._owed, 0.0
        if owed:
            time.sleep(owed)


CLOCK = Clock()
