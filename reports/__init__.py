"""Turns results into reports for people. The names in `__all__` are public."""

from reports.files.table import dataframe

__all__ = ["dataframe"]
