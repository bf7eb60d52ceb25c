"""RWKV 4 to 7 in NumPy fp64: the truth that candidates are judged against.

The equations are in `rwkv.py` and `v4.py` to `v7.py`. Only the names in `__all__` are public.
"""

from reference import ops, v4, v5, v7
from reference.errors import InputError, one_of, suggestion
from reference.loading.models import load
from reference.matrix import Matrix
from reference.model import GROUP_NORM_EPS, Model, fingerprint, largest_weight
from reference.rwkv import State, forward, initial_state, run
from reference.shapes import RESIDUAL_WRITERS
from reference.steps import Op, Recurrence, Steps
from reference.tensors import TILE_ELEMENTS, Array, Floats, Stored, Tensor
from reference.versions import VERSIONS

__all__ = ["InputError", "forward", "load"]
