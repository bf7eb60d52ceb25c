"""Faults that stop the candidate."""

import os
import sys
import threading
from typing import Any

import torch

from harness._faults.base import Compute, Planted


class NoCumsum(Planted):
    def run(self, op: str, args: tuple[Any, ...], compute: Compute) -> Any:
        if op == "cumsum":
            raise NotImplementedError("The operator 'aten::cumsum.out' is not implemented for this device.")
        return compute()


class _AtFirstDecode(Planted):
    def run(self, op: str, args: tuple[Any, ...], compute: Compute) -> Any:
        if op == "mm" and len(args[0]) == 1:
            self.strike()
        return compute()

    def strike(self) -> None:
        raise NotImplementedError


class Abort(_AtFirstDecode):
    def strike(self) -> None:
        print("planted fault: failed assertion in the driver", file=sys.stderr)
        os.abort()


class Hang(_AtFirstDecode):
    def strike(self) -> None:
        threading.Event().wait()


class OutOfMemory(_AtFirstDecode):
    def strike(self) -> None:
        torch.empty(1 << 60, dtype=torch.uint8)
