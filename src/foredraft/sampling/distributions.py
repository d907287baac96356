"""Arithmetic on sparse distributions, which list only the tokens that can be drawn."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from foredraft.core import Array, Distribution, Draft
from foredraft.sampling import arrays

TargetDistributions: TypeAlias = Callable[[int], Distribution | None]
"""The target's distribution of the token after a draft node or ROOT, or None at a leaf on which the text ends."""


def point_mass(token: int) -> Distribution:
    return Distribution(arrays.integers([token]), arrays.floats([1.0]))


def normalised(ids: Array, weights: Array) -> Distribution:
    probs = arrays.to_float64(weights)
    probs /= probs.sum()
    return Distribution(ids, probs)


def probability(distribution: Distribution, token: int) -> float:
    if token in distribution.fetched:
        return distribution.fetched[token]
    found, chance = entry(distribution, arrays.count_below(distribution.ids, token))
    return chance if found == token else 0.0


def entry(distribution: Distribution, index: Array) -> tuple[int, float]:
    """The token at an index, or the last if it is past the end, and its probability."""
    token, chance = arrays.fetch(arrays.take(distribution.ids, index), arrays.take(distribution.probs, index))
    distribution.fetched[int(token)] = float(chance)
    return int(token), float(chance)


def residual(p: Distribution, q: Distribution, scale: float = 1.0) -> tuple[Distribution, float]:
    """max(scale * p - q, 0), normalised, and its mass before that.

    A verifier draws from a residual with no mass only when p and q differ by rounding alone, so p stands in for it.
    """
    home = q.probs if arrays.on_device(q.probs) and not arrays.on_device(p.probs) else p.probs
    p_ids, p_probs, q_ids, q_probs = (arrays.beside(home, array) for array in (p.ids, p.probs, q.ids, q.probs))
    dense_q = arrays.full_beside(home, int(max(arrays.fetch(p_ids[-1], q_ids[-1]))) + 1, 0.0)
    dense_q[q_ids] = q_probs
    excess = scale * p_probs - dense_q[p_ids]
    kept = arrays.true_indices(excess > 0)
    if len(kept) == 0:
        return p, 0.0
    excess = excess[kept]
    mass = arrays.total(excess)
    return Distribution(p_ids[kept], excess / mass), mass


def chain(draft: Draft) -> list[tuple[int, Distribution]]:
    """Each token of a draft without branches, with the distribution that it was drawn from."""
    if any(parent != node - 1 for node, parent in enumerate(draft.parents)):
        raise ValueError("Only the coupled verifier takes a draft with branches.")
    return [
        (token, point_mass(token) if proposal is None else proposal)
        for token, proposal in zip(draft.tokens, draft.proposals, strict=True)
    ]
