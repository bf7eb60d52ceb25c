"""The rest of Crosscheck reads a backend's declaration, and never its name."""

import ast
import re
from dataclasses import replace

import pytest
from helpers import ROOT

from harness.backends.base import Backend, Candidate
from harness.backends.capacity import host_bytes, shares_host_memory
from harness.backends.host import Host
from harness.backends.pytorch import TORCH_BACKEND
from harness.backends.registry import BACKENDS, TRACE_BACKEND
from harness.core.failures import EngineFailure
from harness.core.options import RunOptions
from harness.runner.request import build_request
from reference import InputError, load

MADE_UP = Backend("made-up", TORCH_BACKEND.make_engine, default_models=("rwkv4-tiny",))


@pytest.fixture
def register(monkeypatch):
    return lambda **fields: monkeypatch.setitem(BACKENDS, MADE_UP.name, replace(MADE_UP, **fields))


def request(**options):
    return build_request(RunOptions(engine=MADE_UP.name, **options))


def test_registering_a_backend_makes_its_name_valid(register):
    with pytest.raises(InputError, match="made-up"):
        request()
    register()
    accepted = request()
    assert accepted.backends == (MADE_UP,)
    assert [workload.info.name for workload in accepted.workloads] == ["rwkv4-tiny"]


def test_only_its_declared_modes_are_accepted(register):
    register(modes=("eager", "jit"))
    assert request(mode="jit").settings.mode == "jit"
    with pytest.raises(InputError, match="no compile mode"):
        request(mode="compile")


def test_the_worker_enforces_the_modes_too(register):
    register()
    host = Host(MADE_UP.name)
    host.start(Candidate("cpu", "fp32", "jit"))
    with pytest.raises(EngineFailure, match="has no jit mode") as raised:
        host.load("rwkv4-tiny", 0)
    assert raised.value.verdict == "unsupported"


def test_it_chooses_its_default_mode(register):
    register(modes=("eager", "jit"), choose_mode=lambda given: given or "jit")
    assert request().settings.mode == "jit"


def test_it_runs_only_on_its_device_type(register):
    register(device_type="npu")
    assert request(device=("npu:1",)).devices == {"npu:1": MADE_UP.name}
    with pytest.raises(InputError, match="cannot run on cpu"):
        request(device=("cpu",))


def test_it_takes_only_the_faults_of_its_library(register):
    register(library="torch")
    assert request(fault="tf32").plant
    with pytest.raises(InputError, match="pyopencl"):
        request(fault="no-tail-guard")


def test_reading_the_whole_checkpoint_counts_as_host_memory(register):
    model, candidate = load("rwkv4-tiny"), Candidate("cuda", "fp16", engine=MADE_UP.name)
    register()
    streamed = host_bytes(model, candidate, False)
    register(reads_whole_checkpoint=True)
    assert host_bytes(model, candidate, False) == streamed + 4 * model.parameters


@pytest.mark.parametrize(
    ("device", "device_type", "shares"),
    [
        ("cpu", None, True),
        ("mps", None, True),
        ("sim:0", None, True),
        ("cuda:1", None, False),
        ("opencl", "CPU", True),
        ("opencl", "GPU", False),
    ],
)
def test_which_devices_share_host_memory(device, device_type, shares):
    assert shares_host_memory(device, device_type) is shares


ENGINE_NAMES = {*BACKENDS, TRACE_BACKEND.name}
HOLDS_AN_ENGINE_NAME = re.compile(r"engine|backend\w*(\[\w+\]|\(.*\))?(\.name|$)", re.I)


def engine_name_comparisons(source):
    """The lines that compare an engine's name with a literal: by an operator, `match` or `startswith`."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left, _, others):
                parts = [left, *others]
            case ast.Match(subject, cases):
                parts = [subject, *(case.pattern for case in cases)]
            case ast.Call(ast.Attribute(value, "startswith" | "endswith"), arguments):
                parts = [value, *arguments]
            case _:
                continue
        leaves = [leaf for part in parts for leaf in ast.walk(part)]
        literals = {leaf.value for leaf in leaves if isinstance(leaf, ast.Constant)}
        if literals & ENGINE_NAMES and any(HOLDS_AN_ENGINE_NAME.search(ast.unparse(part)) for part in parts):
            lines.append(node.lineno)
    return lines


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('run.engine == "torch"', [1]),
        ('"opencl" != backend.name', [1]),
        ('backend_for(device).name == "opencl"', [1]),
        ('engine in ("rwkv", "transformers")', [1]),
        ('run.engine.startswith("rwkv")', [1]),
        ('match engine:\n case "trace": pass', [1]),
        ('backend.library == "torch"', []),
        ("run.engine == last.engine", []),
    ],
)
def test_the_search_for_comparisons(source, expected):
    assert engine_name_comparisons(source) == expected


def test_no_other_source_compares_an_engines_name_with_a_literal():
    packages = ("crosscheck", "harness", "reference", "reports", "suites")
    files = [file for package in packages for file in (ROOT / package).rglob("*.py")]
    outside = [file for file in files if not file.is_relative_to(ROOT / "harness/backends")]
    assert outside
    comparisons = {file: engine_name_comparisons(file.read_text(encoding="utf-8")) for file in outside}
    assert {file: lines for file, lines in comparisons.items() if lines} == {}


def test_no_template_compares_an_engines_name_with_a_literal():
    comparison = re.compile(r"""(engine|backend\.name) *(==|!=|(not )?in) *[(\[]?["']""")
    templates = list((ROOT / "reports/templates").glob("*.html"))
    assert templates
    assert [file for file in templates if comparison.search(file.read_text(encoding="utf-8"))] == []
