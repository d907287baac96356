"""The verifiers by name: each is a rule for accepting a draft, with the way of drawing drafts that it needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from foredraft.core import Distribution, Draft, Verdict
from foredraft.sampling import block, coupled, rejection
from foredraft.sampling.distributions import TargetDistributions
from foredraft.sampling.noise import RoundNoise


@dataclass(frozen=True)
class Verifier:
    propose: Callable[[Distribution, RoundNoise, int], int]
    """How a drafter draws its token at a depth, counted from 0."""

    verify: Callable[[Draft, TargetDistributions, RoundNoise], Verdict]
    """Asks for the target's distribution at most once per node, and never past a token that it cannot give."""

    coupled: bool
    """Whether trees and any way of drafting are exact. If not, a draft is a chain that declares its true proposals."""


VERIFIERS: Mapping[str, Verifier] = MappingProxyType(
    {
        "rejection": Verifier(rejection.propose, rejection.verify, coupled=False),
        "block": Verifier(rejection.propose, block.verify, coupled=False),
        "coupled": Verifier(coupled.pick, coupled.verify, coupled=True),
    }
)
