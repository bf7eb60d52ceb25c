"""The result types. Their fields are the keys of `results.json`, which docs/results.md describes.

A new field needs a default, and `upgrades.py` moves the contents of a dropped field into others, so that
stored results still open. A field that changes its meaning needs a new `SCHEMA_VERSION` and a migration.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from harness.core.codes import Code, Reason
from harness.core.dtypes import FORMATS
from harness.core.text import first_few

SCHEMA_VERSION = 1

ANOTHER_RUN = "another run"

Verdict = Literal["pass", "fail", "crash", "timeout", "unsupported", "unavailable"]
FAILING: tuple[Verdict, ...] = ("fail", "crash", "timeout")
Severity = Literal["error", "warning"]
Status = Literal["pass", "fail", "unsupported", "unchecked"]
OpStatus = Literal["right", "wrong", "unsupported", "fallback", "unchecked"]
Kind = Literal[
    "mismatch",
    "precision",
    "non_finite",
    "overflow",
    "nondeterministic",
    "invalid_token",
    "suspiciously_fast",
    "unsupported_op",
    "build_error",
    "crash",
    "timeout",
    "regression",
]
Setting = bool | int | str | None
Series = tuple[float | None, ...]
"""None stands for a value that was not finite or was not checked."""


@dataclass(frozen=True)
class Finding:
    """One problem. Only an `error` fails a run."""

    kind: Kind
    severity: Severity
    message: str
    layer: int | None = None
    site: str | None = None
    position: int | None = None
    op: str | None = None
    repro: str | None = None
    check: str | None = None
    phase: str | None = None
    own_error: float | None = None
    files: tuple[str, ...] = ()
    code: Code | None = None
    known_bug: str | None = None
    location: str | None = None
    element: int | None = None
    expected: float | None = None
    tolerance: float | None = None
    probe: str | None = None
    dtype: str | None = None
    """With `probe`, the row of the run's `ops` that this belongs to."""
    other_sites: tuple[str, ...] = ()
    """Where else the same cause struck, in order."""
    step: int | None = None
    """The training step, from 1."""
    process: str | None = None
    """The child process of a watched program in which it happened."""
    test: str | None = None
    """The pytest test that was running."""
    in_cache: bool = False
    """Whether the op wrote to a language model's cache."""
    fix: str | None = None
    """Python code that removes the cause. It was run to confirm that."""


@dataclass(frozen=True)
class Speed:
    prefill_tok_s: float | None
    decode_tok_s: float | None
    valid: bool
    invalid_because: str | None = None
    prefill_range: tuple[float, ...] | None = None
    decode_range: tuple[float, ...] | None = None
    prefill_ceiling_tok_s: float | None = None
    decode_ceiling_tok_s: float | None = None
    prefill_tokens: int | None = None
    decode_tokens: int | None = None
    repeats: int | None = None
    prefill_unsynchronised_tok_s: float | None = None
    decode_unsynchronised_tok_s: float | None = None
    full: bool = False
    """Whether the ranges and the ceilings also cover the further timings of `--full`."""
    other_load: float | None = None
    """How many cores other programs kept busy meanwhile."""
    kernel_seconds: float | None = None
    reference_seconds: float | None = None
    """For `check_kernel`: the time of one call on the example's sizes."""


@dataclass(frozen=True)
class Layer:
    """Each series holds the worst value in each bucket of positions."""

    own_error: Series
    state_own_error: Series
    drift: Series
    state_drift: Series


@dataclass(frozen=True)
class Site:
    name: str
    own_error: float | None
    largest_value: float | None
    layer: int | None = None
    """Only for a model that is not RWKV. There, the name says it."""


@dataclass(frozen=True)
class Module:
    """The ops that an `nn.Module` ran itself, and not through its children."""

    name: str
    type: str
    calls: int
    """Op calls, checked or not."""
    own_error: float | None
    """None if no call was measured, or a result was wrong beyond measure."""
    largest_value: float | None
    """Among its results in `dtype`, without masks. After an overflow, the value that did not fit."""
    dtype: str | None
    """The dtype with the smallest range among its results."""
    wrong_calls: int = 0
    unchecked_calls: int = 0
    drift: float | None = None
    """Of its output, against the model in fp64. None if that was not measured, or not finite."""
    quantising_error: float | None = None
    """For a quantised module: the relative error of its output, against the original's on the same input."""

    @property
    def headroom(self) -> float | None:
        """How many times its largest value fits into its dtype. Below 1, it overflowed."""
        if not self.largest_value or self.dtype not in FORMATS:
            return None
        return FORMATS[self.dtype].largest / self.largest_value


@dataclass(frozen=True)
class LayerReport:
    positions: int
    positions_per_bucket: int
    steps_judged: int
    steps_not_judged: int
    own_error: float | None
    own_error_site: str | None
    own_error_limit: float
    untraced_drift_ratio: float | None
    repeat_identical: bool
    top_token_agreement: float
    logit_drift: Series
    kl_divergence: Series
    layers: tuple[Layer, ...]
    sites: tuple[Site, ...]
    logits_omitted: bool = False
    """Whether the engine gave no logits at some positions."""
    untraced_positions: int | None = None
    """How many of the first positions the untraced runs covered, if not all."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 0.9
    repetition_penalty: float = 1.1


@dataclass(frozen=True)
class Generation:
    sampling: Sampling | None
    """None for greedy generation."""
    tokens: tuple[int, ...]
    text: str | None
    invalid_token: int | None
    plausible: bool | None
    pieces: tuple[str, ...] = ()
    """Each token's part of `text`."""
    bad: tuple[int, ...] = ()
    """The indices of the tokens that the reference rules out, given the tokens before them."""
    reference_tokens: tuple[int, ...] = ()
    """For greedy generation, what the reference writes from the same prompt. It may stop sooner."""
    reference_text: str | None = None


@dataclass(frozen=True)
class Quantisation:
    """What quantising costs by itself: the reference on quantised weights, against the original ones."""

    logit_drift: float | None
    kl_divergence: float | None
    top_token_agreement: float
    error_share: float | None = None
    """The logits' error as a share of their standard deviation. Above a half, the output is ruined."""


@dataclass(frozen=True)
class OpResult:
    op: str
    dtype: str
    status: OpStatus
    cases: int
    detail: str | None = None
    known_bug: str | None = None
    """Given only if known bugs explain every wrong result."""
    reason: Reason | None = None
    """Why `watch` did not check these calls. `detail` says it in words."""
    site: str | None = None
    location: str | None = None
    """For a Triton kernel or a write from outside ATen: the module, and the file and line."""


@dataclass(frozen=True)
class Distances:
    """How far apart two runs' results are, relative to their size."""

    calls: int
    """In run A, without views."""
    calls_per_bucket: int
    along_the_run: Series
    """The largest in each bucket."""
    marked_call: int | None
    """Where the runs part. With rounding only, where their difference grew most."""
    modules: tuple[str, ...]
    by_module: Series
    """At each module's call that is nearest to the marked one."""
    marked_module: str | None


@dataclass(frozen=True)
class Diff:
    run_a: str
    run_b: str
    is_identical: bool
    """Whether all values that were compared before any finding are equal, bit for bit."""
    cut_off: tuple[str, ...] = ()
    """A sentence for each log that ends early."""
    distances: Distances | None = None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: str
    layers: int
    width: int
    vocab: int
    parameters: int
    fingerprint: str
    preset: bool
    architecture: str | None = None
    """For a GGUF file, its architecture. For another model that is not RWKV, the class in transformers."""


@dataclass(frozen=True)
class Run:
    """One model, or the op probes, on one device in one dtype."""

    engine: str
    device: str
    dtype: str
    mode: str
    verdict: Verdict
    """Decided by `with_verdict` alone."""
    findings: tuple[Finding, ...] = ()
    speed: Speed | None = None
    model: ModelInfo | None = None
    reason: str | None = None
    checks: dict[str, Status] = field(default_factory=dict)
    device_name: str | None = None
    driver: str | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    """The backend's switches, such as `allow_tf32`."""
    fault: str | None = None
    seed: int | None = None
    prompt: str | None = None
    prompt_tokens: int | None = None
    tokens: int | None = None
    layers: LayerReport | None = None
    generations: tuple[Generation, ...] = ()
    log: str | None = None
    seconds: float | None = None
    platform: str | None = None
    device_type: str | None = None
    simulated: bool = False
    ops: tuple[OpResult, ...] = ()
    truth: str = "NumPy fp64"
    strategy: str | None = None
    coverage: str | None = None
    """For people: what was checked, if the engine does not record every step."""
    notes: tuple[str, ...] = ()
    """What is no finding, but a user may not expect, such as the habits of an outside engine."""
    quantisation: Quantisation | None = None
    probe_depth: str | None = None
    strict: bool | None = None
    probed_rows: int | None = None
    """How many pairs of op and dtype were selected, if not all."""
    trace: str | None = None
    script: str | None = None
    graph_calls_checked: int | None = None
    simulated_as: str | None = None
    modules: tuple[Module, ...] = ()
    not_followed: tuple[str, ...] = ()
    """The child processes of a watched program whose ops may not have been checked, each with the reason."""
    sampling: str | None = None
    logits_shown: int | None = None
    """A stored night keeps these two in place of the generations and series that it drops."""
    shard: str | None = None
    """Which part of the ops was probed, as in 1/4."""
    diff: Diff | None = None
    original: str | None = None
    """The model that this one was compared with."""

    @property
    def is_diff(self) -> bool:
        """A nightly's run of a script has a `diff` too, beside its own checks."""
        return self.truth == ANOTHER_RUN

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def failed(self) -> bool:
        """A nightly may add an error to a run with another verdict."""
        return self.verdict in FAILING or bool(self.errors)

    @property
    def checks_left_out(self) -> list[str]:
        return [name for name, status in self.checks.items() if status not in ("pass", "fail")]

    @property
    def calls_left_out(self) -> int:
        """The op calls that `watch` saw and could not check."""
        return sum(result.cases for result in self.ops if result.status == "unchecked")

    @property
    def sample(self) -> str | None:
        """Says what share of the op calls was checked, if `watch` had a time budget and left some out."""
        if not any(result.reason == "not_sampled" for result in self.ops):
            return None
        calls = sum(result.cases for result in self.ops)
        checked = calls - self.calls_left_out
        # Rounded down, so that it never says 100%.
        share = f"{1000 * checked // calls / 10:g}%" if 1000 * checked >= calls else "under 0.1%"
        return f"Only a sample was checked: {checked:,} of {calls:,} op calls ({share})."

    @property
    def outside_work(self) -> list[str]:
        """A sentence for each Triton kernel and each line with an outside write. Most calls first."""
        groups: dict[tuple[str, str | None, str | None], list[OpResult]] = {}
        for row in self.ops:
            if row.site or row.location:
                groups.setdefault((row.op, row.location, row.detail), []).append(row)
        lines = []
        for (op, location, detail), rows in groups.items():
            calls, sites = sum(x.cases for x in rows), list(dict.fromkeys(x.site for x in rows if x.site))
            near = "near" if rows[0].reason == "outside_write" else "at"
            parts = (
                f"{op} × {calls:,}",
                location and f"{near} {location}",
                f"in {first_few(sites)}" * bool(sites),
            )
            lines.append((calls, f"Not checked: {', '.join(filter(None, parts))}, because {detail}."))
        return [line for _, line in sorted(lines, key=lambda pair: -pair[0])]

    @property
    def partly_checked(self) -> bool:
        """No error was found, but something was left out. This is never shown as a plain pass."""
        return self.verdict == "pass" and any((self.checks_left_out, self.calls_left_out, self.not_followed))

    def with_changed(self, finding: Finding, **changes: Any) -> "Run":
        findings = (replace(other, **changes) if other == finding else other for other in self.findings)
        return replace(self, findings=tuple(findings))

    def with_paths(self, new_path: Callable[[str], str]) -> "Run":
        """Applies `new_path` to the path of the log, and of each finding's repro and files."""
        findings = (
            replace(x, repro=x.repro and new_path(x.repro), files=tuple(map(new_path, x.files)))
            for x in self.findings
        )
        return replace(self, log=self.log and new_path(self.log), findings=tuple(findings))


@dataclass(frozen=True)
class Environment:
    crosscheck: str | None = None
    torch: str | None = None
    numpy: str | None = None
    python: str | None = None
    os: str | None = None
    chip: str | None = None
    chip_arch: str | None = None
    process_arch: str | None = None
    rosetta: bool | None = None
    cpu_count: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    started: str | None = None
    pyopencl: str | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions of outside engines."""
    machine: str | None = None
    """The name that its owner gave this machine. Reports and the history tell machines apart by it."""
    virtual_gpu: bool = False

    @property
    def versions(self) -> dict[str, str]:
        """Of every library that the runs used, by name."""
        known = {"torch": self.torch, "pyopencl": self.pyopencl, **self.libraries}
        return {name: version for name, version in known.items() if version}


@dataclass(frozen=True)
class Device:
    device: str
    available: bool
    name: str | None = None
    driver: str | None = None
    reason: str | None = None
    index: int | None = None
    platform: str | None = None
    type: str | None = None
    extensions: tuple[str, ...] = ()
    simulated: bool = False
    engine: str | None = None
    """Only if its name does not say which engine it belongs to."""


@dataclass(frozen=True)
class Results:
    schema_version: int
    environment: Environment
    runs: tuple[Run, ...]
    complete: bool = True
    absent_devices: tuple[Device, ...] = ()
