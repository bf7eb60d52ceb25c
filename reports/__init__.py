"""Turns results into reports for people. `dataframe` is the only public name.

`view.py` is the one view of the results. `terminal`, `files` and `history` render it.
"""

import os
from typing import TYPE_CHECKING

from harness.core import Results, load_results, our_reference

if TYPE_CHECKING:
    import pandas

__all__ = ["dataframe"]


def dataframe(*results: Results | str | os.PathLike[str]) -> "pandas.DataFrame":
    """One row for each run, with the columns of `results.csv` and its text unescaped.

    Takes results folders, or what `harness.load_results` gave, and raises as that does.
    """
    with our_reference():
        from reports.files.table import to_dataframe

    return to_dataframe([given if isinstance(given, Results) else load_results(given) for given in results])
