"""Speculative sampling as in Chen et al. 2023 (arXiv 2302.01318), with p for the target and q for the draft."""

from __future__ import annotations

from foredraft.core import ROOT, Distribution, Draft, Verdict
from foredraft.sampling.distributions import TargetDistributions, chain, probability, residual
from foredraft.sampling.noise import Purpose, RoundNoise


def propose(distribution: Distribution, noise: RoundNoise, depth: int) -> int:
    return noise.draw(distribution, Purpose.PROPOSAL, depth)


def verify(draft: Draft, target: TargetDistributions, noise: RoundNoise) -> Verdict:
    """Keep each token with probability min(1, p/q), and replace the first that fails with a draw from max(p - q, 0)."""
    path: list[int] = []
    p = target(ROOT)
    for i, (token, q) in enumerate(chain(draft)):
        assert p is not None, "the text can end only on a leaf"
        if not noise.chance(min(1.0, probability(p, token) / probability(q, token)), i):
            p, _ = residual(p, q)
            break
        path.append(i)
        p = target(i)
    return Verdict(path, None if p is None else noise.draw(p, Purpose.RESIDUAL, len(path)))
