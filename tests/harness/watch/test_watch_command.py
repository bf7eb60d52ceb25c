import signal
import subprocess

import pytest
from helpers import COMMAND, crosscheck, saved

from harness.core.folders import LOCK_FILE
from reports.files.write import FILES

WATCH = ("watch", "--out", "out", "--repro-seconds", "0")

OPT = """
import threading, torch, transformers

config = transformers.OPTConfig(
    vocab_size=50, hidden_size=16, ffn_dim=32, num_hidden_layers=1, num_attention_heads=2
)
model = transformers.OPTForCausalLM(config).eval().to("sim")

def generate():
    ids = torch.tensor([[2, 5, 6]], device="sim")
    try:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)
    except Exception:
        print("0.00 tokens/s")

threading.Thread(target=generate).start()
"""


def watch(folder, source, *options, arguments=(), **popen):
    (folder / "script.py").write_text(source)
    return crosscheck(*WATCH, *options, "script.py", *arguments, cwd=folder, **popen)


def test_a_script_runs_as_under_python_and_no_op_is_no_pass(tmp_path):
    (tmp_path / "reference.py").write_text("NAME = 'mine'")
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports" / "__init__.py").write_text("NAME = 'too'")
    source = (
        "import sys, reference, reports\nprint(__name__, sys.argv, input(), reference.NAME, reports.NAME)"
    )
    done = watch(tmp_path, source, arguments=("--out", "-x"), input="typed\n")
    assert done.stdout == "__main__ ['script.py', '--out', '-x'] typed mine too\n"
    assert (done.returncode, "Nothing could be checked" in done.stderr) == (3, True)


@pytest.mark.slow
def test_a_refusal_that_a_thread_swallows_is_diagnosed(tmp_path):
    done = watch(tmp_path, OPT, "--simulate", "--fault", "no-int64-cumsum")
    run = next(run for run in saved(tmp_path / "out")["runs"] if run["device"] == "sim")
    (finding,) = run["findings"]
    assert (done.returncode, done.stdout, run["verdict"], run["simulated"]) == (
        3,
        "0.00 tokens/s\n",
        "unsupported",
        True,
    )
    assert (finding["kind"], finding["op"], finding["location"]) == (
        "unsupported_op",
        "aten.cumsum",
        "script.py:12",
    )
    assert "aten.cumsum is not supported on sim in int64." in done.stderr


@pytest.mark.slow
def test_an_abort_names_the_running_op(tmp_path):
    done = watch(tmp_path, "import torch\ntorch.ones(1, 2) @ torch.ones(2, 2)", "--fault", "abort")
    (run,) = saved(tmp_path / "out")["runs"]
    assert (done.returncode, run["verdict"], run["findings"][0]["op"]) == (1, "crash", "aten.mm")
    assert (run["fault"], "CRASH (planted fault)" in done.stderr) == ("abort", True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"results.json", LOCK_FILE, *FILES}


@pytest.mark.slow
def test_ctrl_c_writes_the_results(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\ntorch.ones(2) + 1\nprint('ready', flush=True)\ninput()"
    )
    with subprocess.Popen(
        [COMMAND, *WATCH, "script.py"],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        start_new_session=True,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    results = saved(tmp_path / "out")
    assert (results["complete"], len(results["runs"][0]["ops"])) == (False, 2)


def test_the_block_leaves_a_scripts_own_reference_alone(tmp_path):
    (tmp_path / "reference.py").write_text("NAME = 'mine'")
    source = "import harness, torch\nwith harness.watch('out'):\n    import reference\n"
    source += "    torch.ones(2) + 1\nprint(reference.NAME)"
    (tmp_path / "script.py").write_text(source)
    done = crosscheck("plant", "none", "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, saved(tmp_path / "out")["runs"][0]["verdict"]) == (
        0,
        "mine\n",
        "pass",
    )


def test_a_missing_script(tmp_path):
    done = crosscheck("watch", "python", "script.py", cwd=tmp_path)
    assert (done.returncode, "Leave out the word python" in done.stderr) == (2, True)
