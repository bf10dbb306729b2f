"""A chart as inline SVG. Titles and legends are the page's, in HTML."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from commtune.results.findings import Chart, Series
from commtune.results.report.text import Look, is_crowded, looks, number
from commtune.units import format_size

WIDTH, HEIGHT = 6.0, 3.3  # inches
MAX_TICKS = 7
MAX_MARKERS = 40
INK, FAINT, MARK = "#4a5361", "#e6e9ee", "#6b7280"

_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text, which also keeps the file small
    "svg.hashsalt": "commtune",
    "text.parse_math": False,  # a $ in a name is no formula
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#c4cad3",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "xtick.color": "#c4cad3",
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "ytick.left": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 3.5,
}


def draw(chart: Chart, stamp: str = "", earlier: Sequence[Series] = ()) -> str:
    """`stamp` is written across the chart, so that a screenshot keeps it. `earlier` is dashed."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a user's own style may ask for LaTeX
        matplotlib.rcParams.update(_STYLE)
        warnings.simplefilter("ignore")  # such as glyphs that only the browser has
        axes = _bars(chart) if chart.style == "bars" else _curves(chart, earlier)
        look: Any = {"size": 30, "weight": "bold", "color": "#b45309", "alpha": 0.1}
        axes.text(0.5, 0.5, stamp, transform=axes.transAxes, ha="center", va="center", **look)
        svg = io.StringIO()
        figure: Any = axes.figure
        figure.savefig(svg, format="svg", transparent=True)
    found = re.search(r'(viewBox="[^"]*").*?</defs>(.*)', svg.getvalue(), re.DOTALL)
    assert found
    body = re.sub(r'<g id="series-(\d+)"', r'<g class="series s\1"', found[2])
    # Ids would repeat across charts, and the font is the page's. Drawn text has no bare `<`.
    body = re.sub(r'(<g) id="[^"]*"|(<text [^>]*?)font-family: [^;"]*;?', r"\1\2", body)
    body = re.sub(r"\n +<", "\n<", body)
    return f'<svg role="img" {found[1]}>{body}'


def _axes(width: float, height: float, left: float, top: float) -> Axes:
    """Margins are given in inches, as fitting them to the text would double the time."""
    bottom = 0.5
    box = (left / width, bottom / height, 1 - (left + 0.3) / width, 1 - (bottom + top) / height)
    return Figure(figsize=(width, height)).add_axes(box)


def _curves(chart: Chart, earlier: Sequence[Series]) -> Axes:
    size = (2 * WIDTH, 1.6 * HEIGHT) if is_crowded(chart) else (WIDTH, HEIGHT)
    axes = _axes(*size, left=0.68, top=0.5 if chart.bytes_per_token else 0.12)
    look = looks([*chart.series, *earlier])
    for series in earlier:
        axes.plot(series.x, series.y, ls=(0, (3, 2)), lw=1.3, **_pen(look[series.name]))
    width = 1.8 if len(chart.series) <= 4 else 1.2
    for series in chart.series:
        pen, colour = _pen(look[series.name]), look[series.name].colour
        joined = chart.style == "lines" and len(series.x) > 1
        if joined:
            marker = "o" if len(series.x) <= MAX_MARKERS else ""
            dashes = ":" if look[series.name].hollow else "-"
            axes.plot(series.x, series.y, marker=marker, ls=dashes, lw=width, **pen)
        else:  # a larger baseline stays in sight under a point that equals it
            axes.plot(series.x, series.y, "o", ms=11 if series.baseline else 7, alpha=0.85, **pen)
        if series.low and joined and not chart.x_names:
            axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.18, lw=0)
        elif series.low:
            axes.vlines(series.x, series.low, series.high, color=colour, lw=1.2)
    _mark(axes, chart.x_marks, chart.y_marks, chart.series)
    _scale_x(axes, chart)
    _scale_y(axes, chart)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    return axes


def _pen(look: Look) -> dict[str, Any]:
    face = "white" if look.hollow else look.colour
    return {"color": look.colour, "mfc": face, "gid": f"series-{look.index}"}


def _bars(chart: Chart) -> Axes:
    """Bars lie on their side, to leave room for the names."""
    places = sorted({x for series in chart.series for x in series.x})
    names = [textwrap.fill(chart.x_text(x)[:90], 30) for x in places]
    longest = max((len(line) for name in names for line in name.splitlines()), default=0)
    height = 0.9 + len(places) * max(0.32, 0.16 * len(chart.series))
    axes = _axes(WIDTH, height, left=0.25 + 0.075 * longest, top=0.12)
    look = looks(chart.series)
    row = {x: index for index, x in enumerate(places)}
    thickness = 0.7 / max(len(chart.series), 1)
    for index, series in enumerate(chart.series):
        rows = [row[x] - 0.35 + thickness * (index + 0.5) for x in series.x]
        axes.barh(rows, series.y, thickness, color=look[series.name].colour)
        if series.low:
            axes.hlines(rows, series.low, series.high, color="#111827", lw=1)
    _mark(axes, chart.y_marks, {})
    axes.set_yticks(range(len(places)), names)
    axes.set(xlabel=chart.y_label, ylim=(len(places) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(lambda value, _: number(value))
    axes.grid(axis="x")
    return axes


def _mark(
    axes: Axes, upright: dict[str, float], level: dict[str, float], curves: Sequence[Series] = ()
) -> None:
    line: Any = {"color": MARK, "lw": 0.9, "ls": (0, (4, 3)), "zorder": 1}
    figure: Any = axes.figure
    beside = offset_copy(axes.get_xaxis_transform(), figure, x=-2, units="points")
    for x, label in _merged(upright).items():
        axes.axvline(x, **line)
        y, end = (0.02, "bottom") if _runs_high(curves, x) else (0.98, "top")
        axes.text(x, y, label, transform=beside, rotation=90, ha="right", va=end, size=8)
    above = offset_copy(axes.get_yaxis_transform(), figure, y=2, units="points")
    for index, (y, label) in enumerate(_merged(level).items()):
        axes.axhline(y, **line)
        axes.text(0.01 + 0.3 * (index % 3), y, label, transform=above, va="bottom", size=8)


def _runs_high(curves: Sequence[Series], at: float) -> bool:
    """Whether there is more room under the curves at this x than over them, on a log scale."""
    points = [(x, y) for curve in curves for x, y in zip(curve.x, curve.y, strict=True) if y > 0]
    if not points:
        return False
    nearest = min(abs(x - at) for x, _ in points)
    here = [y for x, y in points if abs(x - at) == nearest] or [0.0]
    return min(here) * max(here) > min(y for _, y in points) * max(y for _, y in points)


def _merged(marks: dict[str, float]) -> dict[float, str]:
    """Marks at one place share a label."""
    labels: dict[float, list[str]] = {}
    for label, place in marks.items():
        if math.isfinite(place):
            labels.setdefault(place, []).append(label)
    return {place: ", ".join(names) for place, names in sorted(labels.items())}


def _scale_x(axes: Axes, chart: Chart) -> None:
    if chart.x_names:
        every = math.ceil(sum(len(name) + 2 for name in chart.x_names) / 80)
        axes.set_xticks(range(0, len(chart.x_names), every), chart.x_names[::every])
        axes.set_xlim(-0.5, len(chart.x_names) - 0.5)
    elif chart.x_scale == "linear" or not axes.dataLim.x1 > 0:
        axes.xaxis.set_major_formatter(lambda value, _: number(value))
    elif chart.x_scale == "log":
        axes.set_xscale("log", nonpositive="mask")
        _label_log(axes.xaxis)
    else:
        axes.set_xscale("log", base=2, nonpositive="mask")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        low, high = axes.get_xlim()
        sizes = _powers_of_two(low, high)
        axes.set_xticks(sizes, [format_size(size) for size in sizes])
        if per_token := chart.bytes_per_token:
            top = axes.secondary_xaxis("top")
            top.xaxis.set_minor_locator(ticker.NullLocator())
            tokens = _powers_of_two(low / per_token, high / per_token)
            top.set_xticks([count * per_token for count in tokens], [f"{n:,}" for n in tokens])
            top.set_xlabel("Tokens a step")


def _scale_y(axes: Axes, chart: Chart) -> None:
    if chart.y_scale == "log" and axes.dataLim.y1 > 0:
        axes.set_yscale("log", nonpositive="mask")
        _label_log(axes.yaxis)
    else:
        axes.margins(y=0.1)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda value, _: number(value))
        if 0 <= axes.dataLim.y0 < axes.dataLim.y1 / 2:
            axes.set_ylim(bottom=0)
    axes.grid(axis="y")


def _label_log(axis: Any) -> None:
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    steps = (1.0,) if decades > 3 else (1.0, 2.0, 5.0)
    axis.set_major_locator(
        ticker.LogLocator(subs=steps) if decades > 0.8 else ticker.MaxNLocator(5, steps=[1, 2, 5])
    )
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: number(value))


def _powers_of_two(low: float, high: float) -> list[int]:
    exponents = range(max(math.ceil(math.log2(low)), 0), math.floor(math.log2(high)) + 1)
    step = math.ceil(len(exponents) / MAX_TICKS) or 1
    return [1 << exponent for exponent in exponents if exponent % step == 0]
