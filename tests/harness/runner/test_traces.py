"""`crosscheck compare` and `crosscheck trace`."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SAMPLES, VERSIONS, arrays, from_arrays, make_context, saved, small
from safetensors.numpy import load_file
from safetensors.torch import save_file

import reference
from crosscheck._cli import main
from harness.checks.layers import tracing
from harness.checks.logits.steps import Rescaled
from harness.numerics.arithmetic import usual_arithmetic
from harness.runner.traces.commands import compare, read_for
from harness.runner.traces.truth import reference_sites
from reference.rwkv import run as run_steps

TOKENS = [5, 80, 33, 7, 120, 64, 9]


@pytest.fixture
def judge(tmp_path):
    def judged(model, logits, sites=None, tokens=TOKENS, dtype=None):
        np.savez(tmp_path / "trace.npz", tokens=tokens, logits=logits, **(sites or {}))
        trace = read_for(tmp_path / "trace.npz", model)
        return compare(trace, model, None, dtype or trace.likely_dtype(), False, lambda *_: None)

    return judged


def logits_of(model, tokens=TOKENS):
    return reference.forward(model, tokens)[0].astype(np.float32)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_references_own_trace_passes(judge, version):
    sites = reference_sites(model := small(version), TOKENS)
    run = judge(model, sites.pop("head"), sites)
    assert (run.verdict, run.findings, run.coverage) == ("pass", (), None)


@pytest.mark.parametrize(("version", "dtype"), [("4", "fp16"), ("6", "fp32"), ("7", "bf16")])
def test_a_port_with_some_sites_passes(judge, version, dtype):
    model = small(version, layers=7)
    output = make_context(model, dtype).engine.forward("port", TOKENS, True)
    sites = {name: rows for name, rows in output.sites.items() if name.endswith("residual")}
    sites |= {name: rows[-1] for name, rows in output.sites.items() if name.endswith("state")}
    run = judge(model, output.logits[-1], sites, dtype=dtype)
    assert (run.verdict, run.findings) == ("pass", ())
    assert run.settings["rescale_every"] == (6 if dtype == "fp16" else None)


def test_an_unknown_fault_is_placed_and_not_explained_away(judge):
    model = small("7", layers=3)
    weights = arrays(model)
    weights["blocks.1.ffn.value.weight"] *= 1.5
    sites = reference_sites(from_arrays(weights), TOKENS)
    run = judge(model, sites["head"], {name: rows for name, rows in sites.items() if "residual" in name})
    assert (run.verdict, run.findings[0].site) == ("fail", "blocks.1.ffn.residual")
    assert "variant" not in run.findings[0].message


@pytest.mark.parametrize("bits", [8, 32])
def test_progress_is_reported_after_every_block(tmp_path, monkeypatch, bits):
    model, events = small("7", layers=3, seed=bits), []
    step = np.abs(logits := logits_of(model)).max() / 2 ** (bits - 1)
    np.savez(tmp_path / "trace.npz", tokens=TOKENS, logits=np.round(logits / step) * step)
    trace, norm = read_for(tmp_path / "trace.npz", model), Rescaled.norm

    def noting_blocks(steps, site, *args):
        events.extend(["block"] if site == "ln1" else [])
        return norm(steps, site, *args)

    monkeypatch.setattr(Rescaled, "norm", noting_blocks)
    run = compare(trace, model, None, "fp32", False, lambda *shown: events.append(shown))
    assert run.verdict == ("fail" if bits == 8 else "pass")
    assert ("block", "block") not in itertools.pairwise(events)
    shown = [event for event in events if event != "block"]
    checking = [share for phase, share in shown if phase == "checking the trace"]
    searching = [share for phase, share in shown if phase.startswith("looking for the cause")]
    assert (checking, checking[-1]) == (sorted(checking), 1)
    assert (searching, bool(searching)) == (sorted(searching), bits == 8)


@pytest.mark.slow
def test_a_long_trace_is_judged_across_windows(judge, monkeypatch):
    monkeypatch.setattr(tracing, "TRACE_BYTES", 0)
    model, tokens = small("5.2"), list(range(20))
    sites = reference_sites(model, tokens)
    state = sites["blocks.1.att.state"][-1]
    assert judge(model, sites["head"][-1], {"blocks.1.att.state": state}, tokens).verdict == "pass"
    (finding,) = judge(model, sites["head"][-1], {"blocks.1.att.state": state * 1.5}, tokens).findings
    assert (finding.site, finding.position) == ("blocks.1.att.state", 19)


@pytest.mark.parametrize(("eps", "name"), [(1e-5, "eps 1e-5"), (16e-5, "eps 16e-5")])
def test_another_eps_is_named(judge, eps, name):
    model = small("6")
    run = judge(model, logits_of(replace(model, group_norm_eps=eps)))
    assert (run.verdict, name in run.findings[0].message) == ("fail", True)


@pytest.mark.parametrize("version", ["4", "5.2", "7"])
def test_a_transposed_state_is_named(judge, version):
    sites = reference_sites(model := small(version), TOKENS)
    states = {name: rows[-1].swapaxes(-1, -2) for name, rows in sites.items() if name.endswith("state")}
    (finding,) = judge(model, sites["head"], states).findings
    assert (finding.site, "state is transposed" in finding.message) == ("blocks.0.att.state", True)


def test_a_missing_rescale_is_named(judge):
    model = small("4", layers=8)
    halved_only, _ = run_steps(Rescaled(model, usual_arithmetic("4", "fp16")), TOKENS, None)
    assert "In the port the residual stream is halved" in judge(model, halved_only).findings[0].message
    weights = arrays(model)
    for name in weights:
        if name.startswith(("blocks.6", "blocks.7")) and name.endswith(
            ("att.output.weight", "ffn.value.weight")
        ):
            weights[name] /= 2
    message = judge(model, logits_of(from_arrays(weights))).findings[0].message
    assert "rescale is missing. In the port att.output" in message


@pytest.mark.parametrize(
    ("position", "rows"), [(6, [-1]), (2, [-1]), (3, [0, 1, 2, 4, 5, 6, 7]), (3, [0, 1, 2, 3, 5, 6, 7])]
)
def test_a_token_fed_twice_is_named(judge, position, rows):
    model = small("7")
    logits = logits_of(model, TOKENS[: position + 1] + TOKENS[position:])[rows]
    assert f"position {position} was fed twice" in judge(model, logits).findings[0].message


def test_a_coarser_dtype_is_suggested_or_read_from_the_file(judge, tmp_path):
    model = small("4")
    logits = make_context(model, "fp16").engine.forward("port", TOKENS, False).logits
    assert "--dtype fp16" in judge(model, logits).findings[0].message
    run = judge(model, logits.astype(np.float16))
    assert (run.verdict, run.dtype, "Only logits" in run.coverage) == ("pass", "fp16", True)
    tensors = {
        "tokens": torch.tensor([TOKENS], dtype=torch.int32),
        "logits": torch.tensor(logits)[None].bfloat16(),
    }
    save_file(tensors, tmp_path / "bf16")
    assert read_for(tmp_path / "bf16", model).likely_dtype() == "bf16"


def test_a_small_fault_after_right_sites_is_not_put_down_to_a_dtype(judge):
    weights = arrays(model := small("5.2"))
    weights["blocks.1.ffn.key.weight"] *= 1.001
    sites = reference_sites(from_arrays(weights), TOKENS)
    (finding,) = judge(
        model, sites["head"], {name: sites[name] for name in sites if "residual" in name}
    ).findings
    assert (finding.site, "--dtype" in finding.message) == ("blocks.1.ffn.residual", False)


def test_how_arrays_are_saved_neither_loosens_nor_fails_a_trace(judge):
    sites = reference_sites(model := small("4"), TOKENS)
    logits, halved = sites.pop("head"), {name: rows.astype(np.float16) for name, rows in sites.items()}
    with pytest.raises(reference.InputError, match="Say with --dtype"):
        judge(model, logits, {"emb": halved["emb"]})
    with pytest.raises(reference.InputError, match="too few digits to check fp32"):
        judge(model, logits.astype(np.float16), dtype="fp32")
    run = judge(model, logits.astype(np.float16), halved)
    assert (run.verdict, run.findings) == ("pass", ())
    assert "digits: blocks.0.att.time_decay" in run.notes[0]


def test_coverage_counts_positions(judge):
    model = small("4")
    sites = {name: rows[-1] for name, rows in reference_sites(model, TOKENS).items()}
    logits = sites.pop("head")
    coverage = judge(model, logits, sites).coverage
    assert "14.3% of all steps" in coverage
    assert "1 of 7 positions" in coverage
    assert "no step or layer" in judge(model, logits, {"emb": sites["emb"]}).coverage


def test_nan_fails(judge):
    assert judge(small("4"), np.full(131, np.nan)).findings[0].kind == "non_finite"


@pytest.mark.parametrize("name", ["rwkv4", "rwkv5.2", "rwkv6", "rwkv7"])
def test_the_published_logits(checkpoints, tmp_path, name):
    published = json.loads((checkpoints / "expected-logits.json").read_text())[f"{name}.safetensors"]
    np.savez(tmp_path / "t.npz", tokens=published["tokens"], logits=np.float32(published["last_logits"]))
    arguments = ["compare", f"{tmp_path}/t.npz", "--model", f"{checkpoints}/{name}", "--out", str(tmp_path)]
    assert main(arguments) == (name == "rwkv5.2")
    if name == "rwkv5.2":
        assert "GroupNorm eps 1e-5" in saved(tmp_path)["runs"][0]["findings"][0]["message"]
        assert main([*arguments, "--group-norm-eps", "1e-5"]) == 0


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_the_command_writes_a_trace_that_it_reads(tmp_path, suffix, capsys):
    arguments = [f"{tmp_path}/a trace.{suffix}", "--model", "rwkv4-tiny"]
    assert main(["trace", *arguments, "--prompt", "Hi"]) == 0
    assert main(["compare", *arguments, "--out", str(tmp_path)]) == 0
    contents = (np.load if suffix == "npz" else load_file)(arguments[0])
    assert (contents["tokens"].tolist(), contents["blocks.7.att.state"].shape) == ([72, 105], (2, 3, 96))
    assert main(["trace", *arguments]) == 2
    assert "File exists" in capsys.readouterr().err


def test_the_stored_sample_of_version_1_still_passes():
    model = reference.load("rwkv4-tiny")
    trace = read_for(SAMPLES / "trace-v1.safetensors", model)
    assert len(trace.sites) > 1
    assert compare(trace, model, None, trace.likely_dtype(), False, lambda *_: None).verdict == "pass"


GOOD = {"tokens": [1, 2], "logits": np.zeros((2, 131))}


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"logits,1.0\n", "neither"),
        (b"PK\x03\x04 and no more", "cut off"),
        (b"\xff\0\0\0\0\0\0\0{", "cut off"),
        ({"tokens": [1]}, "no `logits`"),
        (GOOD | {"tokens": [1, 131]}, "token 131"),
        (GOOD | {"tokens": [1.5, 2]}, "token 1.5"),
        (GOOD | {"tokens": [[1, 2], [3, 4]]}, "one sequence"),
        (GOOD | {"logits": np.zeros((2, 100))}, "131 ids"),
        (GOOD | {"logits": np.zeros((131, 2))}, r"must be \(2, 131\)"),
        (GOOD | {"logits": np.zeros((3, 131))}, r"must be \(2, 131\)"),
        (GOOD | {"logits": np.zeros((2, 131), int)}, "as floats"),
        (GOOD | {"blocks.0.att.kee": np.zeros(64)}, "mean blocks.0.att.key"),
        (GOOD | {"blocks.0.ln1": np.array([{}])}, "plain arrays"),
        (GOOD | {"head": np.zeros(131)}, "called `logits`"),
        ({"t/data.pkl": np.zeros(1)}, "torch.save"),
        (GOOD | {"version": 2}, "Upgrade"),
    ],
)
def test_bad_traces_are_explained(tmp_path, contents, words):
    path = tmp_path / "bad.npz"
    path.write_bytes(contents) if isinstance(contents, bytes) else np.savez(path, **contents)
    with pytest.raises(reference.InputError, match=words):
        read_for(path, small("4"))
