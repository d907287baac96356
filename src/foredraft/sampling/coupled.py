"""Gumbel coupling (Daliri et al. 2024): draft and target pick with the same noise, so they often pick alike.

The target's pick never depends on the draft. Any way of drafting is therefore exact, and a seed fixes the text.
"""

from __future__ import annotations

import math

from foredraft.core import ROOT, Array, Distribution, Draft, Verdict
from foredraft.sampling import arrays, selection
from foredraft.sampling.distributions import TargetDistributions, entry
from foredraft.sampling.noise import RoundNoise

_SCREEN_ABOVE = 4096  # tokens; with fewer, scoring them all is quicker than screening
_ROUNDING_MARGIN = 1e-9


def verify(draft: Draft, target: TargetDistributions, noise: RoundNoise) -> Verdict:
    """Walk down the tree for as long as it holds the target's own pick."""
    path: list[int] = []
    node = ROOT
    while (p := target(node)) is not None:
        token = pick(p, noise, len(path))
        child = draft.child(node, token)
        if child is None:
            return Verdict(path, token)
        path.append(child)
        node = child
    return Verdict(path, None)


def pick(distribution: Distribution, noise: RoundNoise, depth: int) -> int:
    """The token with the highest log-probability plus Gumbel noise, which is a draw from `distribution`."""
    if len(distribution.ids) == 1:
        return int(distribution.ids[0])
    contenders, scores = _contenders(distribution, noise, depth, 1)
    return entry(contenders, scores.argmax())[0]


def perturbed(distribution: Distribution, noise: RoundNoise, depth: int, count: int) -> tuple[list[int], list[float]]:
    """Up to `count` tokens and their log-probabilities plus Gumbel noise, best first. The first is `pick`'s."""
    if count == 0:
        return [], []
    contenders, scores = _contenders(distribution, noise, depth, count)
    order = selection.ranked(scores, count)
    ids, probs, scores = arrays.fetch(contenders.ids[order], contenders.probs[order], scores[order])
    distribution.fetched.update(zip(ids.tolist(), probs.tolist(), strict=True))
    return ids.tolist(), scores.tolist()


def _contenders(distribution: Distribution, noise: RoundNoise, depth: int, count: int) -> tuple[Distribution, Array]:
    """The tokens that could be among the `count` best once noise is added, and their scores with that noise."""
    ids, probs = distribution.ids, distribution.probs

    def scores(indices: Array) -> Array:
        return arrays.log(probs[indices]) + noise.gumbel(depth, ids[indices])

    if len(ids) <= max(_SCREEN_ABOVE, count) or arrays.on_device(ids):
        return distribution, scores(slice(None))

    # exp(score) = p / -log(u) <= p / (1 - u), which takes no logarithm. A token whose ceiling is under the true scores
    # of `count` others cannot be among the best.
    ceilings = probs / (1 - noise.uniforms(depth, ids))
    leaders = arrays.integers([int(ceilings.argmax())]) if count == 1 else selection.best(ceilings, count)
    kept = arrays.true_indices(ceilings >= math.exp(float(scores(leaders).min()) - _ROUNDING_MARGIN))
    return Distribution(ids[kept], probs[kept]), scores(kept)
