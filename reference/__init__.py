"""RWKV 4 to 7 in NumPy fp64: the truth that candidates are judged against.

The names in `__all__` are public. Modules that start with an underscore are private.
"""

from reference._errors import InputError
from reference._forward import forward
from reference._load import load

__all__ = ["InputError", "forward", "load"]
