"""Probes of ops that index, copy and cast. Their results must be exact."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from harness.core import FORMATS
from harness.ops.probes.calls import Call, Named, Operand
from harness.ops.probes.cases import OUT, ProbeCase
from harness.ops.probes.operands import OperandMaker
from harness.ops.probes.task import ANY, FINITE, Probe, ProbeFailure, Task, expecting

_EMBEDDING = "nn.functional.embedding"


def _lookup(m: OperandMaker) -> tuple[Operand, Operand]:
    table = m.tensor(*(m.shape if m.case.other_axis else m.shape[::-1]))
    return table, m.indices(table.shape[0], 3)


def _embedding(m: OperandMaker) -> Task:
    table, ids = _lookup(m)
    return expecting(table.values[ids.values], m.dtype, Call(_EMBEDDING, (ids, table)))


def _embedding_of_a_bad_id(m: OperandMaker) -> Task:
    call = Call(_EMBEDDING, (m.holding(np.array([0, m.case.rows]), "int64"), m.tensor()), must_refuse=True)
    text = "an out-of-range id returned a row instead of an error, so a bad token would go unnoticed"
    return Task(call, lambda _: ProbeFailure("bad_index_accepted", text), ())


def _index_select(m: OperandMaker) -> Task:
    table, ids = _lookup(m)
    return expecting(table.values[ids.values], m.dtype, Call("index_select", (table, 0, ids)))


def _index(m: OperandMaker) -> Task:
    table, ids = _lookup(m)
    return expecting(table.values[ids.values], m.dtype, Call("Tensor.__getitem__", (table, ids)))


def _gather(m: OperandMaker) -> Task:
    x, ids = m.tensor(), m.indices(m.case.width, m.case.rows, 9)
    return expecting(np.take_along_axis(x.values, ids.values, 1), m.dtype, Call("gather", (x, 1, ids)))


def _scatter(m: OperandMaker) -> Task:
    """No index is repeated, because torch does not specify which write is kept."""
    x = m.tensor()
    order = m.rng.permuted(np.broadcast_to(np.arange(m.case.width), m.shape), axis=1)
    ids = m.holding(order[:, : m.case.width // 2 + 1], "int64")
    source, exact = m.tensor(*ids.shape), x.values
    np.put_along_axis(exact, ids.values, source.values, 1)
    return expecting(exact, m.dtype, Call("scatter", (x, 1, ids, source)))


def _repeat_interleave(m: OperandMaker) -> Task:
    x = m.tensor()
    if m.case.other_axis:
        return expecting(x.values.repeat(2, 0), m.dtype, Call("repeat_interleave", (x, 2, 0)))
    counts = m.indices(4, m.case.width)
    return expecting(x.values.repeat(counts.values, 1), m.dtype, Call("repeat_interleave", (x, counts, 1)))


def _join(m: OperandMaker, name: str, function: Callable[..., Any]) -> Task:
    a, b, axis = m.tensor(), m.tensor(), int(m.case.other_axis)
    return expecting(function([a.values, b.values], axis), m.dtype, Call(name, ([a, b], axis)))


def _clone(m: OperandMaker) -> Task:
    x = m.tensor()
    return expecting(x.values, m.dtype, Call("Tensor.contiguous" if m.case.other_axis else "clone", (x,)))


def _copy(m: OperandMaker) -> Task:
    target, source = m.target(), m.tensor()
    task = expecting(source.values, m.dtype, Call("Tensor.copy_", (target, source)))
    return replace(task, targets=(target,))


def _fill(m: OperandMaker) -> Task:
    target, value = m.target(), 3 if m.case.other_axis else 0
    use_zero = m.case.rows % 2 and not value
    call = Call("Tensor.zero_", (target,)) if use_zero else Call("Tensor.fill_", (target, value))
    return replace(expecting(np.full_like(target.values, value), m.dtype, call), targets=(target,))


def _cast(m: OperandMaker, *device: str, to: str) -> Task:
    x = m.tensor()
    exact = np.trunc(x.values).astype(np.int64) if to == "int64" else x.values.astype(np.float64)
    narrows = to in FORMATS and (to != "fp32" or m.dtype == "int64")  # Such a cast may truncate.
    allowed = FORMATS[to].roundoff * np.abs(exact) / 2 if narrows else 0.0
    return expecting(exact, to, Call("Tensor.to", (x, *device, Named(to))), allowed)


def _other_float(m: OperandMaker) -> str:
    return "fp16" if m.dtype == "fp32" else "fp32"


def _upload(m: OperandMaker) -> Task:
    x = replace(m.tensor(), on_host=True)
    call = Call("Tensor.to", (x, Named("device")), {"non_blocking": not m.case.other_axis})
    return expecting(x.values, m.dtype, call)


PROBES = (
    Probe("embedding", _embedding),
    Probe("index_select", _index_select, ANY, OUT),
    Probe("index", _index, ANY),
    Probe("gather", _gather, ANY, OUT),
    Probe("scatter", _scatter, ANY, ("in place",)),
    Probe("repeat_interleave", _repeat_interleave, ANY),
    Probe("cat", lambda m: _join(m, "cat", np.concatenate), ANY, OUT),
    Probe("stack", lambda m: _join(m, "stack", np.stack), ANY, OUT),
    Probe("clone", _clone, ANY),
    Probe("copy_", _copy, ANY),
    Probe("fill_", _fill, ANY, values=()),
    Probe("to another dtype", lambda m: _cast(m, to=_other_float(m)), ANY),
    # Casting NaN to an integer is undefined.
    Probe("to another dtype", lambda m: _cast(m, to="int64"), values=FINITE),
    Probe("to the host with a cast", lambda m: _cast(m, "cpu", to=_other_float(m)), ANY),
    Probe("to the host as fp64", lambda m: _cast(m, "cpu", to="fp64")),
    Probe("to the device", _upload, ANY),
    # This comes last, because on CUDA the correct result is a device assert that ends the worker.
    Probe("embedding", _embedding_of_a_bad_id, only=(ProbeCase(3, 7),)),
)
