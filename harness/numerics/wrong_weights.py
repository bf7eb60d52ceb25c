"""The finding for weights that are not the original's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core import Finding, counted, first_few


@dataclass(frozen=True)
class WrongWeight:
    name: str
    in_port: str
    layer: int | None
    how: str


def running_order(layer: int | None, is_embedding: bool) -> float:
    """A key that sorts the embedding first, then the blocks, and then what follows them."""
    return -1 if is_embedding else math.inf if layer is None else layer


def weights_finding(wrong: Sequence[WrongWeight], total: int) -> Finding:
    first, others = wrong[0], [x.name for x in wrong[1:]]
    alias = "" if first.in_port == first.name else f" (stored as {first.in_port})"
    message = (
        f"{first.name}{alias} is not the original's weight, and rounding or quantising "
        "does not explain that. "
        f"{first.how}"
    )
    if len(wrong) <= total / 2:
        message += " The conversion is the cause, not the backend."
    if others:
        message += f" Also wrong: {counted(len(others), 'other weight')}, {first_few(others)}."
    if len(wrong) > total / 2:
        message += (
            " Most weights differ, so check that --original is the very model that was converted, and not "
            "its base or a later version. If it is, the conversion is the cause."
        )
    site, *other_sites = dict.fromkeys(x.name.removesuffix(".weight").removesuffix(".bias") for x in wrong)
    return Finding(
        "mismatch",
        "error",
        message,
        first.layer,
        site,
        code="wrong_conversion",
        other_sites=tuple(other_sites),
    )
