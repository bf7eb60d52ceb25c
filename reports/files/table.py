"""One record for each run, as CSV or as a DataFrame."""

import csv
import dataclasses
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.core import Environment, Results, Run, is_virtual, machine_name, peak, printable
from reports.words import finite, undecided

if TYPE_CHECKING:
    import pandas

_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Record:
    """The fields are the columns, which docs/reports.md describes. New ones go at the end."""

    machine: str
    started: str | None
    model: str | None
    engine: str
    strategy: str | None
    device: str
    dtype: str
    mode: str
    verdict: str
    simulated: bool
    virtual_gpu: bool
    fault: str | None
    coverage: str | None
    unchecked: str | None
    errors: int
    warnings: int
    kind: str | None
    site: str | None
    layer: int | None
    position: int | None
    op: str | None
    message: str | None
    own_error: float | None
    logit_drift: float | None
    kl_divergence: float | None
    top_token_agreement: float | None
    speed_valid: bool | None
    prefill_tok_s: float | None
    decode_tok_s: float | None
    prefill_ceiling_tok_s: float | None
    decode_ceiling_tok_s: float | None
    prompt_tokens: int | None
    tokens: int | None
    seed: int | None
    text: str | None
    seconds: float | None
    device_name: str | None
    driver: str | None
    torch: str | None
    os: str | None


def _record(run: Run, environment: Environment) -> Record:
    first, layers, speed = next(iter(run.findings), None), run.layers, run.speed
    return Record(
        machine=machine_name(environment),
        started=environment.started,
        model=run.model.name if run.model else None,
        engine=run.engine,
        strategy=run.strategy,
        device=run.device,
        dtype=run.dtype,
        mode=run.mode,
        verdict=run.verdict,
        simulated=run.simulated,
        virtual_gpu=is_virtual(run, environment),
        fault=run.fault,
        coverage=run.coverage,
        unchecked=" ".join(undecided(run)) or None,
        errors=len(run.errors),
        warnings=len(run.findings) - len(run.errors),
        kind=first.kind if first else None,
        site=first.site if first else None,
        layer=first.layer if first else None,
        position=first.position if first else None,
        op=first.op if first else None,
        message=first.message if first else run.reason,
        own_error=finite(layers.own_error) if layers else None,
        logit_drift=peak(run, layers.logit_drift) if layers else None,
        kl_divergence=peak(run, layers.kl_divergence) if layers else None,
        top_token_agreement=finite(layers.top_token_agreement) if layers else None,
        speed_valid=speed.valid if speed else None,
        prefill_tok_s=finite(speed.prefill_tok_s) if speed else None,
        decode_tok_s=finite(speed.decode_tok_s) if speed else None,
        prefill_ceiling_tok_s=finite(speed.prefill_ceiling_tok_s) if speed else None,
        decode_ceiling_tok_s=finite(speed.decode_ceiling_tok_s) if speed else None,
        prompt_tokens=run.prompt_tokens,
        tokens=run.tokens,
        seed=run.seed,
        text=run.generations[0].text if run.generations else None,
        seconds=finite(run.seconds),
        device_name=run.device_name,
        driver=run.driver,
        torch=environment.torch,
        os=environment.os,
    )


def _records(results: Iterable[Results]) -> list[dict[str, object]]:
    return [vars(_record(run, each.environment)) for each in results for run in each.runs]


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, quoted or not, unless an apostrophe leads it."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def to_csv(results: Iterable[Results]) -> str:
    file = io.StringIO()
    csv.writer(file).writerow(field.name for field in dataclasses.fields(Record))
    # Unquoted, a semicolon in a text would start a cell where that is the separator.
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(_cell, record.values()) for record in _records(results)
    )
    return file.getvalue()


def to_dataframe(results: Iterable[Results]) -> "pandas.DataFrame":
    import pandas

    kinds: dict[object, str] = {
        int | None: "Int64",
        float | None: "float64",
        bool | None: "boolean",
        int: "int64",
        bool: "bool",
    }
    fields = dataclasses.fields(Record)
    # As objects at first: Arrow's strings refuse a lone surrogate, and floats would round a large seed.
    frame = pandas.DataFrame(_records(results), columns=[field.name for field in fields], dtype=object)
    return frame.astype({field.name: kinds[field.type] for field in fields if field.type in kinds})
