"""Faults that make a run crash, hang or raise an error."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.faults.base import Planter, replacing


@replacing("cumsum", "cumsum_")
def no_cumsum(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    raise NotImplementedError("The operator 'aten::cumsum.out' is not implemented for this device.")


@replacing("cumsum", "cumsum_")
def no_int64_cumsum(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.dtype == torch.int64:
        raise RuntimeError("This device does not support cumsum op with int64 input")
    return op(x, *args, **kwargs)


def _abort() -> None:
    print("planted fault: failed assertion in the driver", file=sys.stderr)
    os.abort()


@replacing("multinomial")
def multinomial_aborts(op: Any, x: Tensor, samples: int, replacement: bool = False, **kwargs: Any) -> Tensor:
    if replacement and x.shape[-1] >= 2**15:
        _abort()
    return op(x, samples, replacement, **kwargs)


def _at_first_decode(fail: Callable[[], Any]) -> Planter:
    @replacing("mm")
    def mm(op: Any, x: Tensor, *args: Any, **out: Any) -> Tensor:
        if len(x) == 1:
            fail()
        return op(x, *args, **out)

    return mm


abort = _at_first_decode(_abort)
hang = _at_first_decode(threading.Event().wait)
out_of_memory = _at_first_decode(lambda: torch.empty(1 << 60, dtype=torch.uint8))
