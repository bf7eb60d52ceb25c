"""Installs the project outside the checkout, into a fresh environment that borrows this one's libraries."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata

import pytest
from helpers import ROOT

QUICK = (
    "--model",
    "rwkv7-text",
    "--device",
    "cpu",
    "--dtype",
    "fp16",
    "--tokens",
    "2",
    "--prompt-tokens",
    "2",
)


def call(*command, cwd):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "git URL"])
@pytest.mark.slow
def test_an_installed_copy_runs_the_main_job(tmp_path, form):
    source, home = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "crosscheck-out")
    )
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    libraries = call(
        python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path
    ).strip()
    # Unlike a site folder, a path in a .pth file does not bring this environment's editable install along.
    (home / libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    offline = ("--no-index", "--no-build-isolation")
    if form == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *offline, "--no-deps", source, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    else:
        call("git", "init", cwd=source)
        call("git", "add", ".", cwd=source)
        call(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-m",
            "copy",
            cwd=source,
        )
        target = f"git+{source.as_uri()}"
    call(python, "-m", "pip", "install", *offline, "--no-deps", "--ignore-installed", target, cwd=tmp_path)
    shutil.rmtree(source)

    assert str(home) in call(python, "-c", "import harness; print(harness.__file__)", cwd=tmp_path)
    assert "The run passed" in call(home / "bin" / "crosscheck", "run", *QUICK, cwd=tmp_path)
    kernels = (home / libraries / "harness/backends/opencl/kernels").glob("*.cl")
    assert {path.name for path in kernels} == {path.name for path in ROOT.glob("harness/**/*.cl")}
    assert "1 passed" in call(home / "bin" / "crosscheck", "suite", *QUICK, "-k", "layers", cwd=tmp_path)


def test_no_torch_build_misses_the_requirement():
    assert [line for line in metadata.requires("rwkv-crosscheck") if re.match(r"torch\b", line)] == ["torch"]
