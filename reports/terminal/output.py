"""The console that all output goes through, and the pieces that it prints."""

import os
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.core import Environment, printable
from reports.words import Badge, versions

_STYLES = {"good": "green", "bad": "bold red", "doubt": "yellow"}


class Terminal(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, emoji=False, markup=False)

    def on_broken_pipe(self) -> None:
        """A reader such as `head` closed the pipe. Rich would exit with 1, which here means a failed run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def plain(text: str, style: str = "") -> Text:
    """Text that is never read as markup or as a terminal's control codes."""
    return Text(printable(text), style=style)


def styled(badge: Badge, end: str = "") -> Text:
    return plain(badge.words + end, _STYLES[badge.tone])


def machine(environment: Environment, engines: str = "") -> Text:
    """`engines` is shown if no library has a version."""
    process = f"{environment.process_arch}{' under Rosetta' if environment.rosetta else ''}"
    software = " and ".join(versions(environment)) or engines or "No usable engine"
    name = f"{environment.machine}: " if environment.machine else ""
    return plain(f"{name}{software} on {environment.chip} ({process})", "bold")


def print_paragraphs(console: Console, *paragraphs: Iterable[Text]) -> None:
    """Leaves wrapping to the terminal, so that paths and site names can be copied whole."""
    texts = (Text("\n").join(lines) for lines in paragraphs)
    console.print(*filter(None, texts), sep="\n\n", soft_wrap=True)


def table_of(*columns: str) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(plain(column), overflow="fold")
    return table
