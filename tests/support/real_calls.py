"""Calls with the results that a real GPU gave. Those in tests/samples/h100 are from torch 2.11."""

import json
import operator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from harness.capture.replay import replay_of
from harness.ops import HostTensor, RecordedCall, Untouched
from harness.ops.calls import check_call

FOLDER = Path(__file__).parents[1] / "samples/h100"
_PLAIN_FIELDS = ("op", "pointwise", "has_tf32", "kernels")


def save(name, call, overload=None, listed=()):
    """`overload` is the op that torch replays, as in `aten.mm.default`. `listed` is as for `replay_of`."""
    arrays = {}

    def encoded(x):
        if isinstance(x, HostTensor):
            arrays[key := f"x{len(arrays)}"] = x.raw
            return {"array": key, "dtype": x.dtype}
        return [encoded(item) for item in x] if isinstance(x, (list, tuple)) else x

    record = {field: getattr(call, field) for field in _PLAIN_FIELDS} | {
        "args": encoded(list(call.args.items())),
        "results": encoded(list(call.results.items())),
        "untouched": encoded([(x.before, x.after) for x in call.untouched if x.is_input]),
        "allowed": sorted(call.allowed),
        "replay": [overload, list(listed)],
    }
    np.savez_compressed(FOLDER / f"{name}.npz", call=json.dumps(record), **arrays)


def load(name):
    arrays = np.load(FOLDER / f"{name}.npz")
    record = json.loads(
        str(arrays["call"]),
        object_hook=lambda x: HostTensor(arrays[x["array"]], x["dtype"]) if "array" in x else x,
    )
    overload, listed = record["replay"]
    return RecordedCall(
        **{field: record[field] for field in _PLAIN_FIELDS},
        args=dict(record["args"]),
        results=dict(record["results"]),
        untouched=[Untouched(*pair, is_input=True) for pair in record["untouched"]],
        allowed=frozenset(record["allowed"]),
        replay=overload and replay_of(operator.attrgetter(overload)(torch.ops), {}, True, listed),
    )


def codes(call):
    return [error.code for error in check_call(call)]


def with_result(call, key, change):
    """`change` takes the result's values in fp64, and returns others."""
    y = call.results[key]
    return replace(call, results=call.results | {key: HostTensor(change(y.wide().copy()), y.dtype)})
