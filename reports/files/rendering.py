"""Fills the templates. Whatever they print is escaped for its format, so no template has to remember to."""

import functools
import re
from collections.abc import Callable

import jinja2
from markupsafe import Markup

from harness.backends import backend_named
from harness.core import counted, machine_name, printable
from reports import words

_LONGEST_TEXT = 20_000
"""Of any one value. A driver's message can be megabytes long."""

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=//)|(?<=www)\.", re.I)
_GITHUB_SYNTAX = re.compile(r"[@$]|(?<!&)#|(?<![0-9]):(?=[\w+-]+:)")
"""GitHub finds mentions, formulas, issues and emoji after entities are decoded, but not across elements."""


def _as_html(value: object) -> object:
    if isinstance(value, Markup):
        return value
    lines = words.clipped(str(value), _LONGEST_TEXT).split("\n")
    return "\n".join(map(printable, lines))


def _as_markdown(value: object) -> object:
    if isinstance(value, Markup):
        return value
    text = printable(words.clipped(str(value), _LONGEST_TEXT))
    text = _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", text)
    return _GITHUB_SYNTAX.sub(lambda match: f"<span>{match[0]}</span>", text)


@functools.cache
def _environment(html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reports"),
        autoescape=html,
        finalize=_as_html if html else _as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "words": words,
        "machine_name": machine_name,
        "counted": counted,
        "backend_named": backend_named,
    }
    return environment


def render(template: str, **values: object) -> str:
    return _environment(template.endswith(".html")).get_template(template).render(values)


def within(most_bytes: int, room: int, make: Callable[[int], str]) -> str:
    """`make` takes how many items may be shown in full. That is cut until its text is small enough."""
    while (size := len((text := make(room)).encode())) > most_bytes and room:
        room = min(3 * room // 4, room * most_bytes // size)
    return text
