"""Keeps prompts, generated text, paths and driver messages from acting on a terminal."""

import re


def printable(text: str) -> str:
    """Spells out control characters, line breaks among them, as Python would."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z])|\n", text.strip(), maxsplit=1)[0]
