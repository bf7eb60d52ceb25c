"""The logs and repros that results name. Results may come from anywhere, so only their own folder is read."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from harness.core import file_inside

_EXCERPT_BYTES = 6000
_BESIDE_A_REPRO = ("issue.md", "data.npz")


@dataclass(frozen=True)
class FileExcerpt:
    name: str
    link: str | None
    """None if the file is missing."""
    text: str = ""
    cut: bool = False


@dataclass(frozen=True)
class SavedFiles:
    folder: Path
    out: Path
    """Where the report goes. It is `folder`, or holds it."""

    def link(self, name: str) -> str | None:
        if not (path := file_inside(self.folder, name)):
            return None
        return "./" + quote(os.fsencode(path.relative_to(self.out.resolve()).as_posix()))

    def tail(self, name: str) -> FileExcerpt:
        """The end of the file, where a log says what went wrong."""
        if not (path := file_inside(self.folder, name)):
            return FileExcerpt(name, None)
        try:
            with path.open("rb") as file:
                start = file.seek(max(0, path.stat().st_size - _EXCERPT_BYTES))
                text = file.read().decode(errors="replace").replace("\r\n", "\n").expandtabs()
        except OSError:
            return FileExcerpt(name, None)
        return FileExcerpt(name, self.link(name), text, start > 0)

    def links_beside(self, repro: str) -> dict[str, str]:
        links = {name: self.link(str(Path(repro).parent / name)) for name in _BESIDE_A_REPRO}
        return {name: link for name, link in links.items() if link}
