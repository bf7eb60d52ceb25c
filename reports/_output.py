"""The console that all output goes through."""

import os

from rich.console import Console


class Output(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, emoji=False, markup=False)

    def on_broken_pipe(self) -> None:
        """A reader such as `head` has left. Rich would exit with 1, which here means a wrong backend."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
