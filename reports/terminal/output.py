"""The console that all output goes through, and the pieces that it prints."""

import os

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.core import printable

STYLES = {"good": "green", "bad": "bold red", "doubt": "yellow"}


class Terminal(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, emoji=False, markup=False)

    def on_broken_pipe(self) -> None:
        """A reader such as `head` has left. Rich would exit with 1, which here means a wrong backend."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def plain(words: str, style: str = "") -> Text:
    """Text that is never read as markup or as a terminal's control codes."""
    return Text(printable(words), style=style)


def table_of(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(plain(column), overflow="fold")
    return table
