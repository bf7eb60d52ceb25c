"""Known upstream bugs. An entry covers one code of one op, so any other bug in that op is still reported."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from harness.core import CODE_OF_SYMPTOM, Code, validated
from harness.numerics import DRAW_ALARM_RATE
from harness.ops.probes import PROBES
from harness.ops.probes.cases import CallFacts, Form, MemoryLayout, Values
from harness.ops.probes.task import ANY, ProbeFailure
from reference import InputError, one_of

KNOWN_BUGS_VERSION = 2
_BUILT_IN = Path(__file__).with_name("known_bugs.json")
_SPECIFIC: tuple[Code, ...] = (
    "rounded_through_fp32",
    "zero_vector_nan",
    "bad_index_accepted",
    "unsupported",
    "fallback",
)
"""These codes are specific enough to identify a bug. Any other code needs a `rate` or a `when`."""


@dataclass(frozen=True)
class When:
    """The calls that a bug is limited to."""

    function: str | None = None
    layout: MemoryLayout | None = None
    values: Values | None = None
    form: Form | None = None
    option: str | None = None
    later: bool | None = None
    version_1_case: str | None = None
    """Words to look for in the call's description, as version 1 wrote it."""

    def holds_for(self, call: CallFacts) -> bool:
        return (
            self.function in (None, call.function)
            and self.layout in (None, *call.layouts)
            and self.values in (None, call.values)
            and self.form in (None, call.form)
            and self.option in (None, *call.options)
            and self.later in (None, call.later)
            and (self.version_1_case or "") in _version_1_description(call)
        )


@dataclass(frozen=True)
class KnownBug:
    op: str
    devices: tuple[str, ...]
    dtypes: tuple[str, ...]
    torch: str
    code: Code
    link: str
    rate: float | None = None
    """For a bug that occurs at random: how often. A failure that occurs more often is a different bug."""
    when: When = When()
    note: str | None = None

    def covers(
        self, op: str, device: str, dtype: str, torch: str | None, failure: ProbeFailure, call: CallFacts
    ) -> bool:
        try:
            version = Version(torch or "").base_version
        except InvalidVersion:
            return False
        return (
            (op, failure.code) == (self.op, self.code)
            and device.partition(":")[0] in self.devices
            and dtype in self.dtypes
            and SpecifierSet(self.torch).contains(version)
            and self.when.holds_for(call)
            and (self.rate is None or _could_be_chance(failure.hits, self.rate * failure.chances))
        )


def _could_be_chance(hits: int, expected: float) -> bool:
    """By the Chernoff bound on a Poisson count."""
    if hits <= expected:
        return True
    return expected > 0 and hits * (1 + math.log(expected / hits)) - expected > math.log(DRAW_ALARM_RATE)


def load_known_bugs(more: Sequence[str]) -> tuple[KnownBug, ...]:
    files = [_BUILT_IN, *(Path(name).expanduser() for name in more)]
    return tuple(bug for file in files for bug in _read(file))


def _read(file: Path) -> Iterator[KnownBug]:
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{file} is not JSON in UTF-8 ({error}). Fix the file.") from error
    if not isinstance(data, dict) or not isinstance(data.get("bugs"), list) or "schema_version" not in data:
        raise InputError(f'{file} must have the form {{"schema_version": 2, "bugs": [...]}}.')
    if (version := data["schema_version"]) not in (1, KNOWN_BUGS_VERSION):
        raise InputError(f"{file} has schema version {version!r}. Give 1 or 2, or upgrade Crosscheck.")
    for number, entry in enumerate(data["bugs"], 1):
        try:
            bug = validated(_from_version_1(entry) if version == 1 else entry, KnownBug)
            yield _checked(bug, "case" if version == 1 else "when")
        except ValueError as error:
            raise InputError(f"{file}, bug {number}: {error}") from error


def _checked(bug: KnownBug, when: str) -> KnownBug:
    """Checks what the types cannot express. `when` is the name of that key in the file's schema version."""
    devices, dtypes = ([word.strip().lower() for word in words] for words in (bug.devices, bug.dtypes))
    one_of("op", bug.op, dict.fromkeys(probe.op for probe in PROBES))
    for dtype in dtypes:
        one_of("a dtype", dtype, ANY)
    for device in devices:
        if not re.fullmatch(r"[a-z0-9_]+(:[0-9]+)?", device):
            raise ValueError(f"{device!r} is not a device. Give types such as mps or cuda.")
    if not (bug.link and bug.torch):
        raise ValueError("link and torch must not be empty.")
    if bug.rate is not None and not 0 < bug.rate <= 1:
        raise ValueError(f"rate is {bug.rate!r}. Give a number above 0 and up to 1.")
    key, given = ("rate", bug.rate) if bug.code == "zero_probability_draw" else (when, any(astuple(bug.when)))
    if bug.code not in _SPECIFIC and not given:
        raise ValueError(f"this entry could hide another bug in {bug.op}. Give its {key} as well.")
    try:
        SpecifierSet(bug.torch)
    except InvalidSpecifier as error:
        raise ValueError(f"torch is {bug.torch!r}. Give versions as in ==2.13.* or <2.14.") from error
    return replace(bug, devices=tuple(device.partition(":")[0] for device in devices), dtypes=tuple(dtypes))


def _from_version_1(entry: Any) -> Any:
    """Version 1 had a phrase instead of `code` and words instead of `when`, and read any value as text."""
    if not isinstance(entry, dict):
        return entry
    for key in entry:
        one_of("a key", key, ("op", "devices", "dtypes", "torch", "symptom", "link", "rate", "case", "note"))
    texts = {key: str(entry[key]) for key in ("symptom", "case", "link", "note") if entry.get(key)}
    code = CODE_OF_SYMPTOM[one_of("symptom", texts.pop("symptom", ""), CODE_OF_SYMPTOM)]
    kept = {key: value for key, value in entry.items() if key not in ("symptom", "case", "note")}
    return kept | {"code": code, "when": {"version-1-case": texts.pop("case", None)}} | texts


def _version_1_description(call: CallFacts) -> str:
    """This text is part of the version 1 format, so it must never change."""
    parts = [f"{call.function} on {call.shapes} ({', '.join(call.layouts)})", f"{call.values} values"]
    parts += [*call.options, "" if call.form == "plain" else call.form, "a later call" if call.later else ""]
    return ", ".join(filter(None, parts))
