"""The error for input that the user can fix."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the fix."""


@contextmanager
def reading(name: object, fix: str) -> Iterator[None]:
    """Turns an `OSError` into an `InputError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. {fix}") from error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the closest choice. Empty if none is close."""
    spellings = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), list(spellings), n=1)
    return f" Did you mean {spellings[near[0]]}?" if near else ""


def one_of(name: str, word: str, choices: Collection[str]) -> str:
    if word not in choices:
        hint = suggestion(word, choices)
        raise InputError(f"{name} cannot be {word!r}.{hint} It takes: {', '.join(choices)}.")
    return word
