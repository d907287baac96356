"""Estimates with 95% confidence intervals. The prompt is the unit: tokens within one reply are not independent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None
    """The bounds are None where there are too few prompts to tell."""


def speedup(slow: Sequence[tuple[float, int]], fast: Sequence[tuple[float, int]]) -> Estimate | None:
    """The ratio of two times per token, from each side's (seconds, tokens) on the same prompts.

    The interval is taken on the logarithm, so that it is the same whichever side is on top.
    """
    prompts = np.hstack([np.array(slow, float), np.array(fast, float)])
    totals = prompts.sum(0)
    if not totals.all():
        return None
    signs = np.array([1, -1, -1, 1])
    centre = float(np.log(totals) @ signs)
    if ((prompts > 0).sum(0) < 2).any():
        return Estimate(math.exp(centre))
    margin = _jackknife_margin(np.log(totals - prompts) @ signs)
    return Estimate(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def mean_score(scores: Sequence[float]) -> Estimate:
    """The mean of scores between 0 and 1. For a mean, the jackknife's interval is Student's."""
    mean, count = float(np.mean(scores)), len(scores)
    if count < 2:
        return Estimate(mean)
    margin = _jackknife_margin((mean * count - np.array(scores)) / (count - 1))
    return Estimate(mean, max(mean - margin, 0.0), min(mean + margin, 1.0))


def pass_rate(scores: Sequence[float]) -> Estimate:
    """The mean of scores that are 0 or 1, with Wilson's interval, which holds up when all or none pass."""
    rate, count = float(np.mean(scores)), len(scores)
    weight = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / count
    centre = (rate + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return Estimate(rate, max(centre - margin, 0.0), min(centre + margin, 1.0))


def _jackknife_margin(without_each: NDArray[np.float64]) -> float:
    """An interval's half-width, from the estimates that leave out each prompt. A bootstrap is too narrow on so few."""
    degrees = len(without_each) - 1
    return t_quantile(degrees) * math.sqrt(degrees * without_each.var())


def t_quantile(degrees: int) -> float:
    """The two-sided critical value of Student's t, by numerical integration, since SciPy is not a dependency.

    Substituting t = sqrt(degrees) tan(x) gives x a finite range, and a density proportional to cos(x)^(degrees - 1).
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
