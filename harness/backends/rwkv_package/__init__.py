"""The `rwkv` package, as ChatRWKV and KoboldAI run it."""

import os

from harness.backends.outside import outside_backend
from reference import InputError


def _choose_mode(given: str | None) -> str | None:
    """The package uses TorchScript unless an environment variable switches it off."""
    torch_jit_off = os.environ.get("PYTORCH_JIT") == "0"
    if given is None:
        return None if torch_jit_off or os.environ.get("RWKV_JIT_ON") == "0" else "jit"
    if given.lower() == "jit" and torch_jit_off:
        raise InputError("TorchScript is switched off. Unset PYTORCH_JIT, or use --mode eager.")
    return given


RWKV_BACKEND = outside_backend(
    "rwkv",
    f"{__name__}.engine:PackageEngine",
    modes=("eager", "jit"),
    choose_mode=_choose_mode,
    takes_strategy=True,
    reads_whole_checkpoint=True,
)
