"""Known upstream bugs. An entry covers one symptom of one op, so that any other fault there stands out."""

import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from harness._checks.thresholds import DRAW_ALARM_RATE
from harness._probes import PROBES
from harness._probes.task import ANY, SYMPTOMS, Failure
from reference._errors import InputError, suggestion

SCHEMA_VERSION = 1
_OURS = Path(__file__).with_name("known_bugs.json")
_REQUIRED = ("op", "devices", "dtypes", "torch", "symptom", "link")
_NARROWED_BY = {
    "zero-probability draw": "rate",
    **dict.fromkeys(
        ("rounded through fp32", "zero vector gives NaN", "bad index accepted", "unsupported", "fallback")
    ),
}
"""The key that an entry needs beside its symptom. Any symptom not listed needs `case`."""


@dataclass(frozen=True)
class KnownBug:
    op: str
    devices: tuple[str, ...]
    dtypes: tuple[str, ...]
    torch: SpecifierSet
    symptom: str
    link: str
    rate: float | None = None
    """For a fault of chance, how often it strikes. One that strikes more often is another fault."""
    case: str = ""
    """Words that the finding's account of the case must hold, such as a layout."""

    def covers(
        self, op: str, device: str, dtype: str, torch: str | None, failure: Failure, case: str
    ) -> bool:
        try:
            version = Version(torch or "").base_version
        except InvalidVersion:
            return False
        return (
            (op, failure.symptom) == (self.op, self.symptom)
            and device.partition(":")[0] in self.devices
            and dtype in self.dtypes
            and self.torch.contains(version)
            and self.case in case
            and (self.rate is None or _could_be_luck(failure.hits, self.rate * failure.chances))
        )


def _could_be_luck(hits: int, expected: float) -> bool:
    """By the Chernoff bound on a Poisson count."""
    if hits <= expected:
        return True
    return expected > 0 and hits * (1 + math.log(expected / hits)) - expected > math.log(DRAW_ALARM_RATE)


def load_known_bugs(more: Sequence[str]) -> tuple[KnownBug, ...]:
    return tuple(bug for file in (_OURS, *(Path(each).expanduser() for each in more)) for bug in _read(file))


def _read(file: Path) -> list[KnownBug]:
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(
            f"The known bugs in {file} cannot be read: {error.strerror}. Check the path."
        ) from error
    except ValueError as error:
        raise InputError(f"{file} is not JSON in UTF-8 ({error}). Correct it there.") from error
    if not isinstance(data, dict) or not isinstance(data.get("bugs"), list) or "schema_version" not in data:
        raise InputError(f'{file} must have the form {{"schema_version": 1, "bugs": [...]}}.')
    if data["schema_version"] != SCHEMA_VERSION:
        raise InputError(
            f"{file} has schema version {data['schema_version']!r}. Give 1, or upgrade Crosscheck."
        )
    return [_entry(f"{file}, bug {number}", entry) for number, entry in enumerate(data["bugs"], 1)]


def _entry(place: str, entry: Any) -> KnownBug:
    if not isinstance(entry, dict) or not all(entry.get(key) for key in _REQUIRED):
        raise InputError(f"{place} must be an object with all of: {', '.join(_REQUIRED)}.")

    def one_of(key: str, value: Any, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            near = suggestion(str(value), choices)
            raise InputError(f"{place}: {key} cannot be {value!r}.{near} It takes: {', '.join(choices)}.")
        return value

    def words(key: str) -> tuple[str, ...]:
        return tuple(
            str(each).strip().lower()
            for each in (entry[key] if isinstance(entry[key], list) else [entry[key]])
        )

    for key in entry:
        one_of("a key", key, (*_REQUIRED, "rate", "case", "note"))
    symptom = one_of("symptom", entry["symptom"], SYMPTOMS)
    if (narrowing := _NARROWED_BY.get(symptom, "case")) and not entry.get(narrowing):
        raise InputError(
            f"{place}: {symptom!r} alone could cover another fault. Give its {narrowing} as well."
        )
    if odd := [each for each in words("devices") if not re.fullmatch(r"[a-z0-9_]+(:[0-9]+)?", each)]:
        raise InputError(f"{place}: {odd[0]!r} is not a device. Give types such as mps or cuda.")
    rate = entry.get("rate")
    if rate is not None and not (type(rate) in (int, float) and 0 < rate <= 1):
        raise InputError(f"{place}: rate is {rate!r}. Give a number above 0 and up to 1.")
    try:
        versions = SpecifierSet(str(entry["torch"]))
    except InvalidSpecifier as error:
        raise InputError(
            f"{place}: torch is {entry['torch']!r}. Give versions as in ==2.13.* or <2.14."
        ) from error
    return KnownBug(
        one_of("op", entry["op"], dict.fromkeys(probe.op for probe in PROBES)),
        tuple(device.partition(":")[0] for device in words("devices")),
        tuple(one_of("a dtype", dtype, ANY) for dtype in words("dtypes")),
        versions,
        symptom,
        str(entry["link"]),
        rate,
        str(entry.get("case", "")),
    )
