"""The OpenCL engine on each runtime, and beside broken drivers."""

import json
import os
import shutil
import subprocess

import pytest
import runtimes
from helpers import crosscheck, require, saved
from runtimes import INTEL, debian_library, with_drivers

pytestmark = pytest.mark.slow

EVERY_KERNEL = ("4", "5.0", "6", "7")
QUICK = ("--model", "rwkv4-tiny", "--tokens", "2", "--prompt-tokens", "2", "--device", "opencl")


def assert_passes(report, runtime, half):
    assert runtime in report["runtime"]
    assert (report["statuses"], report["findings"], report["half"]) == (["pass"], [], half)


@pytest.fixture
def intel(tmp_path):
    if not runtimes.HAS_WHEELS:
        pytest.skip("Intel's runtime is for x86-64 Linux")
    require(INTEL.exists(), "Intel's runtime is not installed: make intel-opencl")
    return with_drivers(tmp_path, intel=INTEL)


def test_the_pocl_wheel(tmp_path):
    if not runtimes.wheel_knows_this_processor():
        pytest.skip("the PoCL wheel does not run on this processor")
    report, _ = runtimes.check("fp16", "cpu", *EVERY_KERNEL, env=with_drivers(tmp_path))
    assert_passes(report, "PoCL 3.0", "storage")


def test_the_suites_on_debians_pocl(tmp_path):
    done = crosscheck("suite", *QUICK, cwd=tmp_path, env=with_drivers(tmp_path, pocl=debian_library()))
    assert (done.returncode, "6 passed" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_native_half_on_intels_runtime(intel, kernels):
    assert_passes(runtimes.check("fp16", kernels, *EVERY_KERNEL, env=intel)[0], "Intel", "native")


def oclgrind(*arguments, **variables):
    require(shutil.which("oclgrind"), "Oclgrind is not installed")
    wrapper = ("oclgrind", "--data-races", "--max-wgsize", "8")
    return runtimes.check(*arguments, env=os.environ | variables, wrapper=wrapper)


@pytest.mark.parametrize(("dtype", "kernels"), [("fp32", "cpu"), ("fp16", "gpu")])
def test_oclgrind_finds_no_race_and_no_bad_access(dtype, kernels):
    report, output = oclgrind(dtype, kernels, *EVERY_KERNEL)
    assert_passes(report, "Oclgrind", "storage" if dtype == "fp16" else None)
    assert output == ""


def test_oclgrind_would_see_a_race():
    assert "data race" in oclgrind("fp32", "gpu", "4", PYOPENCL_BUILD_OPTIONS="-Dbarrier=mem_fence")[1]


def test_native_half_on_pocl_is_a_missing_extension(tmp_path):
    arguments = ("run", *QUICK, "--dtype", "fp16", "--opencl-half", "native", "--out", "out")
    done = crosscheck(*arguments, cwd=tmp_path, env=with_drivers(tmp_path, pocl=debian_library()))
    (run,) = saved(tmp_path / "out")["runs"]
    (finding,) = run["findings"]
    assert (done.returncode, run["verdict"], finding["kind"]) == (3, "unsupported", "build_error")
    for words in (
        "\"casting to type 'half' is not allowed\"",
        "lacks the extension",
        "--opencl-half storage",
    ):
        assert words in finding["message"]
    log, source = ((tmp_path / "out" / name).read_text() for name in finding["files"])
    assert "casting to type 'half' is not allowed" in log
    assert "#define HALF_NATIVE" in source
    assert all(name in done.stdout for name in finding["files"])


def test_broken_drivers_hide_no_other(tmp_path):
    require(shutil.which("gcc"), "gcc is not installed")
    (tmp_path / "bad.c").write_text("#include <stdlib.h>\n__attribute__((constructor)) void f() { abort(); }")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "bad.so", "bad.c"], cwd=tmp_path, check=True)
    environment = with_drivers(tmp_path, bad=tmp_path / "bad.so", gone="libgone.so", pocl=debian_library())
    done = crosscheck("devices", "--json", cwd=tmp_path, env=environment)
    devices = {device["device"]: device for device in json.loads(done.stdout)["devices"]}
    assert [devices["opencl"][key] for key in ("available", "index", "type", "platform")] == [
        True,
        0,
        "CPU",
        "Portable Computing Language",
    ]
    assert "cl_khr_byte_addressable_store" in devices["opencl"]["extensions"]
    assert "crashed as it loaded" in devices["opencl (bad.icd)"]["reason"]
    assert "did not load" in devices["opencl (gone.icd)"]["reason"]


def test_without_pyopencl_the_message_gives_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['pyopencl'] = None")
    done = crosscheck("run", *QUICK, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 3
    assert "pip install pyopencl" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ("--device opencl:99", "numbered 0 to"),
        ("--device opencl --mode jit", "has no jit mode"),
        ("--device opencl --checks ops", "has no torch ops"),
    ],
)
def test_what_opencl_cannot_do_is_never_green(tmp_path, arguments, output):
    done = crosscheck("run", *QUICK[:-2], "--dtype", "fp32", *arguments.split(), cwd=tmp_path)
    assert (done.returncode, output in done.stdout) == (3, True)
