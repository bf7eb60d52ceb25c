"""The result types. Their fields are the keys of `results.json`, which docs/results.md describes.

A new field needs a default, so that stored results still open. Any other change needs a new
`SCHEMA_VERSION` and a migration.
"""

from dataclasses import dataclass, field
from typing import Literal

SCHEMA_VERSION = 1

SOME_LOGITS = "Logits were compared at"
"""How a run's coverage says that the engine left some positions out. Readers of stored results rely on it."""

Verdict = Literal["pass", "fail", "crash", "timeout", "unsupported", "unavailable"]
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
"""None stands for a value that was not finite or could not be judged."""


@dataclass(frozen=True)
class Finding:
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
    symptom: str | None = None
    known_bug: str | None = None
    location: str | None = None
    element: int | None = None
    expected: float | None = None
    tolerance: float | None = None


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
    """Each token's share of `text`."""
    bad: tuple[int, ...] = ()
    """The indices of the tokens that the reference rules out, given the tokens before them."""
    reference_tokens: tuple[int, ...] = ()
    """For greedy generation, what the reference writes from the same prompt. It may stop sooner."""
    reference_text: str | None = None


@dataclass(frozen=True)
class Quantisation:
    """What quantising costs by itself: the reference on the quantised weights, against the true one."""

    logit_drift: float | None
    kl_divergence: float | None
    top_token_agreement: float


@dataclass(frozen=True)
class OpResult:
    op: str
    dtype: str
    status: OpStatus
    cases: int
    detail: str | None = None
    known_bug: str | None = None
    """Given only if known bugs explain all that was wrong."""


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


@dataclass(frozen=True)
class Run:
    engine: str
    device: str
    dtype: str
    mode: str
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    speed: Speed | None = None
    model: ModelInfo | None = None
    reason: str | None = None
    checks: dict[str, Status] = field(default_factory=dict)
    device_name: str | None = None
    driver: str | None = None
    flags: dict[str, Setting] = field(default_factory=dict)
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
    """How coarse the verdict is, where the engine does not show every step."""
    notes: tuple[str, ...] = ()
    """What an outside engine does that its user may not expect."""
    quantisation: Quantisation | None = None

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")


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


@dataclass(frozen=True)
class Results:
    schema_version: int
    environment: Environment
    runs: tuple[Run, ...]
    complete: bool = True
    absent_devices: tuple[Device, ...] = ()
