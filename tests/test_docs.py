"""Checks the manual against the code: its links, paths, fields and flags, and every command in it."""

import argparse
import dataclasses
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
from ggml_builds import require_build
from helpers import ROOT, crosscheck
from language import preset

import reference
import reports
from crosscheck._parser import make_parser
from harness.core import results
from reference.loading import write_gguf

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SETS_UP = ("make ", "pip install ", "apt-get ", "Rscript ", "python -m training ")
"""CI itself, test_install.py and test_trained.py cover these."""

REPOSITORY_PATH = re.compile(
    r"(\.ci|\.github|benchmarks|crosscheck|docs|examples|harness|reference|reports|suites|tests|training)/"
    r"|.*\.py$"
)
USERS_SCRIPTS = ("repro/1/repro.py", "path/to/file.py")

SCRIPT = """import torch
torch.nn.functional.gelu(torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)).sum().backward()
"""
"""Stands for each of the user's scripts. The manual plants a fault in its `gelu_backward`."""


def commands(page):
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```", page.read_text(), re.M | re.S)
    lines = [line.strip() for block in blocks for line in block.splitlines()]
    return [line for line in lines if line and not line.startswith(("#", *SETS_UP))]


def code_in(page):
    """The text between backticks, inline or in a block."""
    return " ".join(text for _, text in re.findall(r"(```|`)(.+?)\1", page.read_text(), re.S))


def flags_of(parser):
    for action in parser._actions:
        yield from (flag for flag in action.option_strings if flag.startswith("--"))
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_repository_paths_exist(page):
    paths = re.findall(r"(?<!\S)[\w.-]+/[\w./-]*", code_in(page))
    in_repository = [path for path in paths if REPOSITORY_PATH.match(path) and path not in USERS_SCRIPTS]
    assert not [path for path in in_repository if not (ROOT / path).exists()]


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text())) == {
        page.name for page in PAGES[1:]
    }


def test_every_result_field_is_documented():
    types = [value for value in vars(results).values() if dataclasses.is_dataclass(value)]
    assert results.Run in types
    fields = {field.name for result_type in types for field in dataclasses.fields(result_type)}
    assert not fields - set(code_in(ROOT / "docs/results.md").split())


def test_every_csv_column_is_documented():
    columns = set(reports.dataframe(ROOT / "tests/samples/results-v1.json").columns)
    assert not columns - set(code_in(ROOT / "docs/reports.md").split())


def test_every_flag_is_documented():
    flags = set(flags_of(make_parser()))
    assert "--device" in flags
    assert not flags - {flag for page in PAGES for flag in re.findall(r"--[\w-]+", code_in(page))}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path, monkeypatch):
    tensors = reference.load("rwkv7-text").tensors
    weights = {name: torch.tensor(tensor.read()) for name, tensor in tensors.items()}
    torch.save(weights, tmp_path / "MODEL.pth")
    preset().save_pretrained(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # So nothing is downloaded.
    write_gguf(reference.load("rwkv7-text"), tmp_path / "MODEL.gguf", "q8_0")
    if re.search(r"--model \S+\.gguf|llama\.cpp", " ".join(commands(page))):
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{require_build() / 'bin'}")
    (tmp_path / "repro/1").mkdir(parents=True)
    for name in ("my_script.py", "train.py", "repro/1/repro.py"):
        (tmp_path / name).write_text(SCRIPT)
    absent = {"mps": not torch.backends.mps.is_available(), "cuda": not torch.cuda.is_available()}
    absent["metal"] = absent["gpu"] = sys.platform != "darwin"

    for line in commands(page):
        program, *arguments = shlex.split(line, comments=True)
        if program == "pytest":
            arguments = [sys.executable, "-m", "pytest", *arguments, f"--out={tmp_path / 'suite'}"]
            done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
        else:
            assert program == "crosscheck", line
            shrinks_briefly = ["--repro-seconds=2"] if "--fault" in arguments else []
            done = crosscheck(arguments[0], *shrinks_briefly, *arguments[1:], cwd=tmp_path)
        output = line + done.stdout + done.stderr
        if any(
            absent[device]
            for device in re.findall(r"mps|cuda|metal|(?<=--device )gpu", line.partition("#")[0])
        ):
            assert done.returncode == (1 if program == "pytest" else 3), output
            assert "is unavailable" in done.stdout, output
        else:
            assert done.returncode == ("--fault" in arguments), output
