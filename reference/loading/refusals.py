"""Recognises files that are often mistaken for a checkpoint, so that the error can say what they are."""

import re
from collections.abc import Collection

from reference.errors import InputError

FETCH_AGAIN = "Download or copy it again, and compare its size with the original's."
UNCONVERTED = "Give the .pth or .safetensors file that it was made from."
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
    rb"fmgg|lmgg|tjgg": f"in the ggml format of rwkv.cpp, which Crosscheck does not read. {UNCONVERTED}",
    rb"\x1f\x8b|7z\xbc\xaf|Rar!|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed archive. Unpack it first.",
    rb"\0{64}": f"blank at the start, as an unfinished download is. {FETCH_AGAIN}",
}

_VARIANTS = {
    r"\.qkv\.(qq|[kv]_emb)\b": (
        "RWKV-7b, with DeepEmbed attention (DEA)",
        "Release 0.8.32 of the rwkv package loads it but ignores that attention, so its output is wrong.",
    ),
    r"\.s_emb\b": (
        "RWKV-7a, with DeepEmbed",
        "The rwkv package ignores DeepEmbed, and gives wrong output, unless RWKV_DE_VERSION=1 is set.",
    ),
}
"""For a tensor that marks a variant of RWKV-7: its name, and what the `rwkv` package does with it."""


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
        f"{name} is not a checkpoint: it starts with {start[:9]!r}. Give a .pth, .safetensors or .gguf "
        "file, or a model's folder."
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
    if key := first(r"\.lora_(embedding_)?[AB]\b|\.lora\.[01]$"):
        raise InputError(f"{name} holds {key}, from {LORA}")
    if keys and all(key.endswith(".time_state") for key in keys):
        raise InputError(
            f"{name} is a state file from state tuning, and has no weights. Give the base model, or merge "
            'the two .pth files: torch.save(torch.load("base.pth") | torch.load("state.pth"), "tuned.pth").'
        )
    # RWKV-7b has RWKV-7a's tensors too.
    for pattern, (variant, in_package) in _VARIANTS.items():
        if key := first(pattern):
            raise InputError(
                f"{name} is {variant}: it holds {key}. Crosscheck has no reference for that model, and it "
                "cannot be converted to RWKV-7. To check the device, give a plain RWKV-7, or no --model. "
                f"To check this model's ops, run your script under `crosscheck watch`. {in_package}"
            )
    if key := first(r"\.(SCB|absmax|qweight)$"):
        raise InputError(f"{name} is quantised: it holds {key}. {UNCONVERTED}")
