"""The options of llama.cpp that change its arithmetic, and the variables that set them too."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from harness.core import Setting, first_few, flag_of
from reference import InputError, one_of

CACHE_TYPES = ("q4_0", "iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0", "bf16", "f16", "f32")
"""From the least precise to the most."""
_PREFIX = "LLAMA_ARG_"
_SPELLINGS = {
    **dict.fromkeys(("1", "true", "enabled"), "on"),
    **dict.fromkeys(("0", "false", "disabled"), "off"),
    **{"-1": "auto", "fp16": "f16", "fp32": "f32"},
}


@dataclass(frozen=True)
class LlamaSettings:
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attn: str = "auto"

    @staticmethod
    def given_in(options: Any) -> dict[str, str]:
        """Those that were given as flags. `options` is a `RunOptions` or a `Candidate`."""
        return {name: value for name in _NAMES if (value := getattr(options, name)) is not None}

    @staticmethod
    def chosen_by(options: Any) -> "LlamaSettings":
        """A flag wins over its variable, as in llama.cpp. Raises `InputError` for what it would refuse."""
        values, variables = {}, _variables_used(options)
        given = LlamaSettings.given_in(options) | {name: os.environ[x] for name, x in variables.items()}
        for name, value in given.items():
            choices = ("on", "off", "auto") if name == "flash_attn" else CACHE_TYPES
            word = _SPELLINGS.get(word := value.strip().lower(), word)
            values[name] = one_of(
                variables.get(name, flag_of(name)), word if word in choices else value, choices
            )
        chosen = LlamaSettings(**values)
        if chosen.flash_attn == "off" and chosen.quantises_values:
            cache, flash = (variables.get(name, flag_of(name)) for name in ("cache_type_v", "flash_attn"))
            raise InputError(
                f"{cache} is {chosen.cache_type_v}, but {flash} is off, and llama.cpp needs flash attention "
                "for a quantised value cache. Use --cache-type-v f16, or --flash-attn on."
            )
        return chosen

    @staticmethod
    def recorded_in(settings: Mapping[str, Setting]) -> "LlamaSettings":
        """Takes a run's `settings`. A run that has none of these used the defaults."""
        return LlamaSettings(**{name: str(settings[name]) for name in _NAMES if name in settings})

    @property
    def quantises_values(self) -> bool:
        return "q" in self.cache_type_v

    def flags(self, base: "LlamaSettings") -> str:
        """The options that turn `base` into these."""
        changed = {name: value for name, value in asdict(self).items() if value != getattr(base, name)}
        return " ".join(f"{flag_of(name)} {value}" for name, value in changed.items())

    def with_flags(self, flags: str) -> "LlamaSettings":
        words = flags.split()
        names = (flag.removeprefix("--").replace("-", "_") for flag in words[::2])
        return replace(self, **dict(zip(names, words[1::2], strict=True)))


_NAMES = tuple(field.name for field in fields(LlamaSettings))
_VARIABLES = {name: _PREFIX + name.upper() for name in _NAMES}


def _variables_used(options: Any) -> dict[str, str]:
    return {name: x for name, x in _VARIABLES.items() if getattr(options, name) is None and os.environ.get(x)}


def variable_notes(options: Any) -> Iterator[str]:
    """Never gives the value of another variable, which may be a secret."""
    chosen = LlamaSettings.chosen_by(options)
    for name, variable in _variables_used(options).items():
        yield f"{flag_of(name)} is {getattr(chosen, name)}, from the variable {variable}."
    if others := sorted(x for x in os.environ if x.startswith(_PREFIX) and x not in _VARIABLES.values()):
        yield (
            f"Not applied: {first_few(others, len(others))}. llama.cpp's own programs obey such variables, "
            "so they may compute something that this run did not check."
        )
