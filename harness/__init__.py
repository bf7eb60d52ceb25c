"""Runs candidates and judges them.

The names in `__all__` are public. Modules that start with an underscore are private.
"""

from harness.core import load_results
from harness.watch import watch

__all__ = ["load_results", "watch"]
