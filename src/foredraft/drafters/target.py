"""What the engine and the draft sources of one session share."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from foredraft.core import Accelerator, Model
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
    accelerator: Accelerator | None = None


@contextmanager
def timed(clock: Clock, accelerator: Accelerator | None, report: Callable[[float], None]) -> Iterator[None]:
    """Report how long some work takes: on the accelerator that does it, or else by the host's clock."""
    if accelerator:
        with accelerator.timed(report):
            yield
    else:
        start = clock()
        yield
        report(clock() - start)
