"""The cost model: the time of one forward pass by its number of rows, and the speed-up that those times predict."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from foredraft.bench.contenders import CountedModel
from foredraft.core import Cache, Feed, Model
from foredraft.sampling import to_host

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
CONTEXT = 128
REPEATS = 5


@dataclass(frozen=True)
class CostCurve:
    """The median seconds for one pass of a model, for each number of rows."""

    model: str
    rows: list[int]
    seconds: list[float]

    def cost(self, rows: int) -> float:
        """Seconds for a pass: interpolated between measurements, and proportional to the rows past the last."""
        return float(np.interp(rows, self.rows, self.seconds)) * max(1, rows / self.rows[-1])


def measure_costs(models: Sequence[CountedModel]) -> list[CostCurve]:
    """Time each model's passes. Models and row counts take turns, so that the machine's drift hits them alike.

    The row counts are shuffled. Otherwise the one-row pass would always start cold, straight after another model's.
    """
    rng = np.random.default_rng(0)
    times: dict[CountedModel, dict[int, list[float]]] = {
        model: {rows: [] for rows in ROWS if rows <= model.max_context // 2} for model in models
    }
    with ExitStack() as stack:
        caches = {model: stack.enter_context(closing(model.new_cache())) for model in models}
        for model, cache in caches.items():
            model.forward([Feed(cache, _some_tokens(model, min(CONTEXT, model.max_context // 2)))])
        for _ in range(REPEATS):
            for model, cache in caches.items():
                for rows in rng.permutation(list(times[model])).tolist():
                    times[model][rows].append(_time_pass(model, cache, rows))
    return [
        CostCurve(model.name, list(by_rows), [statistics.median(seen) for seen in by_rows.values()])
        for model, by_rows in times.items()
    ]


def predicted_speedup(
    curves: Sequence[CostCurve], passes: Sequence[Mapping[str, Sequence[Sequence[int]]]], tokens: int
) -> float | None:
    """The predicted time of `tokens` plain steps over that of the passes really made. The target's curve is first.

    `passes` holds each run's (rows, count) pairs by model. The runs' own times are not used. At a fixed K
    this is the usual formula: tokens per round, over the cost of K draft steps and K + 1 rows in plain steps.
    """
    spent = sum(
        count * curve.cost(rows) for run in passes for curve in curves for rows, count in run.get(curve.model, ())
    )
    return tokens * curves[0].cost(1) / spent if spent else None


def _time_pass(model: Model, cache: Cache, rows: int) -> float:
    feed = Feed(cache, (), _some_tokens(model, rows), range(-1, rows - 1), range(rows))
    start = time.perf_counter()
    to_host(model.forward([feed])[0][0, :1])  # a device's pass may not have run until its result is read
    seconds = time.perf_counter() - start
    cache.commit(())
    return seconds


def _some_tokens(model: Model, count: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(0).integers(model.vocab_size, size=count)]
