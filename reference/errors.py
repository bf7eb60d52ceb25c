"""The error for input that the user can mend."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the fix."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the nearest choice; empty if none is near."""
    spellings = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), list(spellings), n=1)
    return f" Did you mean {spellings[near[0]]}?" if near else ""


def one_of(name: str, word: str, choices: Collection[str]) -> str:
    if word not in choices:
        raise InputError(
            f"{name} cannot be {word!r}.{suggestion(word, choices)} It takes: {', '.join(choices)}."
        )
    return word
