"""Classifies torch's exceptions: an unsupported op or dtype, a failed compilation, or a crash."""

import re

from harness.core import EngineFailure, first_sentence

_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc|Invalid buffer size"
    r"|CU[A-Z_]+_ALLOC(ATION)?_FAILED|ErrorOutOfMemory",
    re.I,
)
_UNSUPPORTED = re.compile(
    r"not (currently |yet )?(implemented|supported)|(does not|doesn't) (yet )?support|could not run 'aten::"
    r"|unsupported (data ?type|dtype|scalar)|does not have support|is only supported on|cuFFT only supports"
    r"|CU[A-Z]+_(STATUS_)?(NOT_SUPPORTED|ARCH_MISMATCH)",
    re.I,
)
FALLBACK_WARNING = re.compile(r"fall(s|ing)? ?back .*\bCPU", re.I)
_OP = re.compile(r'aten::(\w+)|support (\w+) op|"([a-z_]+?)(?:_impl|_out|_kernel)?_(?:cpu|cuda|mps)_?" not')
_NO_COMPILER = re.compile(
    r"InvalidCxxCompiler|No working C\+\+ compiler|TritonMissing|working triton|GPUTooOldForTriton"
    r"|No module named '\w+'"
    r"|(Device \w+|Dynamo is|Python [\d.+]+|Windows) not (yet )?supported"
)


def explain_torch_error(error: Exception) -> EngineFailure:
    # TorchScript puts its own traceback first, and the cause last.
    text = re.split(r"\n\w*Error: ", str(error))[-1] if "TorchScript" in str(error) else str(error)
    cause = f"{type(error).__name__}: {first_sentence(text) or 'no message'}"
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return EngineFailure.out_of_memory()
    if missing := _NO_COMPILER.search(f"{type(error).__name__} {text}"):
        detail = f"cannot use torch.compile here ({missing[0]}). Install the compiler, or use --mode eager."
        return EngineFailure("unsupported", "build_error", detail)
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return EngineFailure("fail", "build_error", f"failed in torch.compile ({cause}). Try --mode eager.")
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(text.strip().partition("\n")[0]):
        op = _OP.search(text)
        detail = f"does not support an op or dtype ({cause}). Try another dtype or a newer torch."
        return EngineFailure.unsupported(detail, f"aten.{op[1] or op[2] or op[3]}" if op else None)
    return EngineFailure.raised(cause)
