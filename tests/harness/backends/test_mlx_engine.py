"""The MLX engine on MLX's CPU build: devices, loading, recording, sampling and timing."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT, crosscheck, make_context, saved, small

from harness.backends import Candidate, backend_named, host_bytes, list_devices, shares_host_memory
from harness.checks import CHECKS
from harness.core import EngineFailure, Sampling
from harness.workloads import LanguageSource
from reference import InputError

pytest.importorskip("mlx_lm")

import mlx.core as mx
from mlx import nn
from mlx_lm.models import llama
from mlx_lm.utils import save_model
from mlx_rwkv import converted

from harness.backends.mlx import ceilings, loading
from harness.backends.mlx.recording import module_rows, recording

LLAMA = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 48}
LLAMA |= {"num_attention_heads": 2, "rms_norm_eps": 1e-5, "vocab_size": 50}


@pytest.fixture(autouse=True)
def _without_compiler(monkeypatch):
    """On the CPU, mx.compile runs a C++ compiler for each kernel. The commands below leave that on."""
    monkeypatch.setenv("MLX_ENABLE_TF32", "1")
    mx.disable_compile()
    yield
    mx.enable_compile()


def started(dtype="fp32", **options):
    engine = backend_named("mlx").make_engine()
    assert engine.start(Candidate("cpu", dtype, engine="mlx", **options)).available
    return engine


def llama_folder(folder, **settings):
    save_model(folder, llama.Model(llama.ModelArgs(**LLAMA)))
    (folder / "config.json").write_text(json.dumps(LLAMA | settings))
    return LanguageSource(str(folder))


def test_devices_are_named_as_in_mlx():
    engine = backend_named("mlx").make_engine()
    survey = engine.survey(["gpu", "cpu"])
    assert set(survey.versions) == {"mlx", "mlx-lm"}
    assert sorted([*survey.devices, *(device.device for device in survey.absent)]) == ["cpu", "gpu"]
    assert engine.start(Candidate("gpu", "fp32")).available == ("gpu" in survey.devices)
    assert not engine.start(Candidate("sim", "fp32")).available
    for name in ("mps", "metal", "cuda:1"):
        with pytest.raises(InputError, match="Did you mean gpu"):
            engine.survey([name])


def test_a_missing_mlx_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(InputError, match=r'pip install "\.\[mlx\]"'):
        backend_named("mlx").make_engine()


def test_a_broken_mlx_lm_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm.models.rwkv7", None)
    with pytest.raises(EngineFailure, match="pip install -U mlx-lm") as raised:
        started().load(small("7"))
    assert raised.value.verdict == "unavailable"


def test_tf32_is_off_unless_it_is_allowed():
    assert started().settings()["MLX_ENABLE_TF32"] == "0"
    engine = started(allow_tf32=True)
    assert (engine.settings()["MLX_ENABLE_TF32"], engine.shortcuts()) == ("1", frozenset())
    with mock.patch.multiple(mx, is_available=lambda _: True, set_default_device=lambda _: None):
        engine.start(Candidate("gpu", "fp32", allow_tf32=True))
    assert engine.shortcuts() == {"TF32"}


def test_recording_changes_no_logit_and_does_not_last(tmp_path):
    engine, call = started("bf16"), nn.Linear.__call__
    engine.load_language_model(llama_folder(tmp_path), 0)
    for tokens in ([1, 2, 3, 4, 5], [6]):
        traced, plain = engine.trace_modules("traced", tokens), engine.forward("plain", tokens, False)
        assert np.array_equal(traced.logits, plain.logits)
        assert {len(rows) for rows in traced.sites.values()} == {len(tokens)}
    assert nn.Linear.__call__ is call
    sites = [site.removeprefix("model.").removeprefix("layers.0.") for site in traced.sites]
    assert sites[:3] == ["embed_tokens", "input_layernorm", "self_attn.q_proj"]
    assert sites.index("mlp.down_proj.input") + 1 == sites.index("mlp.down_proj")
    assert not [site for site in sites if "rope" in site]  # It runs twice.


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.scaled, self.heads, self.sorted, self.compiled = (nn.Identity() for _ in range(5))
        self.twice, self.after = nn.Identity(), nn.Identity()

    def __call__(self, x):
        x = self.first(x)
        x *= 2
        self.heads(self.scaled(x).reshape(1, 3, 2, 4).swapaxes(1, 2))
        self.sorted(x.reshape(3, 1, 8))
        self.after(self.twice(self.twice(x + 1)))
        return mx.compile(lambda x: self.compiled(x[::-1]))(x)


def test_awkward_modules_are_recorded_rightly_or_not_at_all():
    mx.enable_compile()
    model, x = Awkward(), np.arange(24, dtype=np.float32).reshape(3, 8)
    with recording(model) as seen:
        model(mx.array(x[None]))
    rows = module_rows(seen, 3)
    expected = {"first": x, "scaled": 2 * x, "heads": 2 * x, "after": 2 * x + 1}
    assert list(rows) == [name + suffix for name in expected for suffix in (".input", "")]
    assert all(np.array_equal(values, expected[name.removesuffix(".input")]) for name, values in rows.items())


def test_only_what_the_converter_casts_is_cast():
    model = nn.Linear(2, 2)
    model.cast_predicate = lambda path: path != "bias"
    loading.in_dtype(model, "bf16")
    assert (model.weight.dtype, model.bias.dtype) == (mx.bfloat16, mx.float32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "unheard_of"}, "unheard_of not supported"),
        ({"num_hidden_layers": 2}, "Missing"),
        ({"model_file": "own.py"}, "--trust-remote-code"),
    ],
)
def test_what_mlx_lm_cannot_load_is_unsupported(tmp_path, settings, message):
    with pytest.raises(EngineFailure, match=message) as raised:
        started().load_language_model(llama_folder(tmp_path, **settings), 0)
    assert raised.value.verdict == "unsupported"


@pytest.mark.parametrize(
    ("error", "verdict", "cause"),
    [
        (RuntimeError("[metal::malloc] Attempting to allocate 9 bytes"), "crash", "out_of_memory"),
        (RuntimeError("[Compile::eval_cpu] Failed to compile function"), "unsupported", None),
        (RuntimeError("GatherQMM has no CUDA implementation."), "unsupported", None),
        (ValueError("[reshape] Cannot reshape"), "crash", "exception"),
    ],
)
def test_errors_are_explained(error, verdict, cause):
    failure = started().explain(error)
    assert (failure.verdict, failure.cause) == (verdict, cause)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.5, 1000, 1.0, 3.0)])
def test_the_samplers_of_mlx_lm_pass_and_a_wrong_one_fails(sampling):
    context = make_context(small("7", layers=1), "bf16", engine="mlx", sampling=sampling)
    assert CHECKS["tokens"](context).status == "pass"
    context = make_context(small("7", layers=1), "bf16", engine="mlx", sampling=sampling)
    with mock.patch.object(mx, "argmax", mx.argmin):
        assert "invalid_token" in [finding.kind for finding in CHECKS["tokens"](context).findings]


def test_every_timed_call_is_evaluated_before_the_clock_stops():
    engine = make_context(small("7", layers=1), engine="mlx").engine
    with mock.patch.object(mx, "eval") as evaluate, mock.patch.object(time, "perf_counter") as clock:
        clock.side_effect = lambda: evaluate.call_count
        output = engine.time("timed", [[1, 2], [3]])
    assert (output.seconds, output.launch_seconds, len(output.logits)) == (2, 0, 3)


def test_a_ceiling_needs_correct_results():
    assert ceilings.measure(mx.float16, 1 << 18).bytes_per_second > 0
    with mock.patch.object(ceilings, "read_back", lambda y: np.zeros(y.shape)):
        assert ceilings.measure(mx.float16, 1 << 18) == ceilings.Ceilings(0, 0)


def test_memory_is_estimated_for_packed_weights_and_a_macs_gpu(tmp_path, monkeypatch):
    model = converted(tmp_path, small("7", layers=1), bits=4)
    candidate = Candidate("cpu", "fp16", engine="mlx")
    packed, plain = (host_bytes(model, x, True) for x in (candidate, replace(candidate, engine="torch")))
    assert 1 < (plain - packed) / model.parameters < 1.5
    for platform in ("darwin", "linux"):
        monkeypatch.setattr(sys, "platform", platform)
        assert shares_host_memory("gpu", "GPU") == (platform == "darwin")


@pytest.mark.slow
def test_only_the_worker_imports_mlx(tmp_path):
    converted(tmp_path / "model", small("7", layers=1, head=64), bits=4)
    arguments = ["run", "--engine", "mlx", "--model", "model", "--dtype", "fp16", "--out", "out"]
    script = (
        "import sys; from crosscheck._cli import main; "
        f"sys.exit(main({arguments}) or any(name.startswith('mlx') for name in sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(saved(tmp_path / "out")["runs"][-1]["checks"].values()) == {"pass"}


@pytest.mark.slow
def test_it_is_listed_and_runs_in_the_suites_and_the_nightly(tmp_path):
    with mock.patch("harness.backends.devices.BUILT_IN", ()):
        assert {x.device for x in list_devices()[1] if x.engine == "mlx"} == {"cpu", "gpu"}

    options = ["--engine=mlx", "--device=cpu", "--dtype=bf16", "--tokens=4", f"--out={tmp_path / 'suite'}"]
    suite = subprocess.run(
        [sys.executable, "-m", "pytest", "suites/", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert "3 passed" in suite.stdout, suite.stdout

    config = 'engine = "mlx"\ndevice = ["cpu"]\ndtype = ["bf16"]\nchecks = "layers"\ntokens = 4\n'
    (tmp_path / "nightly.toml").write_text(config)
    night = crosscheck("nightly", "--config", "nightly.toml", "--history", "history", cwd=tmp_path)
    assert night.returncode == 0, night.stdout + night.stderr
    assert "mlx" in night.stdout
