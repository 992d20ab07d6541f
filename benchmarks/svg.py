# SPDX-License-Identifier: GPL-2.0-or-later
"""Two kinds of chart on logarithmic axes, as SVG. The same figures give the same bytes.

There is no background, and every colour is a mid-tone that shows on white and on black.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

_WIDTH, _ROW = 7.1, 0.21  # inches
_INK = "#747c87"
_GOOD, _BAD = "#2f7fd8", "#d9661f"
_COLOURS = (_GOOD, _BAD, "#23996a", "#a869d6", "#c95685")
# Lines differ without their colours too.
_DASHES = ((), (4, 1.5), (1, 1.5), (5, 1.5, 1, 1.5), (2, 2))
_STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "specvm",  # else ids are random
    "grid.alpha": 0.25,
    **dict.fromkeys(("text.color", "axes.labelcolor", "grid.color"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), _INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}
# "default" undoes the user's matplotlibrc.
_in_our_style = style.context(["default", _STYLE])


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    is_loss: bool


def _axes(title: str, height: float, left: float, right: float, bottom: float) -> Axes:
    """The margins, in inches, are fixed: fitted ones would depend on the machine's fonts."""
    figure = Figure((_WIDTH, height))
    figure.text(0.005, 1 - 0.17 / height, title, weight="bold")
    figure.subplots_adjust(left / _WIDTH, bottom / height, 1 - right / _WIDTH, 1 - 0.35 / height)
    axes = figure.subplots()
    axes.tick_params(which="both", length=0)
    return axes


def _rule(axis: Axis, values: Sequence[float]) -> None:
    steps = (1,) if max(values) / min(values) > 200 else (1, 2, 5)
    axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=20))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_locator(ticker.NullLocator())
    axis.grid(visible=True)


def _svg(axes: Axes, title: str) -> str:
    text = io.StringIO()
    metadata = {"Title": title, "Date": None, "Creator": None}
    axes.figure.figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


@_in_our_style
def bars(title: str, rows: Sequence[Bar]) -> str:
    """Each bar runs from 1 to its value."""
    axes = _axes(title, 0.6 + _ROW * len(rows), left=2.8, right=1.15, bottom=0.25)
    span = [0.7, 1.5, *(row.value for row in rows)]
    axes.set(xscale="log", xlim=(min(span) / 1.3, max(span) * 1.3), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    _rule(axes.xaxis, span)
    axes.axvline(1, color=_INK, linewidth=0.8)
    for place, row in enumerate(rows):
        axes.barh(place, row.value - 1, 0.6, left=1, color=_BAD if row.is_loss else _GOOD, zorder=2)
        axes.text(
            1.02,
            place,
            row.text,
            transform=axes.get_yaxis_transform(),
            verticalalignment="center",
            color=_BAD if row.is_loss else _INK,
        )
    return _svg(axes, title)


@_in_our_style
def lines(title: str, across: str, series: Mapping[str, Mapping[float, float]]) -> str:
    """`series` has each line's points, and `across` names the horizontal axis."""
    axes = _axes(title, 3.2, left=0.6, right=1.35, bottom=0.45)
    for index, (name, points) in enumerate(series.items()):
        xs, ys = zip(*sorted(points.items()), strict=True)
        axes.loglog(xs, ys, ".-", label=name, color=_COLOURS[index], dashes=_DASHES[index])
    places = sorted({x for points in series.values() for x in points})
    axes.set_xticks(places, [f"{x:,g}" for x in places])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(across)
    _rule(axes.yaxis, [y for points in series.values() for y in points.values()])
    axes.axhline(1, color=_INK, linewidth=0.8)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3)
    return _svg(axes, title)
