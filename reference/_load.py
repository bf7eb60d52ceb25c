"""Turns a preset's name or a path into a model."""

import math
import os
from pathlib import Path

from reference._errors import InputError, suggestion
from reference._files import read_tensors
from reference._model import Model, assemble
from reference._presets import PRESETS, make_tensors

_SUFFIXES = (".pth", ".safetensors")


def load(source: str | os.PathLike[str], *, group_norm_eps: float | None = None, seed: int = 0) -> Model:
    """Loads a preset by name, or a `.pth` or `.safetensors` checkpoint, whose suffix may be left off.

    `group_norm_eps` replaces the default of 64e-5. `seed` picks a preset's weights.
    Raises `InputError` if the source is not a usable RWKV model.
    """
    if group_norm_eps is not None and not 0 < group_norm_eps < math.inf:
        raise InputError(f"group_norm_eps is {group_norm_eps}. Give a positive number, such as 1e-5.")
    if isinstance(source, str) and source.lower() in PRESETS:
        name = source.lower()
        return assemble(name, make_tensors(PRESETS[name], seed), group_norm_eps)
    path = _find(os.fspath(source))
    return assemble(str(path), read_tensors(path), group_norm_eps)


def _find(source: str) -> Path:
    # os.path answers False, where pathlib raises, for a name that is too long or cannot be reached.
    given = os.path.expanduser(source)  # noqa: PTH111
    for suffix in ("", *_SUFFIXES):
        if os.path.isfile(given + suffix):  # noqa: PTH113
            return Path(given + suffix)
    if os.path.isdir(given):  # noqa: PTH112
        raise InputError(f"{source} is a folder. Give the .pth or .safetensors file itself.")
    raise InputError(
        f"There is no file or preset named {source!r}.{suggestion(source, PRESETS)} "
        f"Give the path of a .pth or .safetensors file, or one of: {', '.join(PRESETS)}."
    )
