"""Known ways in which ports differ from the reference. Each is another way to read a trace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from harness.core import FORMATS
from harness.numerics import RESCALE_EVERY, Arithmetic, Mask, layer_of, port_arithmetic, stored_format
from reference import GROUP_NORM_EPS, RESIDUAL_WRITERS, Floats, Model, Scaled

_SEARCH_PRODUCTS, _MOST_PLACES = 1e11, 32
"""Limits on the search for a token that was fed twice."""


@dataclass(frozen=True)
class Reading:
    model: Model
    arithmetic: Arithmetic
    tokens: tuple[int, ...]
    sites: Mapping[str, Floats]
    """A row for each position that is `listed`, or for the last of them alone."""
    listed: Mask
    """The positions that are in the file."""


def correct_readings(plain: Reading) -> list[Reading]:
    """A port may rescale or not, in any dtype. The likelier comes first."""
    if plain.model.layers < RESCALE_EVERY:
        return [plain]
    rescaled = replace(plain, arithmetic=replace(plain.arithmetic, rescale_every=RESCALE_EVERY))
    likely = plain.arithmetic.dtype.name == "fp16" and plain.model.version != "7"
    return [rescaled, plain] if likely else [plain, rescaled]


def variants(plain: Reading, first_wrong: int) -> Iterator[tuple[str, list[Reading]]]:
    """What to tell the user, and the readings that confirm it if any of them passes."""
    for name, reading in (*_other_eps(plain), *_transposed(plain), *_fed_twice(plain, first_wrong)):
        yield name, correct_readings(reading)
    yield from _half_rescaled(plain)


def _other_eps(plain: Reading) -> Iterator[tuple[str, Reading]]:
    model = plain.model
    if model.version == "4":
        return
    users = {
        model.sizes["head"] * 1e-5: "head size × 1e-5, as fla has it",
        1e-5: "torch's default, which rwkv.cpp's RWKV-5 assumes",
        GROUP_NORM_EPS: "as in the rwkv package",
    }
    for eps, who in {round(eps, 9): who for eps, who in users.items()}.items():
        if eps != round(model.group_norm_eps, 9):
            yield (
                f"The port uses GroupNorm eps {_eps(eps)} ({who}), where the reference uses "
                f"{_eps(model.group_norm_eps)}. If that is meant, add --group-norm-eps {_eps(eps)}.",
                replace(plain, model=replace(model, group_norm_eps=eps)),
            )


def _eps(value: float) -> str:
    return f"{value * 1e5:g}e-5"


def _transposed(plain: Reading) -> Iterator[tuple[str, Reading]]:
    sizes, version = plain.model.sizes, plain.model.version
    shape = (sizes["att"], 3) if version == "4" else (sizes["heads"], sizes["head"], sizes["head"])
    flipped = {
        name: rows.reshape(-1, *shape).swapaxes(-1, -2).reshape(len(rows), -1)
        for name, rows in plain.sites.items()
        if name.endswith("att.state")
    }
    order = {"4": "[aa bb pp, channel]", "7": "[head, value, key]"}.get(version, "[head, key, value]")
    if flipped:
        yield (
            f"The state is transposed. For RWKV-{version} the reference keeps it as {order}: "
            "swap the last two axes.",
            replace(plain, sites={**plain.sites, **flipped}),
        )


def _fed_twice(plain: Reading, first_wrong: int) -> Iterator[tuple[str, Reading]]:
    """The file then holds the outputs of the second feed, or of the first and goes wrong one token later."""
    places = [(first_wrong, first_wrong), (first_wrong - 1, first_wrong)]
    if all(len(rows) == 1 for rows in plain.sites.values()):  # It could have been anywhere.
        tries = int(_SEARCH_PRODUCTS // (plain.model.parameters * len(plain.tokens)))
        places += [(first_wrong - back, first_wrong - back) for back in range(2, min(tries, _MOST_PLACES))]
    for position, unlisted in places:
        if position >= 0:
            tokens = (*plain.tokens[: position + 1], *plain.tokens[position:])
            yield (
                f"The token at position {position} was fed twice. That happens to the last prompt token, "
                "when decoding starts from it and not from the prefill's logits.",
                replace(plain, tokens=tokens, listed=np.arange(len(tokens)) != unlisted),
            )


def _half_rescaled(plain: Reading) -> Iterator[tuple[str, list[Reading]]]:
    if plain.model.layers <= RESCALE_EVERY:
        return
    halves = (
        f"the residual stream is halved after every {RESCALE_EVERY} blocks",
        f"att.output and ffn.value are divided by 2^(layer // {RESCALE_EVERY})",
    )
    for factor, every, (done, missing) in ((2.0, RESCALE_EVERY, halves), (0.5, 0, halves[::-1])):
        tensors = {
            name: Scaled(tensor, factor ** ((layer_of(name) or 0) // RESCALE_EVERY))
            if name.endswith(RESIDUAL_WRITERS)
            else tensor
            for name, tensor in plain.model.tensors.items()
        }
        reading = replace(
            plain,
            model=replace(plain.model, tensors=tensors),
            arithmetic=replace(plain.arithmetic, rescale_every=every),
        )
        yield f"Half of the rescale is missing. In the port {done}; it also needs this: {missing}.", [reading]


MAY_BE_ROUNDING = (
    "The error is small enough to be {0} rounding, but so is a small bug. "
    "Only if the port does compute in {0}, add --dtype {0}."
)


def lower_precision(plain: Reading) -> Iterator[tuple[str, list[Reading]]]:
    """These are only hints, since a less precise dtype allows any small error."""
    model, arithmetic = plain.model, plain.arithmetic
    if (stored := stored_format(model.tensors["emb.weight"])).digits < arithmetic.dtype.digits:
        yield (
            f"The error is small enough to come from computing ln0 in the checkpoint's {stored.name}, "
            "as the rwkv package does.",
            correct_readings(replace(plain, arithmetic=replace(arithmetic, stored=stored))),
        )
    for dtype in FORMATS.values():
        if dtype.digits < arithmetic.dtype.digits:
            yield (
                MAY_BE_ROUNDING.format(dtype.name),
                correct_readings(replace(plain, arithmetic=port_arithmetic(model.version, dtype.name, 0))),
            )
