"""Finding the best few of many scores without sorting them all. Ties go to the lower index."""

from __future__ import annotations

import math

from foredraft.core import Array
from foredraft.errors import GenerationError
from foredraft.sampling import arrays

# Weights are relative to the likeliest token's. A real model's nucleus mostly lies above the first floor.
_NUCLEUS_FLOORS = (2.0**-8, 2.0**-12, 2.0**-16, 0.0)
_SCREENED_ROWS = 64


def highest(scores: Array) -> float:
    """The largest score. It is an error if that is not finite."""
    return _checked(float(scores.max()))


def winner(scores: Array) -> int:
    """The index of the largest score. It is an error if that is not finite."""
    score, index = arrays.peak(scores)
    _checked(score)
    return index


def _checked(score: float) -> float:
    if score == -math.inf:
        raise GenerationError("Every token is ruled out; loosen logit_bias or min_tokens.")
    if not math.isfinite(score):
        raise GenerationError("The model gave NaN or infinite logits; check that its weights are intact.")
    return score


def best(scores: Array, count: int) -> Array:
    """The indices of the `count` highest scores, rising."""
    count = min(count, len(scores))
    cutoff = arrays.kth_largest(_contenders(scores, count), count)
    kept = arrays.true_indices(scores >= cutoff)
    if len(kept) > count:
        tied = scores[kept] == cutoff
        room = count - (len(kept) - int(tied.sum()))
        kept = kept[~tied | (tied.cumsum(0) <= room)]
    return kept


def _contenders(scores: Array, count: int) -> Array:
    """Few scores, among which are the `count` highest. NumPy partitions a mostly ruled-out row slowly."""
    if arrays.on_device(scores) or len(scores) < 4 * _SCREENED_ROWS * max(count, _SCREENED_ROWS):
        return scores
    peaks = scores[: len(scores) - len(scores) % _SCREENED_ROWS].reshape(_SCREENED_ROWS, -1).max(0)
    return scores[~(scores < arrays.kth_largest(peaks, count))]


def ranked(scores: Array, count: int) -> Array:
    """The indices of the `count` highest scores, best first."""
    if arrays.on_device(scores):  # where a whole sort is cheaper than waiting to hear how many are tied
        return arrays.descending_order(scores)[:count]
    kept = best(scores, count)
    return kept[arrays.descending_order(scores[kept])]


def nucleus(scores: Array, weights: Array, needed: float) -> Array:
    """The indices, rising, of the fewest best tokens that hold the `needed` weight."""
    for floor in _NUCLEUS_FLOORS:
        candidates = arrays.true_indices(weights > floor)
        heavy = weights[candidates]
        if arrays.total(heavy) >= needed:
            break
    running = arrays.to_float64(arrays.descending(heavy)).cumsum(0)
    # Choose by score, since a high temperature can round different scores to one weight.
    return candidates[best(scores[candidates], int(arrays.count_below(running, needed)) + 1)]
