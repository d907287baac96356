"""Pearson's test of goodness of fit. Its null distribution is simulated, so no approximation sets the false alarms."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from statistics import NormalDist
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Outcome = TypeVar("Outcome", bound=Hashable)

POWER = 0.95

_SIMULATIONS, _CHUNKS = 100_000, 10
_LEAST_EXPECTED = 20
_MOST_CELLS = 100


class FitTest(Generic[Outcome]):
    """Tests whether `samples` independent draws follow the distribution `law`. Rare outcomes are pooled in cells."""

    def __init__(self, law: Mapping[Outcome, float], samples: int, rng: np.random.Generator) -> None:
        self._samples = samples
        self._cells, masses = _pooled(law, least=max(_LEAST_EXPECTED / samples, 1 / _MOST_CELLS))
        probabilities = np.array(masses) / sum(masses)
        self._expected = samples * probabilities
        chunks = (rng.multinomial(samples, probabilities, _SIMULATIONS // _CHUNKS) for _ in range(_CHUNKS))
        self._null = np.concatenate([self._statistic(counts) for counts in chunks])

    @property
    def cells(self) -> int:
        return len(self._expected)

    def allows(self, outcome: Outcome) -> bool:
        return outcome in self._cells

    def p_value(self, outcomes: Iterable[Outcome]) -> float:
        """The Monte Carlo p-value. Counting the sample as one of the simulations makes P(p <= a) at most a."""
        counts = np.bincount([self._cells[outcome] for outcome in outcomes], minlength=self.cells)
        as_bad = np.count_nonzero(self._null >= self._statistic(counts) - 1e-9)
        return float((as_bad + 1) / (len(self._null) + 1))

    def detectable(self, level: float) -> float:
        """The smallest bias, in total variation between cells, that is detected with a chance of about POWER.

        Moving a share d gives the statistic a noncentrality c of at least 4 n d², and so a mean of f + c and a variance
        of 2 f + 4 c. This solves for the c that puts the critical value z deviations under the mean.
        """
        freedom, z = self.cells - 1, NormalDist().inv_cdf(POWER)
        if not freedom:
            return 1.0
        gap = float(np.quantile(self._null, 1 - level)) - freedom
        noncentrality = gap + 2 * z**2 + z * math.sqrt(4 * z**2 + 4 * gap + 2 * freedom)
        return math.sqrt(noncentrality / (4 * self._samples))

    def _statistic(self, counts: NDArray[Any]) -> Any:
        return ((counts - self._expected) ** 2 / self._expected).sum(axis=-1)


def _pooled(law: Mapping[Outcome, float], least: float) -> tuple[dict[Outcome, int], list[float]]:
    """Each outcome's cell, and each cell's probability. Neighbours in rank share a cell until it holds `least`."""
    cells, masses = {}, [0.0]
    for outcome in sorted(law, key=law.__getitem__, reverse=True):
        if masses[-1] >= least:
            masses.append(0.0)
        cells[outcome] = len(masses) - 1
        masses[-1] += law[outcome]
    if len(masses) > 1 and masses[-1] < least:
        rest = masses.pop()
        masses[-1] += rest
    return {outcome: min(cell, len(masses) - 1) for outcome, cell in cells.items()}, masses
