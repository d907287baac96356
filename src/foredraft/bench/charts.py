"""The geometry of two kinds of chart. A template turns it into SVG, and escapes the labels. Sizes are in pixels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from foredraft.bench.intervals import Estimate

MARGIN = 16

_PHONE = 320
"""The width that a 360 px screen leaves inside the report's margins."""
_TICKS = 5
_CHARACTER = 7.5
"""A generous mean width, since the reader's system chooses the font."""
_LEGEND_TOP, _LEGEND_PITCH, _LEGEND_KEY = 296, 20, 36


@dataclass(frozen=True)
class Axis:
    """An axis that starts at zero, so that lengths can be compared."""

    label: str
    ticks: Sequence[float]

    def share(self, value: float) -> float:
        """How far along the axis a value lies, held within its ends."""
        return min(max(value / self.ticks[-1], 0), 1)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    spread: float = 0.0


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    is_guide: bool = False
    """A line to compare with, not a measurement."""


@dataclass(frozen=True)
class LineChart:
    title: str
    x: Axis
    y_label: str
    series: Sequence[Series]
    width: int

    @property
    def y(self) -> Axis:
        tops = (point.y + point.spread for each in self.series for point in each.points)
        return axis_up_to(self.y_label, max(tops, default=1))


@dataclass(frozen=True)
class Panels:
    """Line charts of the same series, side by side over one legend."""

    charts: Sequence[LineChart]

    @property
    def title(self) -> str:
        return "; ".join(chart.title for chart in self.charts)

    @property
    def width(self) -> int:
        return sum(chart.width for chart in self.charts)

    @property
    def height(self) -> int:
        return self.legend[-1][-1] + _LEGEND_PITCH

    @property
    def for_phone(self) -> Panels:
        return Panels([dataclasses.replace(chart, width=_PHONE) for chart in self.charts])

    @property
    def legend(self) -> list[tuple[Series, int, int]]:
        """Each series with the x and y of its legend entry. Entries wrap at the panels' width."""
        entries, x, y = [], MARGIN, _LEGEND_TOP
        for series in self.charts[0].series:
            width = _LEGEND_KEY + _width_of(series.name)
            if x > MARGIN and x + width > self.width:
                x, y = MARGIN, y + _LEGEND_PITCH
            entries.append((series, x, y))
            x += width
        return entries


@dataclass(frozen=True)
class Bar:
    group: str
    name: str
    colour: int
    measured: Estimate
    predicted: float | None


@dataclass(frozen=True)
class BarChart:
    axis: Axis
    bars: Sequence[Bar]
    width: int = 880

    @property
    def title(self) -> str:
        return self.axis.label

    @property
    def for_phone(self) -> BarChart:
        return dataclasses.replace(self, width=_PHONE)

    @property
    def is_stacked(self) -> bool:
        """Whether each bar's labels go above it, for want of room beside it."""
        return self.width <= _PHONE

    @property
    def pitch(self) -> int:
        return 48 if self.is_stacked else 30

    @property
    def height(self) -> int:
        return self.pitch * len(self.bars) + (136 if self.is_stacked else 100)

    @property
    def label_widths(self) -> tuple[int, int]:
        """The widths of the two columns of labels, capped so that the bars keep about half of the chart."""
        groups, names = [_width_of(bar.group) for bar in self.bars], [_width_of(bar.name) for bar in self.bars]
        if self.is_stacked:
            group = min(max(groups), self.width // 3)
            return group, self.width - group - 2 * MARGIN - 56
        return min(max(groups), self.width // 6), min(max(names), self.width // 4)


def fitted(label: str, width: float) -> str:
    """The label, shortened in the middle to fit `width`, and without control characters, which XML forbids."""
    label = "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in label)
    kept, shown = len(label), label
    while kept and _width_of(shown) > width:
        kept -= 1
        shown = f"{label[: kept // 3]}…{label[len(label) - (kept - kept // 3) :]}"
    return shown


def _width_of(label: str) -> int:
    return math.ceil(_CHARACTER * cell_len(label))


def axis_up_to(label: str, highest: float) -> Axis:
    """Ticks at round numbers, the last of them at `highest` or above."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / _TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * _TICKS >= highest * (1 - 1e-9))
    return Axis(label, [step * n for n in range(math.ceil(highest / step - 1e-9) + 1)])


def bar_chart(label: str, bars: Sequence[Bar]) -> BarChart:
    """A chart scaled to its bars. An interval from a few prompts can be vast, so it may run off the end."""
    longest = max((max(bar.measured.value, bar.predicted or 0) for bar in bars), default=1)
    reach = max((bar.measured.high or 0 for bar in bars), default=1)
    return BarChart(axis_up_to(label, max(1, longest, min(reach, 1.5 * longest))), bars)
