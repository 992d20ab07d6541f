# SPDX-License-Identifier: GPL-2.0-or-later
"""Two kinds of chart on logarithmic axes, as SVG. The same figures give the same bytes.

There is no background, and every colour is a mid-tone that shows on white and on black.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

_WIDTH = 680
_ROW = 20
_TOP = 34
_INK = "#747c87"
_GOOD, _BAD = "#2f7fd8", "#d9661f"
_SERIES = (_GOOD, _BAD, "#23996a", "#a869d6", "#c95685")
# Lines differ without their colours too.
_DASHES = ("none", "7 3", "2 3", "9 3 2 3", "4 4")


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    is_loss: bool


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # in pixels
    end: float

    def place(self, value: float) -> float:
        part = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + part * (self.end - self.start), 1)

    def ticks(self) -> Iterator[float]:
        steps = (1,) if self.high / self.low > 300 else (1, 2, 5)
        for power in range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1):
            values = (step * 10.0**power for step in steps)
            yield from (value for value in values if self.low <= value <= self.high)


def _axis(values: Iterable[float], start: float, end: float) -> _Axis:
    ordered = sorted(values)
    return _Axis(ordered[0] / 1.3, ordered[-1] * 1.3, start, end)


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = _INK) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def _rule(path: str, *, strong: bool = False) -> str:
    return f'<path d="{path}" stroke="{_INK}" opacity="{1 if strong else 0.25}"/>'


def _document(title: str, height: int, parts: Iterable[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12">'
    )
    heading = f'<g font-weight="bold">{_text(4, 16, title)}</g>'
    return "\n".join([opening, f"<title>{escape(title)}</title>", heading, *parts, "</svg>\n"])


def bars(title: str, rows: Sequence[Bar]) -> str:
    """Each bar runs from 1 to its value."""
    left, right, bottom = 270, _WIDTH - 110, _TOP + _ROW * len(rows)
    axis = _axis([0.7, 1.5, *(row.value for row in rows)], left, right)
    parts = []
    for tick in axis.ticks():
        parts.append(_rule(f"M{axis.place(tick):g} {_TOP}V{bottom}", strong=tick == 1))
        parts.append(_text(axis.place(tick), bottom + 15, f"{tick:,g}", "middle"))
    for index, row in enumerate(rows):
        y, colour = _TOP + _ROW * index, _BAD if row.is_loss else _GOOD
        start, end = sorted((axis.place(1), axis.place(row.value)))
        size = f'width="{max(end - start, 1):.1f}" height="{_ROW - 8}"'
        parts.append(_text(left - 8, y + 14, row.label, "end"))
        parts.append(f'<rect x="{start:g}" y="{y + 4}" {size} fill="{colour}"/>')
        parts.append(_text(right + 8, y + 14, row.text, colour=_BAD if row.is_loss else _INK))
    return _document(title, bottom + 24, parts)


def lines(title: str, across: str, series: Mapping[str, Mapping[float, float]]) -> str:
    """`series` has each line's points, and `across` names the horizontal axis."""
    left, right, bottom = 56, _WIDTH - 130, 260
    places = sorted({x for points in series.values() for x in points})
    xs = _axis(places, left, right)
    ys = _axis((y for points in series.values() for y in points.values()), bottom, _TOP)
    parts = [_text((left + right) / 2, bottom + 34, across, "middle")]
    parts += (_text(xs.place(x), bottom + 16, f"{x:,g}", "middle") for x in places)
    for tick in ys.ticks():
        parts.append(_rule(f"M{left} {ys.place(tick):g}H{right}", strong=tick == 1))
        parts.append(_text(left - 6, round(ys.place(tick) + 4, 1), f"{tick:,g}", "end"))
    for index, (name, points) in enumerate(series.items()):
        dots = [(xs.place(x), ys.place(y)) for x, y in sorted(points.items())]
        colour, key_y = _SERIES[index], _TOP + 10 + _ROW * index
        path = "M" + "L".join(f"{x:g} {y:g}" for x, y in dots) + f"M{right + 12} {key_y}h30"
        stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{_DASHES[index]}"'
        parts.append(f'<path d="{path}" fill="none" {stroke}/>')
        parts += (f'<circle cx="{x:g}" cy="{y:g}" r="3" fill="{colour}"/>' for x, y in dots)
        parts.append(_text(right + 48, key_y + 4, name))
    return _document(title, bottom + 44, parts)
