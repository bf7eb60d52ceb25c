"""The charts that compare the runs of one model: drift, fp16 headroom and speed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from markupsafe import Markup

from harness.core import NOT_FINITE, Run, Series, Site, Speed, has_non_finite, peak, printable
from reports import words
from reports.files.canvas import BAD, GRID, INK, MARKERS, SERIES, canvas, log_axis, logs, whole_ticks
from reports.view import RunView

FP16_LARGEST = 65504.0

_KEPT_IN_FP32 = (".att.state", ".att.time_decay", ".att.decay", ".att.w0")
_MOST_MARKERS = 12
_LONGEST_LABEL = 34


@dataclass(frozen=True)
class Line:
    style: int
    x: Sequence[int]
    y: Series
    non_finite: Sequence[int]
    """The x of each value that was NaN or infinite."""


@dataclass(frozen=True)
class Comparison:
    model: str
    rows: Sequence[RunView]
    """In the order of the line styles."""
    drift: Mapping[str, Markup | None]
    headroom: Markup | None
    tightest: Sequence[tuple[RunView, Site, float | None]]


def compare(model: str, rows: Sequence[RunView]) -> Comparison:
    """Takes at most one run for each of the line styles."""
    depth, state, time, headrooms, tightest = [], [], [], [], []
    for style, row in enumerate(rows):
        report = row.run.layers
        assert report
        depth.append(_by_depth(style, row.run, [layer.drift for layer in report.layers]))
        state.append(_by_depth(style, row.run, [layer.state_drift for layer in report.layers]))
        positions = [index * report.positions_per_bucket for index in range(len(report.logit_drift))]
        time.append(_line(style, row.run, positions, report.logit_drift, _first_non_finite(row.run)))
        if largest := _largest_by_layer(row.run):
            headroom = {layer: _headroom(site) for layer, site in largest.items()}
            headrooms.append(_line(style, row.run, list(headroom), tuple(headroom.values())))
            layer = min(headroom, key=lambda layer: headroom[layer] or 0)
            tightest.append((row, largest[layer], headroom[layer]))
    charts = {
        "By depth: activations": _chart("Drift of the activations by layer", depth, "layer"),
        "By depth: state": _chart("Drift of the state by layer", state, "layer"),
        "Over time: logits": _chart("Drift of the logits by token", time, "token"),
    }
    drawn = {title: svg for title, svg in charts.items() if svg}
    headroom_chart = _chart("fp16 headroom by layer", headrooms, "layer", headroom=True)
    return Comparison(model, rows, drawn, headroom_chart, tightest)


def _first_non_finite(run: Run) -> int:
    """The start of the first bucket that may hold NaN or infinity. Earlier gaps were just not recorded."""
    assert run.layers
    positions = (finding.position or 0 for finding in run.findings if finding.kind in NOT_FINITE)
    first = min(positions, default=0) if run.coverage else 0
    return first - first % max(1, run.layers.positions_per_bucket)


def _line(style: int, run: Run, x: Sequence[int], y: Series, non_finite_from: int = 0) -> Line:
    missing = [at for at, value in zip(x, y, strict=True) if words.finite(value) is None]
    non_finite = [at for at in missing if at >= non_finite_from] if has_non_finite(run) else []
    kept = [(at, value) for at, value in zip(x, y, strict=True) if at not in missing or at in non_finite]
    return Line(style, [at for at, _ in kept], tuple(value for _, value in kept), non_finite or ())


def _by_depth(style: int, run: Run, layers: Sequence[Series]) -> Line:
    may_lack = run.coverage or (run.model and not words.is_rwkv(run))
    if may_lack and all(value is None for series in layers for value in series):
        return Line(style, (), (), ())
    return _line(style, run, range(len(layers)), tuple(peak(run, series) for series in layers))


def _sites_in_fp16(run: Run) -> list[tuple[int | None, Site]]:
    """Those that fp16 has to hold, with their layers. RWKV-5 and 6 also read their state out in fp32."""
    assert run.layers
    if run.model and not words.is_rwkv(run):
        in_16_bits = run.dtype in ("fp16", "bf16")
        kept = {module.name for module in run.modules if in_16_bits and module.dtype == "fp32"}
        return [(site.layer, site) for site in run.layers.sites if site.name not in kept]
    reads_in_fp32 = run.model and run.model.version.startswith(("5", "6"))
    in_fp32 = (*_KEPT_IN_FP32, ".att.wkv") if reads_in_fp32 else _KEPT_IN_FP32
    return [(words.layer_of(run, x.name), x) for x in run.layers.sites if not x.name.endswith(in_fp32)]


def _largest_by_layer(run: Run) -> dict[int, Site]:
    non_finite = has_non_finite(run)
    known = [(layer, site) for layer, site in _sites_in_fp16(run) if layer is not None]
    sites = sorted((x for x in known if non_finite or x[1].largest_value is not None), key=lambda x: x[0])
    # Huge values from a wrong backend would look like an overflow, which is caused by the dtype.
    wrong_backend = run.errors and run.errors[0].kind != "overflow"
    too_large = any((_headroom(site) or 0) < 1 for _, site in sites)
    if (wrong_backend and too_large) or all(site.largest_value is None for _, site in sites):
        return {}
    return {layer: min(group, key=lambda site: _headroom(site) or 0) for layer, group in words.grouped(sites)}


def _headroom(site: Site) -> float | None:
    largest = words.finite(site.largest_value)
    return None if largest is None else FP16_LARGEST / max(largest, 1 / FP16_LARGEST)


def _chart(title: str, lines: Sequence[Line], xlabel: str, headroom: bool = False) -> Markup | None:
    if not any(line.x for line in lines):
        return None
    with canvas(title) as drawn:
        axes = drawn.axes
        values = [value for line in lines for value in logs(line.y)]
        low, high = log_axis(axes, "y", [*values, 0.0], "×") if headroom else log_axis(axes, "y", values)
        if all(map(math.isnan, values)) and not headroom:
            axes.set_yticks([])
            note = "not finite" if any(line.non_finite for line in lines) else "exactly zero"
            axes.text(0.5, 0.5, note, transform=axes.transAxes, ha="center")
        for line in lines:
            every = math.ceil(max(1, len(line.x)) / _MOST_MARKERS)
            # Each is smaller than the last, so that runs which agree do not hide each other.
            size = 3 + 3 * (1 - lines.index(line) / max(1, len(lines) - 1))
            style = {"marker": list(MARKERS)[line.style], "color": SERIES[line.style]}
            axes.plot(line.x, logs(line.y), markevery=every, markersize=size, **style)  # type: ignore[arg-type]
            if line.non_finite:
                edge = [low if headroom else high] * len(line.non_finite)
                axes.plot(line.non_finite, edge, "x", color=SERIES[line.style], markersize=6, clip_on=False)
        end = max(max(line.x, default=0) for line in lines)
        if headroom:
            axes.axhline(0, color=BAD, linestyle="--", linewidth=1)
            axes.annotate("overflow", (end, 0), (0, 3), textcoords="offset points", ha="right", color=BAD)
        margin = max(0.2, 0.03 * end)
        axes.set(xlabel=xlabel, ylabel="headroom" if headroom else "relative drift")
        axes.set(xticks=whole_ticks(end + 1), xlim=(-margin, end + margin))
    return drawn.svg


@dataclass(frozen=True)
class Timing:
    row: RunView
    speed: Speed
    rank: int | None
    unranked_because: str | None


def timings(rows: Sequence[RunView]) -> list[Timing]:
    """The ranked ones, by decode speed. The others follow in the order in which they ran."""
    timed = [Timing(row, speed, None, _why_unranked(row, speed)) for row in rows if (speed := row.run.speed)]
    ranked = [timing for timing in timed if not timing.unranked_because]
    ranked.sort(key=lambda timing: -(timing.speed.decode_tok_s or 0))
    others = [timing for timing in timed if timing.unranked_because]
    return [replace(timing, rank=rank) for rank, timing in enumerate(ranked, 1)] + others


def _why_unranked(row: RunView, speed: Speed) -> str | None:
    if not speed.valid:
        return f"not valid: {speed.invalid_because or 'unknown'}"
    if row.run.failed:
        return "not ranked: the run failed another check"
    if row.conditions:
        return row.qualified("not ranked")
    return None if words.finite(speed.decode_tok_s) else "not ranked: decode was not timed"


def speed_chart(shown: Sequence[Timing], phase: str) -> Markup | None:
    """`phase` is prefill or decode. Only a ranked speed gets a solid mark."""
    rates = [getattr(timing.speed, f"{phase}_tok_s") for timing in shown]
    ceilings = logs(getattr(timing.speed, f"{phase}_ceiling_tok_s") for timing in shown)
    height = 0.6 + 0.42 * len(shown)
    with canvas(f"Speed of {phase} against the device's ceiling", height, left=0.6) as drawn:
        axes = drawn.axes
        low, _ = log_axis(axes, "x", logs(rates) + ceilings)
        for index, (timing, rate, at) in enumerate(zip(shown, rates, logs(rates), strict=True)):
            axes.text(low, index - 0.25, " " + printable(words.clipped(timing.row.candidate, _LONGEST_LABEL)))
            struck = None if timing.speed.valid else f"struck{index}"
            axes.text(low, index, words.rate(rate), ha="right", va="center", weight="bold", gid=struck)
            axes.plot([at, ceilings[index]], [index, index], color=GRID, linewidth=4, solid_capstyle="butt")
            unranked = ("d", INK, "none") if timing.speed.valid else ("x", BAD, "none")
            marker, colour, fill = ("o", SERIES[0], "full") if timing.rank else unranked
            axes.plot(at, index, marker, color=colour, markersize=7, markeredgewidth=1.6, fillstyle=fill)
        axes.plot(ceilings, range(len(shown)), "|", color=INK, markersize=10, markeredgewidth=2)
        axes.grid(False)
        axes.spines["left"].set_visible(False)
        axes.set(yticks=[], ylim=(len(shown) - 0.6, -0.65), xlabel="tokens per second")
    return drawn.svg
