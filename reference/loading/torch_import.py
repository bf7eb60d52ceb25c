"""Imports torch, and explains an installation that cannot work."""

import warnings
from types import ModuleType

import numpy as np
from packaging.version import Version

from reference.errors import InputError

OLDEST_TORCH = (2, 0)


def release(torch: ModuleType) -> tuple[int, ...]:
    """The major and minor version, which a nightly or a source build shares with its release."""
    return Version(str(torch.__version__)).release[:2]


def import_torch() -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")
            import torch
    except (ImportError, OSError) as error:
        raise InputError(
            f"torch cannot be imported ({error}). Install the build that you want checked: pip install torch"
        ) from error
    if release(torch) < OLDEST_TORCH:
        raise InputError(f"Crosscheck needs torch>=2.0, not {torch.__version__}. Run: pip install -U torch")
    try:
        torch.from_numpy(np.zeros(1, np.float32)).numpy()
    except (RuntimeError, TypeError) as error:
        wanted = "'numpy<2'" if Version(np.__version__).major >= 2 else "-U numpy"
        raise InputError(
            f"torch {torch.__version__} cannot work with NumPy {np.__version__} ({error}). "
            f"Keep this torch and run: pip install {wanted}"
        ) from error
    return torch
