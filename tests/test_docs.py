"""Runs the commands in the manual, page by page, as they are written."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, crosscheck

import reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SETS_UP = ("make ", "pip install ", "apt-get ", "Rscript ", "python -m training ")
"""CI itself, test_install.py and test_trained.py cover these."""


def commands(page):
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```", page.read_text(), re.M | re.S)
    lines = [line.strip() for block in blocks for line in block.splitlines()]
    return [line for line in lines if not line.startswith(SETS_UP)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path):
    tensors = reference.load("rwkv7-text").tensors
    torch.save({name: torch.tensor(each.read()) for name, each in tensors.items()}, tmp_path / "MODEL.pth")
    (tmp_path / "repro/1").mkdir(parents=True)
    for name in ("my_script.py", "generate.py", "repro/1/repro.py"):
        (tmp_path / name).write_text("import torch\ntorch.ones(2, 2) @ torch.ones(2, 2)\n")
    absent = {"mps": not torch.backends.mps.is_available(), "cuda": not torch.cuda.is_available()}

    for line in commands(page):
        program, *arguments = shlex.split(line, comments=True)
        if program == "pytest":
            arguments = [sys.executable, "-m", "pytest", *arguments, f"--out={tmp_path / 'suite'}"]
            done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
        else:
            assert program == "crosscheck", line
            done = crosscheck(*arguments, cwd=tmp_path)
        output = line + done.stdout + done.stderr
        if any(absent[device] for device in re.findall("mps|cuda", line.partition("#")[0])):
            assert done.returncode == (1 if program == "pytest" else 3), output
            assert "is unavailable" in done.stdout, output
        else:
            assert done.returncode == ("--fault" in arguments), output
