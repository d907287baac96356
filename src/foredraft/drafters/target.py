"""What the engine and the draft sources of one session share."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from foredraft.core import Model
from foredraft.engine.costs import Clock, PassCosts
from foredraft.engine.prefixes import PrefixCache


@dataclass(frozen=True)
class TargetState:
    """The target model, with its learnt pass times and the prefix cache."""

    model: Model
    clock: Clock = time.perf_counter
    """Every decision that depends on time reads this one, so a test can make them all deterministic."""
    costs: PassCosts = field(default_factory=PassCosts)
    prefixes: PrefixCache = field(default_factory=PrefixCache)
