"""Reads sequences with the reference of a GGUF file, together and alone, and plants errors in generations.

python tests/support/ggml_batches.py BUILD FILE...

It prints a line of JSON for each. llama.cpp stays out of the tests' own processes, which have loaded torch.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

from harness.backends import LLAMA_CPP_BACKEND, Candidate, ForwardOutput
from harness.checks.base import CheckContext, ForwardCall
from harness.checks.kinds import kind_of
from harness.checks.tokens.check import check_tokens
from harness.core import Sampling
from harness.workloads import GgufSource, load_model

LENGTHS = (9, 1, 40, 9, 230)
"""The last one does not fit into the batch."""


def loaded(build, path):
    engine, model = LLAMA_CPP_BACKEND.make_engine(), load_model(GgufSource(Path(path)), 0)
    engine.start(Candidate("cpu", model.only_dtype, llama_cpp=build))
    return CheckContext(engine, model, engine.load(model), (3, 4, 5), 3, 0, Sampling(), None, lambda *_: None)


def read(context, sequences, ahead):
    """Returns the logits and the simulated drift, and how many bytes were dequantised for the short ones."""
    calls = [
        [ForwardCall(tokens, ForwardOutput(np.zeros((len(tokens), 1)), frozenset()))] for tokens in ahead
    ]
    with mock.patch("gguf.dequantize", side_effect=gguf.dequantize) as dequantize:
        new_reference = kind_of(context.model).logits(context, calls)
        results = [new_reference().advance(tokens, frozenset()) for tokens in sequences[:-1]]
    results.append(new_reference().advance(sequences[-1], frozenset()))
    logits, _, drift = map(np.concatenate, zip(*results, strict=True))
    return logits, drift, sum(call.args[0].size for call in dequantize.call_args_list)


def errors_with_wrong_logits(context, stream):
    right = context.engine.forward

    def wrong(name, *args):
        output = right(name, *args)
        output.logits[-1, 5] += 10 * output.logits.std() * (name == stream)
        return output

    with mock.patch.object(context.engine, "forward", wrong):
        return [x.message.partition(",")[0] for x in check_tokens(context).findings if x.kind == "mismatch"]


def main(build, *paths):
    for path in paths:
        context, rng = loaded(build, path), np.random.default_rng(0)
        sequences = [rng.integers(context.model.vocab, size=length).tolist() for length in LENGTHS]
        together, alone = read(context, sequences, sequences), read(context, sequences, [])
        figures = {
            "logits_differ_by": float(np.abs(together[0] - alone[0]).max()),
            "drift_ratio": float(together[1].mean() / alone[1].mean()),
            "bytes_dequantised": (together[2], alone[2]),
            "errors": [errors_with_wrong_logits(loaded(build, path), x) for x in (None, "greedy", "sampled")],
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
