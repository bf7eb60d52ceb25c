"""Picks a token on the device. The host supplies only a random number and the earlier tokens."""

import numpy as np

from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.program import Program
from harness.core import FP32, Sampling
from harness.numerics import TokenIds

_PLAIN = Sampling(temperature=1.0, repetition_penalty=1.0)


def choose(program: Program, logits: Buffer, sampling: Sampling | None, history: TokenIds, seed: int) -> int:
    """If a kernel writes no token, the result is the poison value, which is not a valid id."""
    n = logits.width
    id_bits = n.bit_length()
    scores, marks, keys, weights, best, token = (
        Buffer(program.queue, 1, words, FP32) for words in (n, -(-n // 4), 2 * n, 2 * n, 1, 1)
    )
    marked = np.zeros(n, np.uint8)
    marked[np.asarray(history, np.intp)] = 1
    marks.write(marked)
    settings = sampling or _PLAIN
    penalty, temperature = float(settings.repetition_penalty), float(settings.temperature)
    last_row = (logits.rows - 1) * n
    program.run(
        program.for_elements("score", n, 1, scores, n, logits, last_row, marks, penalty, temperature),
        program.for_groups("most_likely", 1, best.poison(), n, scores, keys, id_bits),
    )
    if sampling:
        random_bits = int(np.random.default_rng(seed).integers(-(2**31), 2**31))
        draw = (weights, min(sampling.top_k or n, n), float(sampling.top_p), random_bits)
        program.run(program.for_groups("choose", 1, token.poison(), n, scores, keys, id_bits, best, *draw))
    return int((token if sampling else best).read().view(np.int32)[0, 0])
