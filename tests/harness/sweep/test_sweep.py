"""`--probes all`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import warnings

import pytest
import torch
from helpers import COMMAND, crosscheck, saved
from sweeping import swept

from harness.backends import Host
from harness.checks import ProbeSettings
from harness.core import EngineFailure, RunOptions
from harness.faults.base import Intercepting
from harness.ops import OpError, OpVerdict
from harness.runner import build_request
from harness.sweep import KnownBug, SavedRows, link_in_sweep, load_known_bugs
from harness.sweep.known_bugs import When
from reference import InputError

SWEEP = ("--device=cpu", "--checks=ops", "--probes=all", "--dtype=fp32", "--jobs=1")


def wrong(name, when=lambda *args, **kwargs: True):
    def scaled(op, *args, **kwargs):
        y = op(*args, **kwargs)
        return y.mul_(1.01) if when(*args, **kwargs) else y

    return lambda: Intercepting(scaled, name)


def test_an_op_a_module_and_an_optimizer_are_correct():
    findings, results = swept(["atan2", "nn.Linear", "optim.RMSprop"])
    assert (findings, [result.status for result in results]) == ([], ["right"] * 3)
    assert all(result.cases > 50 for result in results)


@pytest.mark.parametrize(
    ("op", "when", "described"),
    [
        ("tanh_backward", lambda *_: True, "sample 0 of tanh"),
        ("tanh", lambda x, **_: x.storage_offset() > 0, "(offset)"),
        ("tanh", lambda x, **_: 0 in x.stride() and x.numel() > 1, "(broadcast)"),
        ("tanh", lambda x, out=None: out is not None and out.stride()[-1] == 2, "out every second column"),
        ("tanh_", lambda *_: True, "in place form"),
        ("tanh", lambda x, **_: max(x.shape, default=0) > 300, "513"),
    ],
)
def test_a_fault_is_named_with_the_simplest_call_that_shows_it(op, when, described):
    (finding,), (result,) = swept(["tanh"], fault=wrong(op, when))
    assert (finding.op, finding.severity, result.status) == (f"aten.{op}", "error", "wrong")
    call = finding.message.partition("The call: ")[2]
    assert described in call
    assert call.count("(") == described.count("(")


def test_a_product_has_thousands_of_rows():
    (finding,), _ = swept(["mm"], fault=wrong("mm", lambda x, w, **_: len(x) > 2000))
    assert "4097×" in finding.message


def test_ops_that_share_a_cause_share_a_finding():
    (finding,), results = swept(["nn.Tanh", "tanh", "abs"], fault=wrong("tanh"))
    assert (finding.probe, finding.other_sites) == ("tanh", ("nn.Tanh",))
    assert [result.status for result in results] == ["wrong", "wrong", "right"]


def test_a_known_bug_is_a_warning_and_hides_no_other():
    bug = KnownBug(
        "aten.tanh", ("cpu",), ("fp32",), ">=2", "wrong_values", "link", when=When(layout="offset")
    )
    at_an_offset = wrong("tanh", lambda x, **_: x.storage_offset() > 0)
    findings, (result,) = swept(["tanh"], fault=at_an_offset, known=[bug])
    assert ([x.severity for x in findings], result.known_bug) == (["warning"], "link")
    findings, (result,) = swept(["tanh"], fault=wrong("tanh"), known=[bug])
    assert (sorted(x.severity for x in findings), result.known_bug) == (["error", "warning"], None)


def test_a_known_bug_that_costs_a_worker_hides_no_other():
    def faulty(op, x, **kwargs):
        if x.storage_offset():
            raise RuntimeError("Not at an offset.")
        return op(x, **kwargs).mul_(1.01 if x.numel() > 30000 else 1)

    bug = KnownBug("aten.tanh", ("cpu",), ("fp32",), ">=2", "raised", "link", when=When(layout="offset"))
    findings, _ = swept(["tanh"], fault=lambda: Intercepting(faulty, "tanh"), known=[bug])
    assert {x.code: x.severity for x in findings} == {"raised": "warning", "wrong_values": "error"}


def test_a_crash_can_be_a_known_bug():
    def dies(op, x, **kwargs):
        if x.storage_offset():
            raise SystemExit
        return op(x, **kwargs)

    @contextlib.contextmanager
    def crashing():
        try:
            with Intercepting(dies, "tanh"):
                yield
        except SystemExit:
            raise EngineFailure("crash", "crash", "was killed.") from None

    for layout, severity in (("offset", "warning"), ("broadcast", "error")):
        bug = KnownBug("aten.tanh", ("cpu",), ("fp32",), ">=2", "crash", "link", when=When(layout=layout))
        findings, _ = swept(["tanh"], fault=crashing, known=[bug])
        assert [(x.code, x.severity) for x in findings] == [("crash", severity)]


def test_a_known_bug_of_the_compiler_covers_one_op(tmp_path):
    entry = {"op": "torch.compile", "devices": ["cpu"], "dtypes": ["fp32"], "torch": ">=2", "code": "crash"}
    file = tmp_path / "bugs.json"
    file.write_text(json.dumps({"schema_version": 2, "bugs": [entry | {"link": "link"}]}))
    with pytest.raises(InputError, match="function"):
        load_known_bugs([file])
    entry |= {"link": "link", "when": {"function": "tanh"}}
    file.write_text(json.dumps({"schema_version": 2, "bugs": [entry]}))
    known, verdict = load_known_bugs([file]), OpVerdict("torch.compile", "cpu", "fp32", OpError("crash", ""))
    links = [link_in_sweep(known, name, verdict, lambda: None, "2.13.0") for name in ("tanh", "erf")]
    assert links == ["link", None]


def test_a_missing_op_and_a_fallback_are_not_correct():
    def missing(op, *args, **kwargs):
        raise NotImplementedError("aten::tanh is not currently implemented for this device.")

    def falling_back(op, *args, **kwargs):
        warnings.warn("The operator 'aten::tanh' will fall back to run on the CPU.", stacklevel=1)
        return op(*args, **kwargs)

    for replacement, status in ((missing, "unsupported"), (falling_back, "fallback")):
        (finding,), (result,) = swept(["tanh"], fault=lambda: Intercepting(replacement, "tanh"))  # noqa: B023
        assert (finding.op, finding.severity, result.status) == ("aten.tanh", "warning", status)


def test_finished_ops_are_used_again_only_with_the_same_setup(tmp_path):
    swept(["tanh"], fault=wrong("tanh"), saved=SavedRows(tmp_path, "old torch"))
    (file,) = tmp_path.iterdir()
    file.write_text(file.read_text() + '\n{"op": "cut sh')
    assert len(swept(["tanh", "abs"], saved=SavedRows(tmp_path, "old torch"))[0]) == 1
    assert swept(["tanh"], saved=SavedRows(tmp_path, "new torch"))[0] == []


def test_an_op_that_timed_out_runs_again_after_an_interruption(tmp_path):
    def hanging():
        raise EngineFailure("timeout", "timeout", "did not answer.")

    assert swept(["tanh"], fault=hanging, saved=SavedRows(tmp_path))[0][0].code == "timeout"
    assert swept(["tanh"], saved=SavedRows(tmp_path))[0] == []


def test_a_crash_while_samples_are_made_is_a_check_that_failed(monkeypatch):
    def crashing(*_):
        raise EngineFailure("crash", "crash", "was killed.")

    monkeypatch.setattr(Host, "sweep_samples", crashing)
    _, (result,) = swept(["tanh"])
    assert (result.status, result.reason) == ("unchecked", "internal_error")


def test_a_named_op_that_lacks_the_dtype_is_not_checked():
    available = [("linalg.inv", "fp32"), ("sign", "fp16")]
    assert ProbeSettings().swept_rows(available, "fp16") == [("sign", "fp16")]
    assert ProbeSettings(ops=("linalg.inv",)).swept_rows(available, "fp16") == [("linalg.inv", "fp16")]
    _, (result,) = swept(["linalg.inv"], "fp16")
    assert (result.status, "no sample of it in this dtype" in result.detail) == ("unchecked", True)


def test_an_op_that_cannot_be_made_huge_is_not_checked():
    _, results = swept(["arange", "lu_unpack"], depth="huge")
    assert [result.status for result in results] == ["unchecked"] * 2


def test_an_op_may_be_named_with_torch_in_front():
    options = RunOptions(checks="ops", probes="all", op=("torch.tanh, torch.ops.aten._safe_softmax.default",))
    assert build_request(options).probing.ops == ("tanh", "torch.ops.aten._safe_softmax.default")


def test_every_op_is_in_one_shard():
    names = [name for name in dir(torch) if name.islower()]
    shards = [[x for x in names if ProbeSettings(shard=(n, 3)).selects(x, "fp32")] for n in (1, 2, 3)]
    assert sorted(sum(shards, [])) == names  # noqa: RUF017
    assert min(map(len, shards)) > len(names) / 4


@pytest.mark.parametrize(
    ("option", "said"),
    [("--shard=3/2", "Give I/N"), ("--op=mse_loss", "need --probes all"), ("--jobs=0", "from 1")],
)
def test_bad_input(tmp_path, option, said):
    done = crosscheck("run", "--device=cpu", "--checks=ops", option, cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_wrong_op_gets_a_repro_and_a_misspelt_one_a_guess(tmp_path):
    done = crosscheck(
        "run",
        *SWEEP,
        "--op=nn.functional.mse_loss",
        "--fault=op-gain:mse_loss_backward",
        "--repro-seconds=5",
        "--out=o",
        cwd=tmp_path,
    )
    (finding,) = saved(tmp_path / "o")["runs"][0]["findings"]
    assert (done.returncode, finding["op"], bool(finding["repro"])) == (1, "aten.mse_loss_backward", True)
    assert not (tmp_path / "o/unfinished-sweep").exists()
    done = crosscheck("run", *SWEEP, "--op=mse_loss", cwd=tmp_path)
    assert (done.returncode, "Did you mean nn.functional.mse_loss?" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_crash_costs_one_op_under_xdist_too(tmp_path):
    options = ("--fault=multinomial-aborts", "--repro-seconds=0", "-n2", "-v", "--out=o")
    done = crosscheck("suite", *SWEEP, *options, "-k", "fp32 and (multinomial or erfc)", cwd=tmp_path)
    results = {x["op"]: x["status"] for x in saved(tmp_path / "o")["runs"][0]["ops"]}
    assert results == {"multinomial": "wrong", "erfc": "right", "special.erfcx": "right"}, done.stdout
    assert "1 failed, 2 passed" in done.stdout


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on(tmp_path):
    arguments = ["run", *SWEEP, "--op=erf,erfc,atan,atanh,sinh,cosh,nn.Linear,nn.Conv1d", "--out=o"]
    process = subprocess.Popen(
        [COMMAND, *arguments],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )
    # The file exists before its first row is in it.
    while process.poll() is None and not any(map(os.path.getsize, tmp_path.glob("o/unfinished-sweep/*"))):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert ("--out o" in process.communicate()[1], process.returncode) == (True, 130)
    done = crosscheck(*arguments, cwd=tmp_path)
    assert (done.returncode, "had run before an interruption" in done.stdout) == (0, True), done.stdout
    assert len(saved(tmp_path / "o")["runs"][0]["ops"]) == 8


@pytest.mark.slow
def test_shards_merge_into_one_scorecard(tmp_path):
    for shard in (1, 2):
        options = ("--op=erf,erfc,atan,sinh", f"--shard={shard}/2", f"--out=parts/{shard}")
        assert "lack the shards" in crosscheck("run", *SWEEP, *options, cwd=tmp_path).stdout
    done = crosscheck("report", "parts", "--out=all", cwd=tmp_path)
    assert (done.returncode, "lack the shards" in done.stdout) == (0, False)
    cells = re.findall(r">([a-z, ]*erfc[a-z, ]*)<", (tmp_path / "all/index.html").read_text("utf-8"))
    assert [sorted(cell.split(", ")) for cell in cells] == [["atan", "erf", "erfc", "sinh"]]


@pytest.mark.slow
def test_without_the_databases_the_built_in_probes_still_run(tmp_path):
    (tmp_path / "expecttest.py").write_text("raise ModuleNotFoundError(\"No module named 'expecttest'\")")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = crosscheck("run", *SWEEP, "--op=tanh", "--out=o", cwd=tmp_path, env=env)
    assert (done.returncode, "pip install expecttest" in done.stdout) == (3, True), done.stdout
    assert '"status": "right"' in json.dumps(saved(tmp_path / "o"))
    done = crosscheck("suite", *SWEEP, "-k", "tanh", "--out=suite", cwd=tmp_path, env=env)
    assert ("1 failed, 1 passed" in done.stdout, "pip install expecttest" in done.stdout) == (True, True)


@pytest.mark.slow
def test_compiled_graphs_are_checked(tmp_path):
    done = crosscheck("run", *SWEEP, "--mode=compile", "--op=std", "--out=o", cwd=tmp_path)
    (run,) = saved(tmp_path / "o")["runs"]
    assert (done.returncode, run["mode"], [x["status"] for x in run["ops"]]) == (0, "compile", ["right"])


@pytest.mark.slow
def test_stock_torch_has_no_error_where_fp16_is_most_awkward():
    ops = ["grid_sampler_2d", "sparse.mm.reduce", "histc", "_native_batch_norm_legit"]
    findings, _ = swept(ops, "fp16", known=load_known_bugs(()))
    assert [x.message for x in findings if x.severity == "error"] == []


def test_an_ordinary_layout_of_attention_is_not_a_known_bug():
    bugs = [bug for bug in load_known_bugs(()) if "flash_attention_for_cpu" in bug.op]
    assert {bug.when for bug in bugs} == {When(layout="strided last axis")}
    bug = KnownBug("aten.tanh", ("cpu",), ("fp32",), ">=2", "wrong_values", "link", when=bugs[0].when)
    for stride, severity in ((2, "warning"), (1, "error")):
        fault = wrong("tanh", lambda x, **_: x.shape[-1:] > (1,) and x.stride(-1) == stride)  # noqa: B023
        assert {x.severity for x in swept(["tanh"], fault=fault, known=[bug])[0]} >= {severity}


def test_an_op_that_runs_out_of_memory_says_so():
    def greedy(op, *args, **kwargs):
        raise MemoryError("std::bad_alloc")

    findings, results = swept(["tanh"], fault=lambda: Intercepting(greedy, "tanh"))
    assert (findings, [x.reason for x in results if x.status == "unchecked"]) == ([], ["out_of_memory"])
