"""Turns results into reports for people. The names in `__all__` are public."""

from reports.table import dataframe

__all__ = ["dataframe"]
