"""Block verification (Sun et al. 2024): judging the draft as a whole keeps at least as many tokens on average."""

from __future__ import annotations

from foredraft.core import Distribution, Draft, Verdict
from foredraft.sampling.distributions import TargetDistributions, chain, probability, residual
from foredraft.sampling.noise import Purpose, RoundNoise


def verify(draft: Draft, target: TargetDistributions, noise: RoundNoise) -> Verdict:
    """Keep the longest prefix that passes its own test, even if shorter ones fail theirs."""
    # Entry i holds p and q after i drafted tokens, and the probability that at least those i are kept.
    prefixes: list[tuple[Distribution, Distribution, float]] = []
    weight = 1.0
    for i, (token, q) in enumerate(chain(draft)):
        p = target(i - 1)
        assert p is not None, "the text can end only on a leaf"
        prefixes.append((p, q, weight))
        weight = min(1.0, weight * probability(p, token) / probability(q, token))
        if weight == 0:
            break

    kept = len(prefixes)
    if noise.chance(weight, kept):
        following = target(kept - 1)
    else:
        for kept in reversed(range(len(prefixes))):
            p, q, weight = prefixes[kept]
            following, mass = residual(p, q, weight)
            # A weight of one always passes, and the empty prefix has that weight.
            if weight == 1 or noise.chance(mass / (mass + (1 - weight)), kept):
                break
    return Verdict(list(range(kept)), None if following is None else noise.draw(following, Purpose.RESIDUAL, kept))
