"""One matplotlib axes as inline SVG. It uses the page's colours, so that it follows dark mode."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

INK, GRID, BAD, PAPER = "#010101", "#020202", "#030303", "#040404"
SERIES = tuple(f"#0505{index:02x}" for index in range(8))
"""Placeholders, which are replaced by CSS variables."""
_VARIABLES = {INK: "ink", GRID: "line", BAD: "bad", PAPER: "card"}
_VARIABLES |= {colour: f"s{index}" for index, colour in enumerate(SERIES)}
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", "<": "◀", ">": "▶"}
"""Matplotlib's name, and the character for the legend."""

_WIDTH = 4.3
"""Inches. At a phone's width, the text then has about the page's size."""
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "crosscheck",
    "font.size": 9.5,
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": GRID,
    "xtick.color": INK,
    "ytick.color": INK,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "hatch.linewidth": 0.7,
}
_MOST_TICKS = 5


@dataclass
class Canvas:
    axes: Axes
    svg: Markup | None = None
    """Set when the block ends."""


@contextlib.contextmanager
def canvas(description: str, height: float = 2.2, left: float = 0.68) -> Iterator[Canvas]:
    """`description` is for screen readers. The user's matplotlibrc is ignored."""
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _SETTINGS), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(_WIDTH, height), frameon=False)
        box = (left / _WIDTH, 0.45 / height, 1 - (left + 0.2) / _WIDTH, 1 - 0.55 / height)
        drawn = Canvas(figure.add_axes(box, facecolor="none"))
        yield drawn
        # To place the labels itself, matplotlib measures every tick, which takes a third of its time.
        drawn.axes.xaxis.set_label_coords(0.5, -0.25 / (height - 0.55))
        drawn.axes.yaxis.set_label_coords(-(left - 0.16) / (_WIDTH - left - 0.2), 0.5)
        file = io.StringIO()
        FigureCanvasSVG(figure).print_svg(file, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    drawn.svg = _inline(file.getvalue(), description)


def _inline(svg: str, description: str) -> Markup:
    body = svg[svg.index(">", svg.index("<svg")) + 1 :]
    box = re.search(r'viewBox="[^"]*"', svg)
    assert box
    body = re.sub(r"<style.*?</style>", "", body, flags=re.S)
    body = re.sub(r'<g id="struck[^"]*"', '<g class="struck"', body)
    body = re.sub(r'<(g|image)([^>]*?) id="[^"]*"', r"<\1\2", body)
    body = re.sub(r"font-family: [^;\"]*;? ?", "", body)
    body = re.sub(r"(?<=: )#0[1-5]0[1-5]0[0-7]", lambda match: f"var(--{_VARIABLES[match[0]]})", body)
    # Only the numbers of paths, which are most of the bytes. A tenth of a point is below a pixel.
    body = re.sub(r' d="[^"]*"', lambda match: re.sub(r"(\.\d)\d+", r"\1", match[0]), body)
    opening = Markup('<svg role="img" aria-label="{}" {}>').format(description, Markup(box[0]))
    return opening + Markup(re.sub(r"\s*\n\s*", " ", body))


def logs(values: Iterable[float | None]) -> list[float]:
    """A value with no logarithm becomes NaN, which leaves a gap in a line."""
    return [math.log10(value) if value and 0 < value < math.inf else math.nan for value in values]


def log_axis(axes: Axes, name: str, logarithms: Iterable[float], suffix: str = "") -> tuple[float, float]:
    """Scales an axis that holds logarithms, and gives its ends. Matplotlib's own log scale is far slower."""
    known = [value for value in logarithms if not math.isnan(value)] or [0.0]
    low, high = min(known), max(known)
    margin = max(0.08 * (high - low), 0.35 - (high - low) / 2)
    low, high = low - margin, high + margin
    if high - low < 1.7:
        powers = range(math.floor(low), math.ceil(high) + 1)
        ticks = [power + math.log10(digit) for power in powers for digit in (1, 2, 5)]
    else:
        step = math.ceil((high - low) / _MOST_TICKS)
        ticks = list(range(math.floor(low / step) * step, math.ceil(high) + 1, step))
    ticks = [tick for tick in ticks if low <= tick <= high]
    getattr(axes, f"{name}axis").set_ticks(ticks, [_tick_label(tick) + suffix for tick in ticks])
    getattr(axes, f"set_{name}lim")(low, high)
    axes.grid(axis="x" if name == "x" else "y", linewidth=0.6)
    return low, high


def _tick_label(logarithm: float) -> str:
    power = math.floor(logarithm + 1e-9)
    digit = round(10 ** (logarithm - power))
    if 3 <= power < 9:
        return f"{digit * 10 ** (power % 3)}{'kM'[power // 3 - 1]}"
    return f"{digit * 10.0**power:g}" if -2 <= power < 3 else f"{digit}e{power}"


def whole_ticks(count: int) -> Sequence[int]:
    """Round numbers from 0 to below `count`."""
    ticks = MaxNLocator(_MOST_TICKS, integer=True).tick_values(0, max(1, count - 1))
    return [int(tick) for tick in ticks if 0 <= tick < max(1, count)]
