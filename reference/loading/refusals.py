"""Recognises files that are often mistaken for a checkpoint, so that the error can say what they are."""

import re
from collections.abc import Collection

from reference.errors import InputError

FETCH_AGAIN = "Download or copy it again, and compare its size with the original's."
_UNCONVERTED = "Give the .pth or .safetensors file that it was made from."
GGUF = f"GGUF, llama.cpp's format, which Crosscheck does not read. {_UNCONVERTED}"
LORA = (
    "a LoRA adapter, whose changes are not in the model's own weights. "
    "Merge it into its base model and give the result, or give the base model."
)

SIGNATURE_BYTES = 512

_FAILED_DOWNLOADS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the real file. "
    "Run `git lfs install && git lfs pull` in its repository, or download the file itself.",
    rb"(?i)<(!doctype|!--|html|head|body|title|meta|script)": "an HTML page, such as an error or a sign-in "
    "page. Download the file itself: on the hub, its address has /resolve/ where the page's has /blob/.",
    rb'<\?xml|<Error>|\{\s*"error"|(Entry|Repository) not found|Invalid username or password'
    rb"|Access to model|(Found\.|Temporary) Redirect": "a server's error or redirection, saved in place of "
    "the file. Check the address and your access, and download it again (with curl, use -fL).",
}
_OTHER_FORMATS = {
    rb"GGUF": GGUF,
    rb"fmgg|lmgg|tjgg": f"in the ggml format of rwkv.cpp, which Crosscheck does not read. {_UNCONVERTED}",
    rb"\x1f\x8b|7z\xbc\xaf|Rar!|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed archive. Unpack it first.",
    rb"\0{64}": f"blank at the start, as an unfinished download is. {FETCH_AGAIN}",
}


def failed_download(start: bytes) -> str | None:
    """If these first bytes are from a failed download, says what the file is and what to do."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((what for pattern, what in _FAILED_DOWNLOADS.items() if re.match(pattern, text)), None)


def not_a_checkpoint(name: object, start: bytes) -> InputError:
    if not start:
        return InputError(f"{name} is empty. {FETCH_AGAIN}")
    formats = (what for pattern, what in _OTHER_FORMATS.items() if re.match(pattern, start))
    if what := failed_download(start) or next(formats, None):
        return InputError(f"{name} is {what}")
    return InputError(
        f"{name} is not a checkpoint: it starts with {start[:9]!r}. Give an RWKV .pth or .safetensors file, "
        "or a model's folder."
    )


def converted(name: object, strategy: object = None) -> InputError:
    which = f"the strategy {strategy!r}" if isinstance(strategy, str) else "a strategy"
    return InputError(
        f"{name} was already converted for {which} by ChatRWKV or the rwkv package, which changes its "
        "weights. Give the .pth that it was converted from."
    )


def refuse_by_names(name: object, keys: Collection[str]) -> None:
    """Called before dtypes and shapes are checked, since those errors would not give the real cause."""

    def first(pattern: str) -> str | None:
        return next((key for key in keys if re.search(pattern, key)), None)

    if first(r"\.weight_[mr][xy]$"):
        raise converted(name)
    if key := first(r"\.lora_(embedding_)?[AB]\b"):
        raise InputError(f"{name} holds {key}, from {LORA}")
    if key := first(r"\.time_state$"):
        if all(other.endswith(".time_state") for other in keys):
            raise InputError(f"{name} is a state file from state tuning, not weights. Give the base model.")
        raise InputError(
            f"{name} holds {key}, a tuned initial state, and Crosscheck starts from an empty one. "
            "Give the base model."
        )
    if key := first(r"\.att\.time_mix_w1$"):
        raise InputError(f"{name} holds {key}, so it was converted for web-rwkv or Ai00. {_UNCONVERTED}")
    if key := first(r"\.(SCB|absmax|qweight)$"):
        raise InputError(f"{name} is quantised: it holds {key}. {_UNCONVERTED}")
