"""Which plots a run has. The report shows them, and each is also a file of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

from foredraft.bench import paper, tables
from foredraft.bench.charts import Axis, Bar, BarChart, LineChart, Panels, Point, Series, axis_up_to, bar_chart
from foredraft.bench.results import Results, Row
from foredraft.bench.workloads import ALL

PlotName: TypeAlias = Literal[
    "speedups", "figure1", "figure1-time", "figure1-accepted", "figure1-loop", "cost-models", "cost-target"
]
Plots: TypeAlias = dict[PlotName, Panels | BarChart]

_THIRD, _HALF = 320, 480
"""Chart widths in pixels: a third and a half of the report's page."""


def plots_of(results: Results) -> Plots:
    return (_figure_1(results) if results.experiment == "figure1" else _speedups(results)) | _costs(results)


def _speedups(results: Results) -> Plots:
    colours = {contender.name: index for index, contender in enumerate(results.contenders[1:])}
    bars = [
        Bar(row.workload or ALL, row.contender, colours[row.contender], row.speedup, row.predicted_speedup)
        for rows in tables.sections(results)
        for row in tables.ranked(rows)
        if row.speedup
    ]
    return {"speedups": bar_chart("Speed-up over plain decoding", bars)} if bars else {}


def _figure_1(results: Results) -> Plots:
    tokens, axis = results.workloads[0].options["max_tokens"], Axis("K, tokens drafted a loop", paper.FIGURE_LOOKAHEADS)

    def chart(title: str, y_label: str, point: Callable[[int, Row], Point]) -> LineChart:
        series = []
        for workload in results.workloads:
            rows = zip(paper.FIGURE_LOOKAHEADS, results.rows_of(workload.name), strict=True)
            series.append(Series(workload.name, [point(k, row) for k, row in rows if row.tokens_per_call]))
        return LineChart(title, axis, y_label, series, _THIRD)

    def seconds(k: int, row: Row) -> Point:
        return Point(k, tokens * (row.seconds_per_token or 0), tokens * (row.seconds_per_token_deviation or 0))

    time = chart(f"Time for {tokens} tokens", "Seconds ± standard deviation", seconds)
    kept = chart("Accepted tokens over K + 1", "Share", lambda k, row: Point(k, (row.tokens_per_call or 0) / (k + 1)))
    loop = chart("Time per loop", "Milliseconds", lambda k, row: Point(k, 1e3 * (row.seconds_per_call or 0)))
    return {
        "figure1": Panels([time, kept, loop]),
        "figure1-time": Panels([time]),
        "figure1-accepted": Panels([kept]),
        "figure1-loop": Panels([loop]),
    }


def _costs(results: Results) -> Plots:
    target = results.pass_costs[0]
    times = [
        Series(curve.model, [Point(rows, 1e3 * curve.cost(rows)) for rows in curve.rows])
        for curve in results.pass_costs
    ]
    few = [rows for rows in target.rows if rows <= paper.FIGURE_LOOKAHEADS.stop]
    steps = [
        Series(target.model, [Point(rows, target.cost(rows) / target.cost(1)) for rows in few]),
        Series("one pass for each row", [Point(1, 1), Point(few[-1], few[-1])], is_guide=True),
    ]
    all_rows, few_rows = axis_up_to("Rows scored", target.rows[-1]), Axis("Rows scored", range(few[-1] + 1))
    return {
        "cost-models": Panels([LineChart("One pass of each model", all_rows, "Milliseconds", times, _HALF)]),
        "cost-target": Panels([LineChart("The target, in plain steps", few_rows, "Times one row", steps, _HALF)]),
    }
