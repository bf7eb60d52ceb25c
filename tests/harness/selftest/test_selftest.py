"""The catalogue, and `selftest`."""

import contextlib
import csv
import dataclasses
import json
import re

import numpy as np
import pytest
from helpers import ROOT, crosscheck, holds, make_context, planted, probed, shared

from crosscheck._cli import main
from harness.backends import EnginePool
from harness.checks.kinds import check_layers
from harness.core.results import Environment, Finding, Run
from harness.core.storage import from_json
from harness.faults.catalogue import FAULTS
from harness.selftest import command, rivals, runs, variants
from harness.selftest.results import ScoredRun, SelfTest
from harness.workloads.workload import load_model

IN_A_MODEL = [
    fault
    for fault in FAULTS.values()
    if fault.site and fault.device != "sim" and not (fault.training or fault.mlx_op)
]
IN_AN_OP = [fault for fault in FAULTS.values() if fault.op and not fault.device and fault.family != "crash"]


def by_name(fault):
    return fault.name


def test_the_catalogue_covers_every_kind_of_report():
    file = shared("bug-reports.tsv")
    kinds = {row["kind"] for row in csv.DictReader(file.read_text().splitlines(), delimiter="\t")}
    assert {fault.family for fault in FAULTS.values() if not (fault.training or fault.mlx_op)} == kinds


@pytest.mark.parametrize("fault", IN_A_MODEL, ids=by_name)
@pytest.mark.slow
def test_a_fault_in_a_model_is_named_where_it_first_changes_a_value(fault):
    model, dtype = load_model(fault.model, 0), fault.dtypes[-1]
    options = {"device": fault.device or "cpu", "kernels": fault.kernels or "auto", "prompt": 5, "tokens": 1}

    def traced(context):
        calls = [context.engine.forward("own", tokens, True).sites for tokens in (context.prompt, [1] * 5)]
        return {
            (number, site): values for number, sites in enumerate(calls) for site, values in sites.items()
        }

    correct = traced(make_context(model, dtype, **options))
    with planted(fault.plant, model):
        finding = check_layers(make_context(model, dtype, **options)).findings[0]
    assert (finding.kind, finding.severity, finding.site) == (fault.shows_as[0], "error", fault.site)
    if "guard" not in fault.name:  # Those write only outside their buffers, or to where a later write wins.
        with planted(fault.plant, model):
            faulty = traced(make_context(model, dtype, **options))
        assert next(key[1] for key in correct if not np.array_equal(correct[key], faulty[key])) == fault.site


@pytest.mark.parametrize("fault", IN_AN_OP, ids=by_name)
def test_a_fault_in_an_op_is_found_by_its_probe(fault, monkeypatch):
    monkeypatch.setattr("harness.sweep.probes.selection._LONG_RUN_CALLS", 1)
    dtype = "int64" if fault.op in ("abs", "repeat_interleave") else fault.dtypes[-1]
    with planted(fault.plant, None):
        prober = probed([fault.op], dtype)
    assert (prober.findings()[0].kind, prober.results()[0].status) == (fault.shows_as[0], "wrong")


def selftest(folder, *arguments):
    done = crosscheck("selftest", "--out", "out", "--no-probes", *arguments, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "out" / "selftest.json").read_text())


@pytest.mark.slow
def test_a_share_of_the_faults(tmp_path):
    names = "projection-gain,int64-min-token,no-int64-cumsum,no-half-extension,cpu-fallback"
    output, saved = selftest(tmp_path, "--correct-runs", "0", "--faults", names)
    assert [run["outcome"] for run in saved["faults"]] == ["caught"] * 8
    assert "cpu-fallback (simulated)" in output
    assert re.search(r"Crosscheck +8 of 8 +2 of 2 +2 of 2", output)
    # Logits say nothing of a sampler.
    assert saved["faults"][2]["rivals"] == dict.fromkeys(rivals.RULES, False)


@pytest.mark.slow
def test_a_fault_in_a_quantised_mlx_model(tmp_path):
    pytest.importorskip("mlx_lm")
    _, saved = selftest(tmp_path, "--correct-runs", "0", "--faults", "mlx-qmm-large-batch")
    runs = [from_json(run, ScoredRun) for run in saved["faults"]]
    assert [(run.device, run.outcome, run.located) for run in runs] == [("mlx", "caught", True)] * 2


def test_a_fault_in_mlx_is_not_run_without_mlx(tmp_path, monkeypatch):
    (tmp_path / "mlx.py").write_text("raise ImportError('No module named mlx')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(EnginePool(60)) as pool:
        run = runs.SelfTestRunner(pool, "cpu", tmp_path).fault(FAULTS["mlx-matmul-gain"], "fp32", 0, print)
    assert run.outcome == "not run"
    assert "cannot be imported" in run.reason


@pytest.mark.parametrize(("op", "outcome"), [("mx.matmul", "caught"), (None, "wrong kind")])
def test_a_fault_in_mlx_must_be_blamed_on_its_op(op, outcome):
    run = Run("mlx", "cpu", "fp32", "eager", "fail", (Finding("mismatch", "error", "", op=op),))
    assert runs._fault_outcome(FAULTS["mlx-matmul-gain"], run) == outcome


def test_the_sample_for_a_torch_device_has_only_faults_in_torch():
    assert {fault.library for fault in command._chosen("sample")} == {"torch"}


@pytest.mark.slow
def test_a_seeded_share_of_the_correct_runs(tmp_path):
    _, saved = selftest(tmp_path, "--faults", "none", "--correct-runs", "8", "--seed", "7000")
    assert [run["outcome"] for run in saved["honest"]] == ["passed"] * 8
    assert {run["device"] for run in saved["honest"]} == {"cpu", "sim", "opencl"}


def test_seeds_in_a_row_meet_every_variant_in_every_dtype():
    drawn = {(variant.name, dtype) for variant, dtype, _ in (variants.draw(seed, ()) for seed in range(75))}
    assert drawn == {(variant.name, dtype) for variant in variants.VARIANTS for dtype in variant.dtypes}


@pytest.mark.parametrize(
    ("verdict", "findings", "as_fault", "as_correct"),
    [
        ("pass", [], "missed", "passed"),
        ("pass", [Finding("mismatch", "warning", "", known_bug="link")], "missed", "passed"),
        ("pass", [Finding("suspiciously_fast", "warning", "")], "missed", "false alarm"),
        ("fail", [Finding("non_finite", "error", "")], "wrong kind", "false alarm"),
        ("fail", [Finding("mismatch", "error", "")], "caught", "false alarm"),
        ("unavailable", [], "not run", "not run"),
    ],
)
def test_scoring(verdict, findings, as_fault, as_correct):
    run = Run("torch", "cpu", "fp32", "eager", verdict, tuple(findings))
    assert runs._fault_outcome(FAULTS["projection-gain"], run) == as_fault
    assert runs._correct_outcome(run) == as_correct


@pytest.mark.parametrize(
    ("outcome", "status"), [("caught", 0), ("missed", 1), ("false alarm", 1), ("not run", 3)]
)
def test_exit_status(outcome, status):
    assert (
        SelfTest(1, Environment(), (ScoredRun("a", "m", "cpu", "fp32", 0, outcome),)).exit_status("cpu")
        == status
    )


def test_the_rival_rules():
    exact = np.random.default_rng(0).standard_normal((4, 50))
    verdicts = [
        list(rivals.judge(exact + error, exact + 1e-5, exact, "fp32").values())
        for error in (1e-5, 5e-5, 1e-3, np.nan)
    ]
    assert verdicts == [[False, False, False], [False, False, True], [True, False, True], [True, True, True]]


def test_a_stored_selftest_opens_whole():
    stored = json.loads((ROOT / "tests/samples/selftest-v1.json").read_text())
    assert holds(dataclasses.asdict(from_json(stored, SelfTest)), stored)


def test_the_listing_gives_sources(capsys):
    assert main(["faults"]) == 0
    output = capsys.readouterr().out
    assert all(name in output and (fault.source or "") in output for name, fault in FAULTS.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--faults tf23", "Did you mean tf32?"),
        ("--correct-runs -1", "from 0 to"),
        ("--device opencl", "a torch device"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["selftest", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
