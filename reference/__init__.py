"""RWKV 4 to 7 in NumPy fp64: the reference that every backend is compared with.

Start at `run` in `rwkv.py`, then read `time_mix` in one of `v4.py` to `v7.py`. There, `s(site, op, *args)`
computes `op(*args)` and names that step `site`. `x` is a block's normalised input, and `last` is `x` at the
previous token. Only the names in `__all__` are public.
"""

from reference import ops, v4, v5, v7
from reference.errors import InputError, one_of, reading, suggestion
from reference.loading.models import load
from reference.matrix import Matrix
from reference.model import GROUP_NORM_EPS, Model, fingerprint, largest_weight
from reference.rwkv import State, forward, initial_state, run
from reference.shapes import RESIDUAL_WRITERS, TUNED_STATE
from reference.steps import Op, Recurrence, Steps
from reference.tensors import TILE_ELEMENTS, Array, Floats, Scaled, Stored, Tensor, Transposed, as_fp32
from reference.threads import by_rows, in_threads, one_blas_thread, thread_count
from reference.versions import VERSIONS

__all__ = ["InputError", "forward", "load"]
