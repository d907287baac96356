"""Predicting the time of a model's pass from its rows and context, learnt from the passes that it runs anyway."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foredraft.core import TYPICAL_GROWTH, Growth

Clock: TypeAlias = Callable[[], float]

_KNOTS = np.log([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 1 << 20])
_WIDTHS = np.diff(_KNOTS)
_SLOPES = slice(1, len(_KNOTS))
# Past a few rows, twice the rows cannot take more than twice as long: a pass that did was disturbed.
_STEEPEST = np.where(_KNOTS[:-1] < math.log(8), 2.0, 1.0)
_CONTEXT_SCALE = 4096

# Standard deviations of log time: between equal passes, and of the machine's drift from one pass to the next.
_NOISE, _DRIFT = 0.05, 0.02
_OUTLIER_DEVIATIONS = 2.0
_MEMORY = 0.999
"""The share of the learnt curve that each pass keeps, so that a row count which once looked slow is tried again."""


def _slopes(growth: Growth, rows: NDArray[Any]) -> NDArray[Any]:
    """The expected slope of log time against log rows."""
    surcharged = growth.surcharge / (rows + growth.surcharge * (rows - 1))
    read = growth.bytes_read(rows)
    reading = np.log(growth.bytes_read(rows * 1.01) / read) / math.log(1.01)
    computing = 1 / (1 + (growth.free_rows * read / rows) ** 2)  # the share of the time that arithmetic decides
    return np.asarray(computing + (1 - computing) * reading + surcharged)


def _prior(growth: Growth) -> tuple[NDArray[Any], NDArray[Any]]:
    """The mean and covariance that the filter starts from. Nothing is assumed about the overall speed."""
    middles = np.exp(_KNOTS[:-1] + np.minimum(_WIDTHS, 1) / 2)
    mean = np.concatenate([[0], _slopes(growth, middles), [0.3, 0]])
    index = np.arange(len(_WIDTHS))
    covariance = np.diag([0.0] * len(_KNOTS) + [0.3**2, 0.1**2])
    covariance[_SLOPES, _SLOPES] = 0.2**2 * np.exp(-abs(index[:, None] - index) / 2)
    return mean, covariance


class PassCosts:
    """A Kalman filter over log time: a level, a slope between each two row counts, and terms for the context.

    Drift moves the level alone, so times taken minutes apart still agree on the shape.
    """

    def __init__(self, growth: Growth = TYPICAL_GROWTH) -> None:
        self.known = False
        self._prior_mean, self._prior_covariance = _prior(growth)
        self._mean, self._covariance = _prior(growth)
        self._covariance[0, 0] = 1e4
        self._memory = np.full(len(self._mean), _MEMORY)
        self._memory[0] = 1
        self._kept = np.outer(self._memory, self._memory)
        self._renewal = (1 - self._kept) * self._prior_covariance
        self._renewal[0, 0] = _DRIFT**2

    def seconds(self, rows: ArrayLike, context: int) -> NDArray[Any]:
        """The time for each row count, with `context` cached tokens in the whole batch."""
        return np.asarray(np.exp(_features(rows, context) @ self._mean))

    def observe(self, rows: int, context: int, seconds: float) -> None:
        self.known = True
        self._mean = self._prior_mean + self._memory * (self._mean - self._prior_mean)
        self._covariance = self._kept * self._covariance + self._renewal
        features = _features(rows, context)
        surprise = math.log(max(seconds, 1e-9)) - features @ self._mean
        spread = self._covariance @ features
        variance = features @ spread + _NOISE**2
        # A pass that was interrupted says little, so a large surprise counts as a noisy reading.
        variance *= max(1, abs(surprise) / (_OUTLIER_DEVIATIONS * math.sqrt(variance)))
        self._mean += spread * (surprise / variance)
        self._covariance -= np.outer(spread, spread / variance)
        self._mean[_SLOPES] = np.minimum(np.maximum(self._mean[_SLOPES], 0.01), _STEEPEST)


def _features(rows: ArrayLike, context: int) -> NDArray[Any]:
    log_rows = np.log(np.asarray(rows, dtype=float))
    features = np.empty((*log_rows.shape, len(_KNOTS) + 2))
    features[..., 0] = 1
    features[..., _SLOPES] = np.minimum(np.maximum(log_rows[..., None] - _KNOTS[:-1], 0), _WIDTHS)
    features[..., -2] = length = math.log1p(context / _CONTEXT_SCALE)
    features[..., -1] = length * np.minimum(log_rows, 3)
    return features
