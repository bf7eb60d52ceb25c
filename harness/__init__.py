"""Runs models and ops on a device, and checks them against fp64.

Only the names in `__all__` are public. docs/developing.md describes the packages and their order.
"""

from harness.core import load_results
from harness.watch import watch

__all__ = ["load_results", "watch"]
