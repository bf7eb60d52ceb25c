"""The logs and repros that results name. Results may come from anywhere, so only their own folder is read."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from harness.core.results import Run

_EXCERPT_BYTES = 6000
_BESIDE_A_REPRO = ("issue.md", "data.npz")


@dataclass(frozen=True)
class FileExcerpt:
    name: str
    link: str | None
    """None if the file is missing."""
    text: str = ""
    cut: bool = False


def _inside(folder: Path, name: str) -> Path | None:
    try:
        path = (folder / name).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def copy_evidence(runs: tuple[Run, ...], source: Path, target: Path) -> None:
    names = [run.log for run in runs if run.log]
    for finding in (each for run in runs for each in run.findings):
        names += finding.files
        scripts = [name for name in (finding.repro, *finding.files) if name and name.endswith(".py")]
        # A script needs what lies beside it: its data, and for OpenCL its kernels.
        for script in filter(None, (_inside(source, name) for name in scripts)):
            names += [str(path) for path in script.parent.iterdir()]
    for path in filter(None, (_inside(source, name) for name in dict.fromkeys(names))):
        copy = target / path.relative_to(source.resolve())
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


@dataclass(frozen=True)
class SavedFiles:
    folder: Path
    out: Path
    """Where the report goes. It is `folder`, or holds it."""

    def link(self, name: str) -> str | None:
        if not (path := _inside(self.folder, name)):
            return None
        return "./" + quote(os.fsencode(path.relative_to(self.out.resolve()).as_posix()))

    def exhibit(self, name: str) -> FileExcerpt:
        """The end of the file, where a log says what went wrong."""
        if not (path := _inside(self.folder, name)):
            return FileExcerpt(name, None)
        try:
            with path.open("rb") as file:
                start = file.seek(max(0, path.stat().st_size - _EXCERPT_BYTES))
                text = file.read().decode(errors="replace").replace("\r\n", "\n").expandtabs()
        except OSError:
            return FileExcerpt(name, None)
        return FileExcerpt(name, self.link(name), text, start > 0)

    def beside(self, repro: str) -> dict[str, str]:
        links = {name: self.link(str(Path(repro).parent / name)) for name in _BESIDE_A_REPRO}
        return {name: link for name, link in links.items() if link}
