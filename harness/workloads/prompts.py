"""Reads the prompt's text from the options."""

import codecs
import io
import re

from harness.core import MOST_TOKENS, RunOptions, expanded
from reference import InputError, reading

MOST_CHARACTERS = 8 * MOST_TOKENS
"""Checked before tokenizing. No real text fits more characters than this into the token limit."""

_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
"""Windows PowerShell's > writes UTF-16. UTF-32's BOM starts with the same bytes, so it is tried first."""

_SAVE_AS_TEXT = "Save it as plain text in UTF-8"
_NOT_TEXT = {
    (b"{\\rtf1",): f"rich text (RTF). {_SAVE_AS_TEXT}; in TextEdit, choose Format > Make Plain Text.",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): f"a word processor's document or an archive. {_SAVE_AS_TEXT}.",
    (b"%PDF-",): f"a PDF. {_SAVE_AS_TEXT}.",
}
"""How such files start, and what to tell the user."""


def read_prompt(options: RunOptions) -> str | None:
    given = [options.prompt, options.prompt_file, options.prompt_tokens]
    if len(given) - given.count(None) > 1:
        raise InputError("Give only one of --prompt, --prompt-file and --prompt-tokens.")
    text: str | None = options.prompt
    name = "The prompt"
    if options.prompt_file is not None:
        name = f"The prompt file {options.prompt_file}"
        text = _read_file(name, options.prompt_file)
    if text is None:
        return None
    if not text:
        raise InputError(f"{name} is empty. Give some text, or use --prompt-tokens N for random tokens.")
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{name} has over {MOST_CHARACTERS:,} characters, which is the limit. Shorten it.")
    if bad := re.search("[\0\ud800-\udfff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        cause = f"is not UTF-8 at line {line}; it may be in a code page such as GBK or Windows-1252"
        if "\0" in text:
            cause = "holds NUL characters; it may be UTF-16, or not text"
        raise InputError(f"{name} {cause}. Save it as UTF-8.")
    return text


def _read_file(name: str, given: str) -> str:
    """Drops a BOM, and turns every kind of line end into \\n."""
    try:
        with reading(name, "Check the path."), expanded(given).open("rb") as raw:
            start = raw.peek(8)
            for signatures, what in _NOT_TEXT.items():
                if start.startswith(signatures):
                    raise InputError(f"{name} is {what}")
            wide = next((encoding for marks, encoding in _ENCODINGS.items() if start.startswith(marks)), None)
            text = io.TextIOWrapper(raw, wide or "utf-8-sig", "strict" if wide else "surrogateescape")
            return text.read(MOST_CHARACTERS + 1)
    except UnicodeError as error:
        raise InputError(f"{name} starts as {wide}, but is cut off or damaged. Save it as UTF-8.") from error
