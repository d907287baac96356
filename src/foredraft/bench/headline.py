"""A run's result in one sentence, which opens its report."""

from __future__ import annotations

from collections.abc import Sequence

from foredraft.bench import tables
from foredraft.bench.results import Results, Row


def headline(results: Results) -> str:
    sections = [rows for rows in tables.sections(results) if tables.ranked(rows)[0].speedup]
    if not sections:
        return "No reply was long enough to time; run again with longer replies."
    if results.experiment == "speedup":
        return _best_draft(sections[-1])
    figures = [_figure(tables.ranked(rows)[0], results.experiment == "figure1") for rows in sections]
    listed = " and ".join(filter(None, [", ".join(figures[:-1]), figures[-1]]))
    return f"Against plain decoding, the speed of speculative decoding was {listed}."


def _best_draft(rows: Sequence[Row]) -> str:
    best = tables.ranked(rows)[0]
    speedup, plain = best.speedup, rows[0].seconds_per_token
    assert speedup and plain and best.seconds_per_token
    subject = f"With the {'best ' * (len(rows) > 2)}draft, {best.contender}, decoding"
    speeds = f"{1 / best.seconds_per_token:.1f} tokens a second against {1 / plain:.1f}"
    if speedup.low is not None and speedup.high is not None and speedup.low <= 1 <= speedup.high:
        return f"{subject} ran at {speedup.value:.2f}x the plain speed ({speeds}), which is within the margin of error."
    if speedup.value < 1:
        return f"{subject} was slower than plain, at {speedup.value:.2f}x its speed: {speeds}."
    return f"{subject} was {speedup.value:.2f}x as fast as plain: {speeds}."


def _figure(row: Row, is_best_of_several: bool) -> str:
    assert row.speedup
    where = f"on {row.workload}" if row.workload else "overall"
    return f"{row.speedup.value:.2f}x {where}" + (f" (at best, with {row.contender})" if is_best_of_several else "")
