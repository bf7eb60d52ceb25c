"""RWKV 4 to 7 in NumPy fp64: the truth that candidates are judged against.

The names in `__all__` are public. Modules that start with an underscore are private.
"""

from reference.errors import InputError
from reference.loading.models import load
from reference.rwkv import forward

__all__ = ["InputError", "forward", "load"]
