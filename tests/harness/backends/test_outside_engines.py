"""The `rwkv` package and transformers, observed from outside."""

import gc
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CHECKPOINTS, VERSIONS, arrays, crosscheck, kinds, make_context, planted, saved, small
from hypothesis import given
from hypothesis import strategies as st
from planting import Replacing

import reference
from harness.backends.rwkv_package.strategies import read_strategy
from harness.checks import quantising_cost
from harness.checks.kinds import check_layers
from harness.checks.speed import check_speed
from harness.checks.tokens.check import check_tokens
from harness.core.failures import EngineFailure
from harness.core.results import Sampling
from harness.faults.catalogue import find_fault
from reference.loading.assembly import assemble
from reference.tensors import Stored

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SPLIT = "cpu fp16 *3 -> cpu fp32i8 *2 -> cpu bf16"


@pytest.fixture(autouse=True)
def _quick_collections():
    """The package collects garbage after loading each block, which is slow in a process as full as this."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _own_environment():
    """The engine sets the package's switches, which later tests' processes must not inherit."""
    with mock.patch.dict(os.environ):
        yield


def package(model, strategy="cpu fp32", mode="eager", **options):
    dtype = re.search(r"[fb][pf]\d\d", strategy)[0]
    return make_context(model, dtype, mode, engine="rwkv", strategy=strategy, **options)


def errors(outcome):
    return [finding for finding in outcome.findings if finding.severity == "error"]


def in_bf16(model):
    halved = {
        name: Stored((values.view(np.uint32) >> 16).astype(np.uint16))
        for name, values in arrays(model).items()
    }
    return assemble("bf16", halved)


@pytest.mark.parametrize(
    ("version", "strategy", "mode"),
    [
        *((version, "cpu fp16", "eager") for version in VERSIONS),
        ("4", "cpu fp32", "jit"),
        ("7", "cpu fp32", "jit"),
        ("5.2", "cpu fp16i8", "eager"),
    ],
)
def test_the_package_passes(version, strategy, mode):
    outcome = check_layers(package(small(version), strategy, mode))
    assert (outcome.status, outcome.findings, outcome.layers.steps_not_judged) == ("pass", (), 0)
    shown = {site.name for site in outcome.layers.sites}
    assert {"blocks.1.att.state", "blocks.1.att.key", "blocks.1.ffn.residual", "head"} <= shown
    assert "sites were recorded" in outcome.coverage


def test_each_stage_of_a_split_is_held_to_its_own_precision():
    model = small("4", layers=7)
    with planted(find_fault("projection-gain:blocks.6.ffn.key").plant, model):
        context = package(model, "cpu bf16 *6 -> cpu fp32")
        assert [finding.site for finding in check_layers(context).findings] == ["blocks.6.ffn.key"]
    assert "6 on cpu bf16, then 2 on cpu fp32" in context.arithmetic.notes[0]


@pytest.mark.parametrize(
    ("engine", "version", "strategy"),
    [
        ("rwkv", "6", "cpu fp32"),
        ("rwkv", "7", "cpu fp32"),
        ("rwkv", "4", "cpu fp32i8"),
        ("transformers", "4", None),
    ],
)
def test_a_planted_gain_is_named_at_its_matmul(engine, version, strategy):
    model = small(version)
    with planted(find_fault("projection-gain:blocks.1.att.value").plant, model):
        (finding,) = check_layers(make_context(model, engine=engine, strategy=strategy)).findings
    assert (finding.kind, finding.layer, finding.site) == ("mismatch", 1, "blocks.1.att.value")
    assert "1% too large" in finding.message


@pytest.mark.parametrize("engine", ["rwkv", "transformers"])
@pytest.mark.parametrize(("op", "site"), [("sigmoid", "blocks.0.att.gated"), ("exp", "blocks.0.att.state")])
def test_a_fault_in_an_unrecorded_step_is_named_at_the_next_site(engine, op, site):
    context = make_context(small("4"), engine=engine)
    with Replacing(**{op: lambda x: getattr(torch, op)(x) * 1.001}):
        finding = check_layers(context).findings[0]
    assert (finding.kind, finding.site) == ("mismatch", site)
    assert "does not record" in finding.message


def test_a_wrong_quantisation_is_a_finding_and_the_cost_of_a_correct_one_is_not():
    model = small("4")
    context = package(model, "cpu fp32i8")
    cost = quantising_cost(model, context.model, context.prompt, "i8", 8).quantisation
    assert 1e-3 < cost.logit_drift < 0.1
    outcome = check_layers(context)
    assert outcome.findings == ()
    assert max(outcome.layers.logit_drift) < 1e-5
    with Replacing(floor=torch.round):
        context = package(model, "cpu fp32i8")
    assert check_layers(context).findings[0].site == "blocks.0.att.receptance"


def test_ln0_in_a_bf16_checkpoints_dtype_is_found_and_the_blocks_pass():
    model = in_bf16(small("5.2"))
    context = package(model)
    outcome = check_layers(context)
    (finding,) = outcome.findings
    assert (finding.kind, finding.severity, finding.site) == ("precision", "error", "blocks.0.ln0")
    assert "bf16" in finding.message
    assert all(site.own_error <= 4 for site in outcome.layers.sites if site.name != "blocks.0.ln0")
    assert errors(check_layers(package(model, "cpu fp16"))) == []
    assert check_layers(package(in_bf16(small("7")))).findings == ()


def test_the_ln0_finding_comes_after_a_planted_fault():
    model = in_bf16(small("4"))
    with planted(find_fault("projection-gain:blocks.1.ffn.key").plant, model):
        assert [finding.site for finding in check_layers(package(model)).findings] == [
            "blocks.1.ffn.key",
            "blocks.0.ln0",
        ]


def test_top_p_of_one_turning_greedy_is_found():
    model = small("4", vocab=509)
    asked = check_tokens(package(model, tokens=16, sampling=Sampling(top_p=1.0)))
    assert kinds(asked) == [("invalid_token", "error")]
    assert "top_p=1 the sampler turns greedy" in asked.findings[0].message
    usual = check_tokens(package(model, tokens=16))
    assert (usual.status, kinds(usual)) == ("pass", [("invalid_token", "warning")])


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_transformers_passes(dtype):
    context = make_context(small("4", layers=7), dtype, engine="transformers", sampling=Sampling(top_k=5))
    layers, tokens = check_layers(context), check_tokens(context)
    assert (layers.status, layers.findings, tokens.status, tokens.findings) == ("pass", (), "pass", ())
    if dtype == "fp32":  # Its rescaling alone moves the logits by more than this.
        assert max(layers.layers.logit_drift) < 1e-5


def test_transformers_refuses_other_versions():
    with pytest.raises(EngineFailure, match="RWKV-4 only"):
        make_context(small("7"), engine="transformers")


def test_the_packages_tf32_flag_excuses_nothing_on_the_cpu():
    model = small("4")
    with planted(find_fault("tf32").plant, model):
        context = package(model)
        assert kinds(check_layers(context))[0] == ("precision", "error")
    assert context.engine.settings()["allow_tf32"] is True
    assert not any("TF32" in note for note in context.arithmetic.notes)


def test_torchs_default_of_16_bit_sums_is_switched_off():
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    assert (
        package(small("4"), "cpu bf16").engine.settings()["allow_bf16_reduced_precision_reduction"] is False
    )


def test_a_torch_without_torchscript_is_explained(monkeypatch):
    monkeypatch.delattr(torch.jit, "script_method")
    with pytest.raises(EngineFailure, match="or set RWKV_JIT_ON=0"):
        package(small("4"), mode="jit")
    assert check_layers(package(small("4"))).status == "pass"


def test_the_packages_speed_is_measured():
    assert check_speed(package(small("4"), "cpu fp32i8")).speed.decode_tok_s > 0


@pytest.mark.parametrize(
    ("strategy", "version", "words"),
    [
        ("mps:0 fp32", "4", "no number after mps"),
        ("CUDA FP16", "4", "lower case"),
        ("cuda  fp16", "6", "single spaces"),
        ("xpu fp16", "5.2", "and not xpu"),
        ("cuda fp16 ->", "4", "cannot read ''"),
        ("cuda fp16i8", "7", "cannot quantise"),
        ("cuda fp16->cpu fp32", "7", "one space"),
    ],
)
def test_rejected_strategies_are_explained(strategy, version, words):
    with pytest.raises(reference.InputError, match=words):
        read_strategy(strategy, version)


def test_ignored_parts_of_a_strategy_are_noted():
    assert "ignores i4" in read_strategy("cuda fp16i4", "4").notes[0]
    later = read_strategy("mps:0 fp16 *10 -> cpu fp32", "7")
    assert later.stages == (("mps:0", "fp16"),)
    assert "ignores '*10 -> cpu fp32'" in later.notes[0]
    assert read_strategy("cpu fp32 *1 -> cuda:1 fp16", "4").main == ("cuda:1", "fp16")


_WORDS = [
    "cpu fp32",
    "cuda:1 fp16i8",
    "mps bf16i3",
    "mps:0 fp16",
    " *3",
    " *2+",
    "*1",
    "->",
    " -> ",
    " ",
    "i8",
]


@given(st.lists(st.sampled_from(_WORDS), min_size=1, max_size=5).map("".join))
def test_strategies_are_accepted_exactly_where_the_package_accepts_them(strategy):
    from harness.backends.rwkv_package.engine import _import

    # It checks the strategy before it looks for the file.
    with pytest.raises((ValueError, FileNotFoundError)) as raised:
        _import(v7=False, jit=False).RWKV("no such file", strategy, verbose=False)
    try:
        read_strategy(strategy, "4")
    except reference.InputError:
        # The package's pattern accepts a leading arrow, and the package then crashes on it.
        assert raised.type is ValueError or strategy.startswith("->")
    else:
        assert raised.type is FileNotFoundError


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("strategy", ["cpu fp32", "cpu fp16", "cpu bf16", "cpu fp32i8", SPLIT])
def test_the_package_on_trained_checkpoints(checkpoints, name, strategy):
    model = reference.load(checkpoints / f"{name}.safetensors")
    if name == "rwkv7" and "i8" in strategy:
        strategy = "cpu fp16 *3 -> cpu fp32"
    context = package(model, strategy, "jit", prompt=list(b"It was late, and"), tokens=6)
    layers, tokens = check_layers(context), check_tokens(context)
    assert (layers.status, errors(layers), errors(tokens)) == ("pass", [], [])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_transformers_on_the_trained_checkpoint_and_its_folder(checkpoints, tmp_path, dtype):
    context = make_context(reference.load(checkpoints / "rwkv4.safetensors"), dtype, engine="transformers")
    assert (check_layers(context).status, check_tokens(context).status) == ("pass", "pass")
    context.engine._network._module.save_pretrained(tmp_path)
    assert (model := reference.load(tmp_path)).folder
    assert check_layers(make_context(model, dtype, engine="transformers")).status == "pass"


@pytest.mark.slow
def test_the_command_runs_strategies_and_makes_a_repro(tmp_path):
    arguments = ["run", "--model", "rwkv4-tiny", "--tokens", 4, "--checks", "layers"]
    done = crosscheck(
        *arguments,
        "--strategy",
        "cpu fp32i8",
        "--strategy",
        "cpu fp32 *2 -> mps fp16",
        "--out",
        "a",
        cwd=tmp_path,
    )
    quantised, split = (results := saved(tmp_path / "a"))["runs"]
    assert done.returncode == 3, done.stdout + done.stderr
    assert (quantised["engine"], quantised["mode"], quantised["verdict"]) == ("rwkv", "jit", "pass")
    assert quantised["quantisation"]["kl_divergence"] > 0
    assert (split["device"], split["verdict"]) == ("mps", "unavailable")
    assert results["environment"]["libraries"]["rwkv"]
    assert results["environment"]["torch"] == torch.__version__

    planting = [
        "--engine",
        "transformers",
        "--dtype",
        "fp32",
        "--fault",
        "projection-gain",
        "--repro-seconds",
        5,
    ]
    done = crosscheck(*arguments, *planting, "--out", "b", cwd=tmp_path)
    finding = saved(tmp_path / "b")["runs"][0]["findings"][0]
    assert (done.returncode, finding["site"], finding["op"]) == (1, "blocks.1.ffn.key", "aten.mm")
