"""The build of llama.cpp that the tests use, and faults to plant beneath it. `make llama-cpp` installs it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from helpers import ROOT, require

BUILD = Path(os.environ.get("CROSSCHECK_TEST_LLAMA_CPP", ROOT / ".venv/llama.cpp"))


class Fault(NamedTuple):
    """In one of `FAMILIES`, or in an RWKV version."""

    model: str
    spec: str
    """See ggml_faults.c."""
    layer: int | None
    site: str = ""
    """Empty where llama.cpp gives the node only a number. The message must then name the spec's weight."""


FAULTS = {
    "a product 2% too large": Fault("legacy quants", "gain MUL_MAT ffn_up-1 0 1.02", 1, "ffn_up-1"),
    "a product wrong only in prefill": Fault("qwen3", "prefill-gain MUL_MAT ffn_up-0 0 1.1", 0, "ffn_up-0"),
    "a product wrong only in decode": Fault("qwen3", "decode-gain MUL_MAT ffn_up-0 0 1.01", 0, "ffn_up-0"),
    "a sum that drops its last term": Fault("7", "short-sum MUL_MAT blk.1.time_mix_key.weight 1", 1),
    "a NaN in the last logit": Fault(
        "qwen3", "last-value MUL_MAT result_output 0 nan", None, "result_output"
    ),
    "a norm's eps 100 times too large": Fault("qwen3", "scale-parameter RMS_NORM norm-1 0 100", 1, "norm-1"),
    "RoPE with the wrong pairs": Fault("qwen3", "set-parameter ROPE Kcur-1 2 0", 1, "Kcur-1"),
    "RoPE with a base 1% off": Fault("qwen3", "scale-parameter ROPE Qcur-0 5 1.01", 0, "Qcur-0"),
    "attention without its mask": Fault("qwen3", "zero-input FLASH_ATTN_EXT * 3", 0, "__fattn__-0"),
    "a cache that is not written": Fault("qwen3", "skip SET_ROWS *", 0, "cache_k_l0 (view)"),
    "a gate and its value swapped": Fault("gemma", "swap-inputs GEGLU ffn_geglu-1", 1, "ffn_geglu-1"),
    "the wrong expert": Fault("qwen3moe", "next-index MUL_MAT_ID ffn_moe_up-1 2 8", 1, "ffn_moe_up-1"),
    "experts sorted the wrong way": Fault("qwen3moe", "set-parameter ARGSORT * 0 0", 0, "ffn_moe_argsort-0"),
    "a delta net forgets its state": Fault("qwen35", "zero-input GATED_DELTA_NET * 5", 0),
    "RWKV-6 forgets its state": Fault("6", "zero-input RWKV_WKV6 * 5", 0),
    "RWKV-7 forgets its state": Fault("7", "zero-input RWKV_WKV7 * 6", 0),
}


def require_build():
    require((BUILD / "lib").is_dir(), "llama.cpp is not installed: run `make llama-cpp`")
    return BUILD


def on_lavapipe(build=BUILD):
    """The variables that show llama.cpp the software Vulkan driver."""
    driver = next(build.glob("share/vulkan/icd.d/lvp_icd.*.json"), None)
    require(driver, "lavapipe is not installed: run `make llama-cpp`")
    return {"VK_ICD_FILENAMES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}


def build_fault_library(folder, build=BUILD):
    """Returns the variables that load it."""
    base, library = build / "lib/libggml-base.so", folder / "ggml_faults.so"
    source = Path(__file__).with_name("ggml_faults.c")
    options = ["-shared", "-fPIC", f"-I{build}/include", f'-DGGML_BASE="{base}"']
    subprocess.run(["cc", *options, source, "-o", library, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


def is_named(fault, finding):
    """`finding` is a dictionary, as in results.json."""
    _, op, name, *_ = fault.spec.split()
    named = finding["site"] == fault.site if fault.site else name == "*" or name in finding["message"]
    return named and (finding["op"], finding["layer"], finding["severity"]) == (
        f"ggml.{op}",
        fault.layer,
        "error",
    )
