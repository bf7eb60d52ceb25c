import csv
import errno
import io
import math
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import crosscheck, saved
from markdown_it import MarkdownIt
from reporting import (
    ABSENT,
    CRASHED,
    FAILED,
    LOGITS_ONLY,
    PASSED,
    Page,
    bare,
    everywhere,
    page,
    results,
    stored,
)
from rich.console import Console

import reports
from crosscheck._cli import main
from harness import load_results
from harness.backends.base import Survey
from harness.core import environment, storage
from harness.core.measures import has_non_finite
from harness.core.results import Finding, Generation, Layer, OpResult, Sampling, Site
from reports.files import charts
from reports.files.html import MOST_BYTES
from reports.files.write import FILES, MOST_SUMMARY_BYTES, write_reports
from reports.generations import excerpt
from reports.terminal.progress import MatrixProgress
from reports.terminal.summary import print_summary
from reports.view import make_view

HOSTILE = (
    "=cmd|'/c calc'!A1 <script>alert(1)</script><img src=x> ]]> [a](http://example.com) www.example.com "
    "**b** `c` | $\\frac$ @all #1 :cat: &lt; [red]{{7*7}} \x1b[2J\x07\x00\r\n# h\u202e\udcff\ufffe 夜"
)
GIBBERISH = Generation(
    None, (1, 2, 3, 4), "the qz cat", None, None, ("the", " q", "z", " cat"), (1, 2), (1, 5), "the dog"
)


def written(folder, *runs, **environment):
    write_reports([(results(*runs, **environment), folder)], folder)
    return {name: (folder / name).read_text(encoding="utf-8") for name in FILES}


def terminal(folder, *runs, **environment):
    console = Console(file=io.StringIO(), width=200)
    print_summary(console, results(*runs, **environment), folder)
    return console.file.getvalue()


def outcomes(xml):
    cases = ElementTree.fromstring(xml).iter("testcase")
    return [next((child.tag for child in case if child.tag != "system-out"), "passed") for case in cases]


@pytest.mark.parametrize(
    ("others", "preset", "advised"),
    [
        ([], True, True),
        ([ABSENT], True, True),
        ([replace(ABSENT, verdict="unsupported")], True, True),
        ([FAILED], True, False),
        ([], False, False),
    ],
)
def test_a_pass_on_presets_alone_says_how_to_check_ones_own_model(others, preset, advised, tmp_path):
    runs = [*(replace(run, device="mps") for run in others), replace(PASSED, device="cpu")]
    text = terminal(tmp_path, *(replace(run, model=replace(PASSED.model, preset=preset)) for run in runs))
    commands = re.findall("To check your own model: (.*)", text)
    assert commands == ["crosscheck run --model MODEL.pth --device cpu"] * advised


@pytest.mark.parametrize(("run", "complete"), [(ABSENT, True), (PASSED, False)])
def test_no_next_step_is_advised_without_a_pass_or_after_an_interruption(run, complete, tmp_path):
    preset = replace(run, model=replace(PASSED.model, preset=True))
    assert "your own model" not in terminal(tmp_path, preset, complete=complete)


def test_a_report_has_every_part_in_order(tmp_path):
    (tmp_path / "repro").mkdir()
    (tmp_path / "repro" / "repro.py").write_text("import torch  # the repro")
    failed = replace(
        FAILED,
        dtype="bf16",
        findings=(replace(FAILED.findings[0], repro="repro/repro.py"),),
        generations=(GIBBERISH,),
    )
    ops = replace(
        bare(PASSED), model=None, generations=(), ops=(OpResult("cumsum", "fp32", "unsupported", 3),)
    )
    files = written(tmp_path, PASSED, failed, ops)
    html, text = files["index.html"], page(tmp_path).text
    parts = [
        "1 of 3 runs failed",
        failed.findings[0].message,
        "mismatch at blocks.1.ffn.key",
        "Own error:",
        "Drift:",
        "fp16 headroom:",
        "Speed,",
        "the qz cat",
        "the dog",
        "cumsum",
        "# the repro",
        "Environment",
    ]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)
    pictures = [attributes["aria-label"] for tag, attributes in page(tmp_path).tags if tag == "svg"]
    assert len(pictures) == 2 * 2 + 3 + 1 + 2
    assert "<mark> qz</mark>" in html
    assert "<s>" in html.split('class="speeds"')[1]
    assert 'class="struck"' in html
    assert "~~" in files["summary.md"]
    assert outcomes(files["junit.xml"]).count("failure") == 1
    assert [row["verdict"] for row in csv.DictReader(io.StringIO(files["results.csv"]))] == [
        "pass",
        "fail",
        "pass",
    ]


def test_a_correct_run_is_green_everywhere(tmp_path):
    files = written(tmp_path, bare(PASSED))
    assert "✓ The run passed" in page(tmp_path).text
    assert "✓ PASS" in files["summary.md"]
    assert set(outcomes(files["junit.xml"])) == {"passed"}


@pytest.mark.parametrize(
    ("run", "environment", "word"),
    [
        (replace(PASSED, simulated=True), {}, "simulated"),
        (replace(PASSED, device="mps"), {"virtual_gpu": True}, "virtual"),
        (replace(PASSED, fault="tf32"), {}, "planted"),
        (replace(PASSED, checks={"layers": "pass", "speed": "unchecked"}), {}, "check"),
        (replace(ABSENT, verdict="unsupported"), {}, "unsupported"),
        (ABSENT, {}, "unavailable"),
        (CRASHED, {}, "crash"),
    ],
)
def test_only_a_whole_pass_on_real_hardware_looks_like_one(tmp_path, run, environment, word):
    files = written(tmp_path, bare(run), **environment)
    for text in (page(tmp_path).text, files["summary.md"], terminal(tmp_path, run, **environment)):
        assert word in text.lower()
        assert "✓" not in text
    assert not any("good" in attributes.get("class", "") for _, attributes in page(tmp_path).tags)
    assert set(outcomes(files["junit.xml"])) - {"passed"}


def test_a_matrix_that_was_interrupted_is_no_pass(tmp_path):
    files = written(tmp_path, bare(PASSED), complete=False)
    assert "Interrupted" in files["summary.md"]
    assert "error" in outcomes(files["junit.xml"])


def test_a_speed_is_ranked_only_if_it_can_be_trusted():
    def at(rate, run=PASSED, **fields):
        return replace(run, speed=replace(run.speed, decode_tok_s=rate), **fields)

    runs = (at(9e9, FAILED), at(10.0), at(8e9, simulated=True), at(20.0), at(7e9, verdict="fail"))
    timings = charts.timings(make_view([results(*runs)]).rows)
    assert [(timing.rank, timing.speed.decode_tok_s) for timing in timings] == [
        (1, 20),
        (2, 10),
        (None, 9e9),
        (None, 8e9),
        (None, 7e9),
    ]


def test_a_virtual_gpus_speed_is_not_ranked():
    rows = make_view([results(replace(PASSED, device="mps"), PASSED, virtual_gpu=True)]).rows
    assert [(timing.rank, timing.row.run.device) for timing in charts.timings(rows)] == [
        (1, "cpu"),
        (None, "mps"),
    ]


@pytest.mark.parametrize(
    ("engine", "advice"),
    [
        ("torch", "Try another torch release"),
        ("opencl", "Try another driver"),
        ("rwkv", "suspect the package"),
        ("transformers", "suspect the package"),
        ("trace", "the port's code"),
        ("port:Model", "the port's code"),
    ],
)
@pytest.mark.parametrize("kind", ["mismatch", "non_finite"])
def test_advice_is_for_whoever_wrote_the_engine(tmp_path, engine, advice, kind):
    written(tmp_path, replace(bare(FAILED), engine=engine, findings=(Finding(kind, "error", "Wrong."),)))
    text = page(tmp_path).text
    assert (advice in text, "another torch" in text) == (True, engine == "torch")


def test_a_trace_of_the_last_logits_has_a_drift_and_no_device_to_suggest(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["trace", "all.npz", "--model", "rwkv4-tiny", "--prompt-tokens", "8"]) == 0
    with np.load("all.npz") as whole:
        tokens, last = whole["tokens"], whole["logits"][-1:]
    for name, gain, status in (("right", 1, 0), ("wrong", 1.3, 1)):
        np.savez(f"{name}.npz", tokens=tokens, logits=last * np.float32(gain))
        assert main(["compare", f"{name}.npz", "--model", "rwkv4-tiny", "--out", name]) == status
        assert "--device trace" not in capsys.readouterr().out + page(tmp_path / name).text
    (run,) = load_results("wrong").runs
    assert not has_non_finite(run)
    assert reports.dataframe("wrong")["logit_drift"][0] == pytest.approx(0.3, rel=0.01)
    assert main(["nightly", "--history", "history", "--add", "wrong"]) == 1
    assert "3e-01" in capsys.readouterr().out
    assert "Drift of the logits" in page(tmp_path / "history").text


def test_gaps_before_a_nan_are_not_marked_as_one():
    layers = replace(LOGITS_ONLY.layers, logit_drift=(None, None, 0.1, None), positions_per_bucket=1)
    run = replace(LOGITS_ONLY, layers=layers, findings=(Finding("non_finite", "error", "", position=3),))
    assert charts._line(0, run, range(4), layers.logit_drift, charts._first_non_finite(run)).non_finite == [3]
    assert not charts._by_depth(0, run, [(None, None)]).non_finite


def test_report_reads_nested_results_and_a_copy_once(tmp_path, capsys):
    top = stored(tmp_path / "all", results(bare(PASSED)))
    for name in ("gpu", "copy"):
        stored(top / name, results(bare(FAILED), machine="gpu"))
    assert main(["report", str(top), str(top / "gpu"), "--out", str(tmp_path / "out")]) == 1
    assert "1 of 2 runs failed" in capsys.readouterr().out


def test_headroom_is_of_the_sites_that_fp16_holds():
    sites = (Site("blocks.0.ffn.key", 1, 6550.4), Site("blocks.0.att.state", 1, 1e30), Site("head", 1, 6e4))
    rows = make_view([results(replace(PASSED, layers=replace(PASSED.layers, sites=sites)))]).rows
    ((_, site, headroom),) = charts.compare("model", rows).tightest
    assert (site.name, headroom) == ("blocks.0.ffn.key", pytest.approx(10))


@pytest.mark.parametrize(("kind", "shown"), [("overflow", 1), ("non_finite", 0)])
def test_a_backends_infinity_is_not_drawn_as_an_overflow(kind, shown):
    sites = (Site("blocks.0.ln1", 1, 3.0), Site("blocks.0.ffn.key", None, None))
    run = replace(FAILED, findings=(Finding(kind, "error", ""),), layers=replace(FAILED.layers, sites=sites))
    assert len(charts.compare("model", make_view([results(run)]).rows).tightest) == shown


def test_an_engine_that_shows_only_logits(tmp_path):
    runs = (LOGITS_ONLY, replace(LOGITS_ONLY, strategy="cpu fp32"))
    files = written(tmp_path, *runs, libraries={"rwkv": "0.8.30"})
    shown = terminal(tmp_path, *runs, libraries={"rwkv": "0.8.30"})
    for text in (page(tmp_path).text, files["summary.md"], shown):
        for part in ("pass (logits only)", "not checked", "'cpu fp16i8'", "'cpu fp32'", "rwkv 0.8.30", "96%"):
            assert part in text.lower()
        assert LOGITS_ONLY.coverage in text
        assert LOGITS_ONLY.notes[0] in text
    assert "--engine rwkv --strategy 'cpu fp16i8'" in shown


def test_what_an_engine_did_not_show_is_not_called_infinite(tmp_path):
    gaps = (None, 0.002)
    layers = replace(PASSED.layers, logit_drift=gaps, layers=(Layer(gaps, gaps, gaps, gaps),), sites=())
    correct, failed = replace(PASSED, layers=layers), replace(FAILED, layers=layers)
    assert "2e-03" in terminal(tmp_path, correct)
    assert "not finite" in terminal(tmp_path, failed)
    assert [charts._by_depth(0, run, [gaps]).non_finite for run in (correct, failed)] == [(), [0]]


def test_a_trace_has_no_speed_and_no_device_to_suggest(tmp_path):
    shown = terminal(
        tmp_path, replace(PASSED, engine="trace", device="trace", speed=None, tokens=None), torch=None
    )
    assert "The run passed" in shown
    assert not re.search("prefill|--device|No usable engine", shown)


def test_runs_that_share_a_name_are_told_apart():
    runs = (PASSED, replace(PASSED, tokens=99), replace(PASSED, tokens=99))
    labels = [row.label for row in make_view([results(*runs), results(PASSED, machine="mac")]).rows]
    assert len(set(labels)) == 4
    assert "tokens 99" in labels[1]
    assert labels[3].startswith("mac: ")


def test_bad_tokens_are_marked_as_text_or_as_ids(tmp_path):
    shown = terminal(tmp_path, replace(FAILED, generations=(GIBBERISH,)))
    assert "the» qz« cat" in shown
    assert "the dog" in shown
    ids = excerpt(replace(GIBBERISH, text=None, pieces=(), reference_text=None, invalid_token=-1))
    assert [(span.text, span.bad) for span in ids.spans] == [
        ("1 ", False),
        ("2 3 ", True),
        ("4 ", False),
        ("[id -1]", True),
    ]
    assert (ids.reference, ids.first_difference) == ("1 5", 1)
    assert excerpt(replace(GIBBERISH, sampling=Sampling())).reference is None
    late = excerpt(Generation(None, tuple(range(9000)), None, None, None, bad=(8000,)))
    assert [span.text for span in late.spans if span.bad] == ["8000 "]


def test_text_stays_text(tmp_path):
    (tmp_path / "log").write_bytes(HOSTILE.encode(errors="surrogateescape"))
    runs = (
        replace(FAILED, generations=(GIBBERISH,), ops=(OpResult("op", "fp32", "wrong", 1, "detail"),)),
        LOGITS_ONLY,
        ABSENT,
    )
    fixed = {"pass", "fail", "error", "unavailable", "wrong"}
    hostile = everywhere(
        results(*runs, absent=["cuda"], machine="mac"),
        lambda value: HOSTILE + value if isinstance(value, str) and value not in fixed else value,
    )
    hostile = replace(hostile, runs=(replace(hostile.runs[0], log="log"), *hostile.runs[1:]))
    write_reports([(hostile, tmp_path)], tmp_path)
    files = {name: (tmp_path / name).read_bytes().decode() for name in FILES}
    console = Console(file=io.StringIO())
    print_summary(console, hostile, tmp_path / HOSTILE.replace("\0", "")[:150])

    for text in (*files.values(), console.file.getvalue()):
        assert all(character.isprintable() for character in text.replace("\r\n", "").replace("\n", ""))
    assert "[red]{{7*7}}" in console.file.getvalue()
    markdown = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(files["summary.md"]))
    for shown in (page(tmp_path), markdown):
        assert "<script>alert(1)</script><img src=x> ]]> [a](http://example.com)" in shown.text
        assert "**b** `c` | $\\frac$ @all #1 :cat: &lt;" in shown.text
        assert not {"script", "img"} & {tag for tag, _ in shown.tags}
    tags = [tag for tag, _ in markdown.tags]
    assert (tags.count("td"), {"a", "code", "h1", "em"} & set(tags)) == (3 * 6, set())
    assert not re.search(r"://|www\.|@all|\$\\|:cat:", files["summary.md"])
    cells = [cell for row in csv.reader(io.StringIO(files["results.csv"])) for cell in row]
    assert any(cell.startswith("'=cmd") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    assert "<script>" in ElementTree.fromstring(files["junit.xml"]).find(".//failure").get("message")
    assert reports.dataframe(hostile)["device"][0] == HOSTILE + "cpu"


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0, 1e308, 5e-324, None])
def test_no_number_breaks_a_file_or_a_plot(tmp_path, value):
    broken = everywhere(results(FAILED), lambda old: value if isinstance(old, float) else old)
    if value is None:
        broken = load_results(stored(tmp_path / "stored", broken))
    write_reports([(broken, tmp_path)], tmp_path)
    assert "The run failed" in page(tmp_path).text
    for name in FILES:
        text = re.sub(r"base64,[^\"]*", "", (tmp_path / name).read_text(encoding="utf-8"))
        assert not re.search(r"\b(nan|inf)\b", text)
    assert "FAIL" in terminal(tmp_path, *broken.runs)


@pytest.mark.slow
def test_the_largest_matrix_stays_within_the_sizes(tmp_path):
    noise = tuple(float(7 ** (index % 5)) if index % 3 else None for index in range(128))
    layers = replace(PASSED.layers, layers=(Layer(noise, noise, noise, noise),) * 24, logit_drift=noise)
    long = Generation(
        None, tuple(range(9999)), "<" * 9999, None, None, ("<",) * 9999, tuple(range(0, 9999, 2))
    )
    finding = Finding("mismatch", "error", "<" * 100_000)
    run = replace(FAILED, layers=layers, generations=(long, long), findings=(finding,) * 50)
    files = written(tmp_path, *(replace(run, device=f"cuda:{index}") for index in range(200)))
    assert len(files["index.html"].encode()) < MOST_BYTES
    assert len(files["summary.md"].encode()) < MOST_SUMMARY_BYTES
    assert "cuda:199" in page(tmp_path).text
    assert "<svg" in files["index.html"]


def test_the_dataframe_has_the_csvs_columns(tmp_path):
    folder = stored(tmp_path / "run", results(bare(PASSED), FAILED, ABSENT))
    frame = reports.dataframe(folder, load_results(folder))
    header = written(tmp_path, ABSENT)["results.csv"].splitlines()[0]
    assert list(frame.columns) == header.split(",") == list(reports.dataframe().columns)
    assert list(frame["verdict"]) == ["pass", "fail", "unavailable"] * 2
    assert (frame["layer"][1], frame["own_error"].max()) == (1, FAILED.layers.own_error)


def test_report_merges_machines_and_takes_their_evidence_along(tmp_path, capsys):
    (tmp_path / "secret").write_text("not for the report")
    crashed = replace(
        CRASHED, log="logs/1.log", findings=(replace(CRASHED.findings[0], files=("../../secret",)),)
    )
    mac = stored(tmp_path / "all" / "mac", results(crashed, machine="mac"))
    (mac / "logs").mkdir()
    (mac / "logs" / "1.log").write_text("the driver's last words")
    linux = stored(tmp_path / "all" / "linux", results(bare(PASSED), machine="linux"))
    out = tmp_path / "out"
    assert main(["report", str(tmp_path / "all"), str(mac), "--out", str(out)]) == 1
    assert "1 of 2 runs failed" in capsys.readouterr().out
    shown = page(out)
    assert all(part in shown.text for part in ("mac: cpu", "linux: cpu", "the driver's last words"))
    assert "not for the report" not in shown.text
    links = [link["href"] for tag, link in shown.tags if tag == "a" and link["href"][0] != "#"]
    assert [(out / link).read_text() for link in links] == ["the driver's last words"]
    assert main(["report", str(linux), "--out", str(out)]) == 0
    absent = stored(tmp_path / "absent", results(bare(PASSED), replace(ABSENT, device="mps")))
    assert main(["report", str(absent), "--out", str(out)]) == 3


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "There is no results.json"),
        ("{", "is damaged"),
        ('{"schema_version": 1, "environment": {}, "runs": null}', "is damaged"),
        ('{"schema_version": 1, "environment": {"os": 5}, "runs": []}', "is damaged"),
        ('{"schema_version": 2}', "Upgrade"),
    ],
)
def test_report_refuses_what_is_not_results(tmp_path, capsys, contents, message):
    if contents:
        (tmp_path / "results.json").write_text(contents)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_report_needs_no_torch_and_no_pandas(tmp_path):
    stored(tmp_path / "run", results(PASSED))
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nsvg.image_inline: False")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'pyopencl', 'pandas', 'matplotlib.pyplot']));"
        "from crosscheck._cli import main; sys.exit(main(['report', 'run', '--out', 'out']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "data:image/png" in (tmp_path / "out" / "index.html").read_text(encoding="utf-8")


@pytest.fixture
def quick_runs(monkeypatch, tmp_path):
    """Stands in for the workers, since these tests are about what follows them."""

    def run_case(request, case, *_):
        return replace(bare(PASSED), dtype=case.candidate.dtype)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("harness.runner.matrix.survey_devices", lambda *_: Survey({"torch": "2.0"}, ("cpu",)))
    monkeypatch.setattr("harness.runner.matrix.run_case", run_case)
    return ["run", "--model", "rwkv4-tiny", "--device", "cpu", "--out", "out"]


def fill_disk(monkeypatch, full):
    """`full` takes the text and the path of a file that is being saved."""
    save = storage.save_text

    def save_text(text, path):
        if full(text, path):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(text, path)

    for module in ("harness.core.storage", "reports.files.write"):
        monkeypatch.setattr(f"{module}.save_text", save_text)


def test_a_disk_too_full_for_the_report_keeps_the_results(quick_runs, tmp_path, monkeypatch, capsys):
    assert main([*quick_runs, "--machine", "my mac"]) == 0
    assert "my mac" in page(tmp_path / "out").text
    fill_disk(monkeypatch, lambda _, path: path.name == "index.html")
    assert main(quick_runs) == 2
    out, err = capsys.readouterr()
    assert re.search("No space left.*The results are safe in out", err)
    assert out.endswith("Results: out/results.json\n")
    assert len(saved(tmp_path / "out")["runs"]) == 2
    assert not (tmp_path / "out" / "index.html").exists()


def test_a_disk_too_full_for_a_result_loses_none(quick_runs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fill_disk(monkeypatch, lambda text, path: path.parent.name == "out" and '"fp16"' in text)
    assert main(quick_runs) == 2
    out, err = capsys.readouterr()
    rescued = re.search(r"No space left.*saved in (.*)\.$", err)[1]
    assert [run.dtype for run in load_results(rescued).runs] == ["fp32", "fp16"]
    assert [run.dtype for run in load_results(tmp_path / "out").runs] == ["fp32"]
    assert "All 2 runs passed" in out


def test_a_machine_is_named_only_if_asked_and_a_macs_guest_is_virtual(monkeypatch):
    monkeypatch.delenv("CROSSCHECK_MACHINE", raising=False)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr(environment, "command_output", lambda *_: "0")
    described = environment.describe_environment({}, 0)
    assert (described.machine, described.virtual_gpu) == (None, False)
    monkeypatch.setenv("CROSSCHECK_MACHINE", "studio")
    monkeypatch.setattr(environment, "command_output", lambda *command: str(int("hv_vmm" in command[-1])))
    described = environment.describe_environment({}, 0)
    assert (described.machine, described.virtual_gpu) == ("studio", True)


def test_a_log_shows_the_time_left_of_a_long_matrix_only():
    now = 0
    console = Console(file=io.StringIO(), get_time=lambda: now)
    with MatrixProgress(console, 4) as progress:
        progress.begin("absent")
        advance = progress.begin("first")
        for now, share in ((1, 0.01), (120, 0.5), (121, 0.51)):  # noqa: B007 - The clock reads it.
            advance("decode", share)
        now = 240
        progress.begin("second")
    assert console.file.getvalue().splitlines() == [
        "Run 1 of 4: absent",
        "Run 2 of 4: first",
        "  50% of run 2: decode, about 10 min left",
        "Run 3 of 4: second, about 8 min left",
    ]


@pytest.mark.slow
def test_watch_writes_the_report(tmp_path):
    (tmp_path / "script.py").write_text("import torch\ntorch.ones(2) + 1")
    done = crosscheck("watch", "--out", "out", "script.py", cwd=tmp_path)
    assert (done.returncode, "Report: out/index.html" in done.stderr) == (0, True)
    assert "aten.add" in page(tmp_path / "out").text
