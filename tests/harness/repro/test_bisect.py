"""`crosscheck bisect`, on environments whose `torch` is only a version number."""

import itertools
import json
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SAMPLES, holds, require

from crosscheck._cli import main
from harness.core import from_json, to_json
from harness.repro.bisect import Bisection, Release
from harness.repro.bisect.attempt import outcome_of
from harness.repro.bisect.search import next_to_try

IN_A_CHILD = (
    "import subprocess, sys\n"
    "print('observed: status', subprocess.run([sys.executable, '-c', {!r}]).returncode); exit(1)"
)
WRONG_IN = "import torch\nraise SystemExit(torch.__version__[:3] in {})"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def environment(version):
    venv.create(folder := Path(f"env {version}"), symlinks=True)
    if version:
        packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
        Path(packages, "torch.py").write_text(f"__version__ = {version!r}")
    return str(folder)


def bisect(source, *options, script="repro.py"):
    Path(script).write_text(source)
    status = main(["bisect", script, "--out", "out", *options])
    return status, json.loads(Path("out/bisect.json").read_text())


def searched(truth, hint=None):
    outcomes = ["not run"] * len(truth)
    while (at := next_to_try(outcomes, hint)) is not None:
        outcomes[at] = truth[at]
    return outcomes


def found_in(outcomes):
    return Bisection.of("", [Release(str(at), outcome) for at, outcome in enumerate(outcomes)], None, True)


def test_the_search_agrees_with_trying_every_release():
    for begins, ends in itertools.combinations_with_replacement(range(8), 2):
        for skipped in itertools.product((False, True), repeat=7):
            truth = [
                "skipped" if skip else "wrong" if begins <= at < ends else "right"
                for at, skip in enumerate(skipped)
            ]
            quick, whole = found_in(searched(truth)), found_in(truth)
            assert (quick.first_bad, quick.first_fixed) == (whole.first_bad, whole.first_fixed), truth


def test_the_search_leaves_most_releases_out():
    assert searched(["right"] * 20 + ["wrong"] * 12).count("not run") >= 25
    assert "were not run" in " ".join(found_in(searched(["wrong"] * 3)).conclusions())
    assert searched(["right"] * 20 + ["wrong"] + ["right"] * 11, hint=20).count("not run") >= 20


@pytest.mark.parametrize(
    ("outcomes", "said"),
    [
        (
            "right skipped wrong",
            "First bad: 2. It was right in 0. The change may be in 1, which gave no answer.",
        ),
        ("wrong right", "so the bug may be older. First fixed: 1. It was wrong in 0."),
        ("wrong right wrong", "Wrong again: 2. It was right in 1. It is not fixed in 2"),
        ("right skipped", "right on every release that gave an answer"),
    ],
)
def test_conclusions(outcomes, said):
    assert said in " ".join(found_in(outcomes.split()).conclusions())


def test_existing_environments_in_any_order(capsys):
    versions = ("2.10.0+cpu", "2.4.1", "", "2.5.0.post100", "2.6.0")
    status, saved = bisect(WRONG_IN.format(("2.5", "2.6")), "--python", *map(environment, versions))
    assert (status, saved["first_bad"], saved["first_fixed"]) == (0, "2.5.0", "2.10.0")
    assert [x["outcome"] for x in saved["releases"]] == ["skipped", "right", "wrong", "wrong", "right"]
    assert "No module named 'torch'" in saved["releases"][0]["detail"]
    assert "First fixed: 2.10.0. It was wrong in 2.6.0." in capsys.readouterr().out


def test_no_answer_is_no_success():
    status, saved = bisect("import torch\ntorch.new_op()", "--python", environment("2.4.1"))
    assert (status, saved["first_bad"], saved["first_fixed"]) == (3, None, None)


@pytest.mark.parametrize(
    ("source", "outcome", "detail"),
    [
        ("import warnings; warnings.warn('old')", "right", None),
        ("raise SystemExit('it differs')", "wrong", None),
        ("assert False", "wrong", "AssertionError"),
        (
            "assert 0, 'Tensor-likes are not close!\\n\\nMismatched: 3'",
            "wrong",
            "AssertionError: Tensor-likes",
        ),
        ("raise RuntimeError('INTERNAL ASSERT FAILED')", "wrong", "INTERNAL ASSERT"),
        ("try: import nothing\nexcept ImportError: assert 0", "wrong", "AssertionError"),
        ("raise RuntimeError('\"addmm\" not implemented for Half')", "skipped", "not implemented"),
        ("assert 0, 'Torch not compiled with CUDA enabled'", "skipped", "CUDA"),
        ("import os; os.new_op", "skipped", "AttributeError"),
        ("len(x=1)", "skipped", "TypeError"),
        ("def (", "skipped", "SyntaxError"),
        ("import sys; sys.argv[1]", "skipped", "needs an argument"),
        ("import sys; sys.exit('usage: script.py DEVICE')", "skipped", "needs an argument"),
        ("[][1]", "wrong", "IndexError"),
        (IN_A_CHILD.format("len(x=1)"), "skipped", "TypeError"),
        (IN_A_CHILD.format("assert 0"), "wrong", "AssertionError"),
        (IN_A_CHILD.format("import os; os.abort()"), "wrong", None),
        ("print('observed:', repr(AttributeError('no op'))); exit(1)", "skipped", "no op"),
        ("# x is not supported on mps\nprint('observed:', repr(TypeError('no op'))); exit(1)", "wrong", None),
        ("print('observed:', repr(AttributeError('no op')))", "skipped", "no op"),
        ("print('observed:', repr(IndexError('out of range')))", "right", None),
        ("raise RuntimeError('operator torchvision::nms does not exist')", "skipped", "nms"),
        ("raise OSError('libcudnn.so.8: cannot open shared object file')", "skipped", "libcudnn"),
        ("assert 0, 'this is not supported by the data'", "wrong", "AssertionError"),
        ("import traceback\ntry: import nothing\nexcept: traceback.print_exc(); exit(1)", "wrong", None),
        ("import os; os.system('sleep 5 &'); exit(1)", "wrong", None),
        ("import sys; assert (__name__, sys.argv) == ('__main__', [__file__])", "right", None),
        ("raise SystemExit(125)", "skipped", "status 125"),
        ("import os; os.abort()", "skipped", "SIGABRT"),
    ],
)
def test_what_counts_as_wrong(source, outcome, detail):
    (script := Path("script.py")).write_text(source)
    actual, said = outcome_of(Path(sys.executable), script, {}, 60)
    assert actual == outcome
    assert detail in said if detail else said is None


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        ("aten.add.Tensor(x)", "skipped"),
        ("aten.add.Tensor(x, x, newer=1)", "skipped"),
        ("aten.add.Tensor(x, x, other=x)", "skipped"),
        ("aten.add(x, x, newer=1)", "skipped"),
        ("aten.relu.default(x, x)", "skipped"),
        ("aten.sum.dim_IntList(x, 'newer')", "skipped"),
        ("aten.gelu(x, approximate='newer')", "skipped"),
        ("torch.div(x, x, rounding_mode='newer')", "skipped"),
        ("torch.jit.CompilationUnit('def f(x):\\n  return torch.relu(x, newer=1)\\n')", "skipped"),
        ("torch.jit.CompilationUnit('def f(x):\\n  return torch.newer(x)\\n')", "skipped"),
        ("aten.add.Tensor(x, torch.ones(3))", "wrong"),
    ],
)
def test_an_argument_that_the_release_lacks_is_a_skip(call, outcome):
    """The script raises torch's real exception, or prints it as a repro does, without importing torch."""
    with pytest.raises(RuntimeError) as raised:
        eval(call, {"torch": torch, "aten": torch.ops.aten, "x": torch.ones(2)})
    for source in ("raise {!r}", "print('observed:', repr({!r})); exit(1)"):
        (script := Path("script.py")).write_text(source.format(raised.value))
        assert outcome_of(Path(sys.executable), script, {}, 60)[0] == outcome


def test_a_hang_is_a_skip():
    (script := Path("script.py")).write_text("import os; os.system('sleep 600')")
    assert outcome_of(Path(sys.executable), script, {}, 0.5)[0] == "skipped"


def test_the_draft_issue_gets_one_table_and_keeps_the_users_text():
    original = (ROOT / "examples/row_shift/issue.md").read_text("utf-8").partition("### Is it a")[0]
    Path("issue.md").write_text(original.partition("### Versions")[0] + "### Versions\n\nmine\n", "utf-8")
    pythons = ("--python", environment("2.4.1"), environment("2.5.0"))
    bisect(WRONG_IN.format(("2.4",)), *pythons)
    note = "> A quote of mine.\n\n| 2.1 | a row of mine |"
    text = Path("issue.md").read_text("utf-8").replace("### Versions", f"{note}\n\n### Versions")
    Path("issue.md").write_text(text, "utf-8")
    bisect(WRONG_IN.format(("2.5",)), *pythons)
    text = Path("issue.md").read_text("utf-8")
    assert text.startswith(original.partition("### Versions")[0])
    table = "| 2.4.1 | right |  |\n| 2.5.0 | wrong |  |\n\n<!-- to here -->"
    assert text.endswith(f"{table}\n\n{note}\n\n### Versions\n\nmine\n")
    assert (text.count("regression?"), text.count("| 2.4.1")) == (1, 1)


def test_two_builds_of_one_version_show_no_fix(capsys):
    pythons = [environment("2.3.0+cu121"), environment("2.3.0+cpu")]
    for order in (pythons, pythons[::-1]):
        _, saved = bisect("import torch\nexit('cu1' in torch.__version__)", "--python", *order)
        assert (saved["first_bad"], saved["first_fixed"]) == ("2.3.0", None)
        assert "right in 2.3.0+cpu, and wrong in 2.3.0+cu121" in " ".join(capsys.readouterr().out.split())


def test_the_version_is_that_of_the_torch_which_the_script_imports():
    Path("torch.py").write_text("__version__ = '9.9.0'")
    Path("bug").mkdir()
    _, saved = bisect(WRONG_IN.format(("2.4",)), "--python", environment("2.4.1"), script="bug/repro.py")
    assert saved["first_bad"] == "2.4.1"


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_script_that_python_cannot_read(encoding, capsys):
    Path("repro.py").write_text("print('café')", encoding)
    assert main(["bisect", "repro.py", "--python", sys.executable]) == 2
    assert "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--torch", "2.4"), "Give FIRST..LAST"),
        (("--torch", "2.9..2.4"), "older release must come first"),
        (("--torch", "2.4..", "--installer", "pipp"), "Did you mean pip?"),
        (("--python", "nowhere/python"), "There is no Python at"),
        (("--python", sys.executable, "--installer", "pip"), "installs nothing"),
    ],
)
def test_bad_input(options, said, capsys):
    Path("repro.py").touch()
    assert main(["bisect", "repro.py", *options]) == 2
    assert said in capsys.readouterr().err
    assert not Path("crosscheck-out").exists()


def wheel(name, version, needs=""):
    Path("wheels").mkdir(exist_ok=True)
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as file:
        info = f"{name}-{version}.dist-info"
        file.writestr(f"{name}.py", f"__version__ = {version!r}")
        file.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
def test_pip_installs_once_and_a_failed_install_is_a_skip(monkeypatch, capsys):
    for version in ("2.3.0", "2.4.0", "2.6.1", "2.7.0"):
        wheel("torch", version)
    wheel("torch", "2.5.0", "Requires-Dist: missing\n")
    wheel("numpy", "2.0.0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(Path("wheels").absolute()))
    for installs in (3, 1):
        status, saved = bisect(WRONG_IN.format(("2.6",)), "--torch", "2.4..2.6", "--installer", "pip")
        assert (status, saved["first_bad"], saved["first_fixed"]) == (0, "2.6.1", None)
        assert [x["outcome"] for x in saved["releases"]] == ["right", "skipped", "wrong"]
        assert capsys.readouterr().err.count("to download") == installs


@pytest.mark.slow
def test_micromamba_finds_a_real_bug_in_torch_2_0(capsys):
    require(shutil.which("micromamba"), "micromamba is not installed")
    source = (ROOT / "examples/bf16_sum.py").read_text()
    status, saved = bisect(source, "--torch", "2.0.0..2.0.0")
    shutil.rmtree("cache")
    assert (status, saved["first_bad"], saved["installer"]) == (0, "2.0.0", "micromamba")
    assert " MB to download" in capsys.readouterr().err


def test_version_1_still_opens():
    stored = json.loads((SAMPLES / "bisect-v1.json").read_text())
    assert holds(json.loads(to_json(from_json(stored, Bisection))), stored)
