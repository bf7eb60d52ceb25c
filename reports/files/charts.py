"""The charts that compare the runs of one model: drift, fp16 headroom and speed."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from harness.core import NOT_FINITE, Run, Series, Site, Speed, has_non_finite, is_virtual, peak, printable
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
    broken: Sequence[int]
    """Where the value was not finite."""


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
    depth, state, time, room, tightest = [], [], [], [], []
    for style, row in enumerate(rows):
        report = row.run.layers
        assert report
        depth.append(_by_depth(style, row.run, [layer.drift for layer in report.layers]))
        state.append(_by_depth(style, row.run, [layer.state_drift for layer in report.layers]))
        positions = [index * report.positions_per_bucket for index in range(len(report.logit_drift))]
        time.append(_line(style, row.run, positions, report.logit_drift, _first_wild_bucket(row.run)))
        if largest := _largest_by_layer(row.run):
            headroom = {layer: _headroom(site) for layer, site in largest.items()}
            room.append(_line(style, row.run, list(headroom), tuple(headroom.values())))
            layer = min(headroom, key=lambda each: headroom[each] or 0)
            tightest.append((row, largest[layer], headroom[layer]))
    charts = {
        "By depth: activations": _chart("Drift of the activations by layer", depth, "layer"),
        "By depth: state": _chart("Drift of the state by layer", state, "layer"),
        "Over time: logits": _chart("Drift of the logits by token", time, "token"),
    }
    drawn = {title: svg for title, svg in charts.items() if svg}
    return Comparison(model, rows, drawn, _chart("fp16 headroom by layer", room, "layer", True), tightest)


def _first_wild_bucket(run: Run) -> int:
    """The position before which a gap is one that the engine did not show."""
    assert run.layers
    wild = (each.position or 0 for each in run.findings if each.kind in NOT_FINITE)
    first = min(wild, default=0) if run.coverage else 0
    return first - first % max(1, run.layers.positions_per_bucket)


def _line(style: int, run: Run, x: Sequence[int], y: Series, wild_from: int = 0) -> Line:
    missing = [at for at, value in zip(x, y, strict=True) if words.finite(value) is None]
    broken = [at for at in missing if at >= wild_from] if has_non_finite(run) else []
    kept = [(at, value) for at, value in zip(x, y, strict=True) if at not in missing or at in broken]
    return Line(style, [at for at, _ in kept], tuple(value for _, value in kept), broken or ())


def _by_depth(style: int, run: Run, layers: Sequence[Series]) -> Line:
    if run.coverage and all(value is None for series in layers for value in series):
        return Line(style, (), (), ())
    return _line(style, run, range(len(layers)), tuple(peak(run, series) for series in layers))


def _largest_by_layer(run: Run) -> dict[int, Site]:
    """Of the sites that fp16 has to hold. RWKV-5 and 6 also read their state out in fp32."""
    assert run.layers
    wide = _KEPT_IN_FP32 + (".att.wkv",) * bool(run.model and run.model.version.startswith(("5", "6")))
    layers: dict[int, list[Site]] = {}
    wild = has_non_finite(run)
    for site in (each for each in run.layers.sites if wild or each.largest_value is not None):
        if (match := re.match(r"blocks\.([0-9]{1,6})\.", site.name)) and not site.name.endswith(wide):
            layers.setdefault(int(match[1]), []).append(site)
    fitting = [(_headroom(site) or 0) >= 1 for sites in layers.values() for site in sites]
    # The wild values of a wrong backend would pass for an overflow, which is the dtype's fault.
    at_fault = not all(fitting) and run.errors and run.errors[0].kind != "overflow"
    if at_fault or all(site.largest_value is None for sites in layers.values() for site in sites):
        return {}
    return {layer: min(sites, key=lambda site: _headroom(site) or 0) for layer, sites in layers.items()}


def _headroom(site: Site) -> float | None:
    largest = words.finite(site.largest_value)
    return None if largest is None else FP16_LARGEST / max(largest, 1 / FP16_LARGEST)


def _chart(about: str, lines: Sequence[Line], across: str, headroom: bool = False) -> Markup | None:
    if not any(line.x for line in lines):
        return None
    with canvas(about) as drawn:
        axes = drawn.axes
        everything = [value for line in lines for value in logs(line.y)]
        low, high = log_axis(axes, "y", everything + [0.0] * headroom, "×" * headroom)
        if all(map(math.isnan, everything)) and not headroom:
            axes.set_yticks([])
            said = "not finite" if any(line.broken for line in lines) else "exactly zero"
            axes.text(0.5, 0.5, said, transform=axes.transAxes, ha="center")
        for line in lines:
            every = math.ceil(max(1, len(line.x)) / _MOST_MARKERS)
            # Each is smaller than the last, so that runs which agree do not hide each other.
            size = 3 + 3 * (1 - lines.index(line) / max(1, len(lines) - 1))
            style = {"marker": list(MARKERS)[line.style], "color": SERIES[line.style]}
            axes.plot(line.x, logs(line.y), markevery=every, markersize=size, **style)  # type: ignore[arg-type]
            if line.broken:
                edge = [low if headroom else high] * len(line.broken)
                axes.plot(line.broken, edge, "x", color=SERIES[line.style], markersize=6, clip_on=False)
        end = max(max(line.x, default=0) for line in lines)
        if headroom:
            axes.axhline(0, color=BAD, linestyle="--", linewidth=1)
            axes.annotate(
                "fp16 overflows", (end, 0), (0, 3), textcoords="offset points", ha="right", color=BAD
            )
        margin = max(0.2, 0.03 * end)
        axes.set(xlabel=across, ylabel="headroom" if headroom else "relative drift")
        axes.set(xticks=whole_ticks(end + 1), xlim=(-margin, end + margin))
    return drawn.svg


@dataclass(frozen=True)
class Timing:
    row: RunView
    speed: Speed
    rank: int | None
    unranked_because: str | None


def timings(rows: Sequence[RunView]) -> list[Timing]:
    """The valid ones, by decode speed. The others follow in the order in which they ran."""
    ranked, others = [], []
    for row in rows:
        if speed := row.run.speed:
            if not speed.valid:
                others.append(Timing(row, speed, None, f"not valid: {speed.invalid_because or 'unknown'}"))
            elif row.standing.tone == "bad":
                others.append(Timing(row, speed, None, "not ranked: the run failed another check"))
            elif is_virtual(row.run, row.environment):
                others.append(Timing(row, speed, None, "not ranked: the GPU is a virtual machine's"))
            elif row.run.simulated or row.run.fault or not words.finite(speed.decode_tok_s):
                others.append(Timing(row, speed, None, "not ranked: no measure of real hardware"))
            else:
                ranked.append((row, speed))
    ranked.sort(key=lambda each: -(each[1].decode_tok_s or 0))
    return [Timing(row, speed, rank, None) for rank, (row, speed) in enumerate(ranked, 1)] + others


def speed_chart(shown: Sequence[Timing], part: str) -> Markup | None:
    """`part` is prefill or decode. Only a ranked speed gets a solid mark."""
    rates = [getattr(each.speed, f"{part}_tok_s") for each in shown]
    ceilings = logs(getattr(each.speed, f"{part}_ceiling_tok_s") for each in shown)
    height = 0.6 + 0.42 * len(shown)
    with canvas(f"Speed of {part} against the device's ceiling", height, left=0.6) as drawn:
        axes = drawn.axes
        low, _ = log_axis(axes, "x", logs(rates) + ceilings)
        for index, (each, rate, at) in enumerate(zip(shown, rates, logs(rates), strict=True)):
            axes.text(low, index - 0.25, " " + printable(words.clipped(each.row.candidate, _LONGEST_LABEL)))
            struck = None if each.speed.valid else f"struck{index}"
            axes.text(low, index, words.rate(rate), ha="right", va="center", weight="bold", gid=struck)
            axes.plot([at, ceilings[index]], [index, index], color=GRID, linewidth=4, solid_capstyle="butt")
            mark = ("o", SERIES[0]) if each.rank else ("d", INK) if each.speed.valid else ("x", BAD)
            fill = "full" if each.rank else "none"
            axes.plot(at, index, mark[0], color=mark[1], markersize=7, markeredgewidth=1.6, fillstyle=fill)
        axes.plot(ceilings, range(len(shown)), "|", color=INK, markersize=10, markeredgewidth=2)
        axes.grid(False)
        axes.spines["left"].set_visible(False)
        axes.set(yticks=[], ylim=(len(shown) - 0.6, -0.65), xlabel="tokens a second")
    return drawn.svg
