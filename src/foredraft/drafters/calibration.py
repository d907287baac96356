"""Calibration: predicting from a source's confidence whether the target will accept its guess."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

import numpy as np

_BIAS_DEVIATION, _WEIGHT_DEVIATION = 1.0, 0.15
_MEMORY = 0.998
"""The share of its certainty that the regression keeps at each verdict, so that it follows a change of text."""
_PRIOR_VERDICTS, _RECENT_VERDICTS = 3, 24
_REVIVAL = 0.15
_SUSPICIOUS_MISSES, _SUSPICIOUS_CHANCE = 3, 1e-3
"""A run of misses this long, and this unlikely by the forecasts, means that the source or the text has changed."""


@dataclass(frozen=True)
class Prior:
    """The acceptance rate and regression weights that are assumed before any guess has been verified."""

    acceptance: float
    weights: tuple[float, ...]
    """The weights of the log-odds: a bias, then one for each piece of evidence."""


class Calibration:
    """Online logistic regression, by Newton steps."""

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._initial = np.diag([_BIAS_DEVIATION] + [_WEIGHT_DEVIATION] * (len(prior.weights) - 1)) ** 2
        self._restart(prior.acceptance)

    def reconsider(self, acceptance: float) -> None:
        """Start again from a probe's rough estimate, if that is much higher or no guess has been verified yet."""
        if acceptance > self.acceptance + _REVIVAL or not self._tried:
            self._restart(acceptance)

    def _restart(self, acceptance: float) -> None:
        """Forget the verdicts so far, which were on other text."""
        self.acceptance = acceptance
        """How often the source's first guess has lately been right."""
        self._verdicts = _PRIOR_VERDICTS
        self._tried = False
        self._misses, self._chance_of_misses = 0, 1.0
        self._weights = list(self._prior.weights)
        self._covariance = self._initial.copy()

    def chance(self, evidence: Sequence[float]) -> float:
        log_odds = self._weights[0] + sum(map(mul, self._weights[1:], evidence))
        return 0.5 + 0.5 * math.tanh(log_odds / 2)

    def learn(self, evidence: Sequence[float], right: bool, *, first: bool) -> None:
        """Record whether a guess was accepted. `first` says that it was the source's best for its position."""
        chance, features = self.chance(evidence), np.array([1.0, *evidence])
        if first:
            self._track_acceptance(chance, right)
        curvature = chance * (1 - chance)
        self._covariance += (1 - _MEMORY) * (self._initial - self._covariance)
        spread = self._covariance @ features
        gain = spread / (1 + curvature * (features @ spread))
        self._weights = (self._weights + gain * (right - chance)).tolist()
        self._covariance -= np.outer(curvature * gain, spread)

    def _track_acceptance(self, chance: float, right: bool) -> None:
        self._tried = True
        self._misses = 0 if right else self._misses + 1
        self._chance_of_misses = 1.0 if right else self._chance_of_misses * (1 - chance)
        if self._misses >= _SUSPICIOUS_MISSES and self._chance_of_misses < _SUSPICIOUS_CHANCE:
            self._verdicts = 1  # what went before now counts for no more than this verdict
        self._verdicts = min(self._verdicts + 1, _RECENT_VERDICTS)
        self.acceptance += (right - self.acceptance) / self._verdicts
