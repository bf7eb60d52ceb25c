"""A configuration's error and speed over the nights."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from harness.core import Series, peak
from harness.history import Point, Track
from reports.files.canvas import BAD, GRID, SERIES, canvas, log_axis, logs

_NIGHTS_DRAWN = 400
_MOST_MARKED = 40
"""With more nights than this, a mark for each would be a smear."""


def trends(track: Track, dates: Sequence[str]) -> dict[str, Markup | None]:
    """Speeds that were not valid are left out."""
    points = track.points[-_NIGHTS_DRAWN:]
    reports = [point.run.layers for point in points]
    speeds = [speed if (speed := point.run.speed) and speed.valid else None for point in points]
    drifts = tuple(
        peak(point.run, each.logit_drift) if (each := point.run.layers) else None for point in points
    )
    limit = next((each.own_error_limit for each in reports if each), None)
    charts: dict[str, tuple[list[Series], float | None]] = {
        "Own error": ([tuple(each.own_error if each else None for each in reports)], limit),
        "Drift of the logits": ([drifts], None),
        "Tokens a second: ● decode, ■ prefill": (
            [
                tuple(each.decode_tok_s if each else None for each in speeds),
                tuple(each.prefill_tok_s if each else None for each in speeds),
            ],
            None,
        ),
    }
    return {
        title: _chart(title, points, lines, limit, dates)
        for title, (lines, limit) in charts.items()
        if any(value for line in lines for value in line)
    }


def _chart(
    title: str, points: Sequence[Point], lines: Sequence[Series], limit: float | None, dates: Sequence[str]
) -> Markup | None:
    nights = [point.night for point in points]
    with canvas(f"{title}, by night", height=1.9, left=0.5) as drawn:
        axes = drawn.axes
        low, high = log_axis(axes, "y", [each for line in (*lines, (limit,)) for each in logs(line)])
        changes = [point.night for point in points if point.changed]
        if len(changes) <= _MOST_MARKED:
            ends = [low, high, math.nan] * len(changes)
            axes.plot([night for night in changes for _ in range(3)], ends, color=GRID, linewidth=2.5)
        every = math.ceil(len(nights) / _MOST_MARKED)
        for line, marker, colour in zip(lines, "os", SERIES, strict=False):
            axes.plot(nights, logs(line), marker=marker, markevery=every, color=colour, markersize=3.5)
        if limit:
            axes.axhline(logs([limit])[0], color=BAD, linestyle="--", linewidth=1)
        if failed := [point.night for point in points if point.state in ("fail", "gone")]:
            axes.plot(failed, [high] * len(failed), "x", color=BAD, markersize=6, clip_on=False)
        first, last = nights[0], nights[-1]
        ends_named = sorted({first, last})
        axes.set_xticks(ends_named, [dates[each] for each in ends_named])
        if first != last:
            for text, side in zip(axes.get_xticklabels(), ("left", "right"), strict=True):
                text.set(horizontalalignment=side)
        axes.set_xlim(first - 0.3, last + 0.3)
    return drawn.svg
