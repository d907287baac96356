"""Deciding, before each round, which sources are worth their time and what a drafted row must earn.

Time is priced in tokens, at the rate that recent rounds achieved. Work is worth doing when it is expected to add more
tokens than its price, and that rule maximises tokens per second in the long run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.drafters.generation import Generation
from foredraft.drafters.source import DraftSource, Price
from foredraft.engine.costs import PassCosts

MAX_AUTO_ROWS = 32

_RATE_MEMORY = 0.93
_PROBE_SHARE = 0.02
"""The share of all time that may go on trying sources that seem not to pay."""
_PROBE_SAMPLE = 8
"""The tokens that a probe likes to have to judge by. It makes do with fewer only after a long wait."""
_LEAST_GAIN = 1.03
_LEAST_HORIZON = 12
"""The tokens that a reply is assumed still to have, on top of half as many as it has had. A prefix that has
served earlier requests is assumed to serve as much again."""
_TYPICAL_REPLY = 128
_GOOD_ACCEPTANCE = 0.85
"""While rows are too dear for a source this good to pay, none is probed."""


@dataclass(frozen=True)
class RoundBudget:
    """The sources that one generation may use in one round, and the prices of drafting, in tokens."""

    depth: int
    """The longest branch allowed."""
    hinters: Sequence[DraftSource]
    ranker: DraftSource | None
    row_prices: Sequence[float]
    """The total price of 0, 1, 2, ... drafted rows in the target's pass, up to the most allowed."""
    step_price: float = 0.0
    """For each step of the ranker."""
    extra_row_price: float = 0.0
    """For each branch after the first in such a step."""

    def next_row_price(self, rows: int) -> float:
        """The least that a row beyond `rows` costs, alone or averaged with those after it."""
        prices = self.row_prices
        return min(((prices[n] - prices[rows]) / (n - rows) for n in range(rows + 1, len(prices))), default=1.0)


class Planner:
    """Sets each round's budgets, from the sources' prices and acceptance rates and the target's pass times."""

    def __init__(self, sources: Sequence[DraftSource], target_costs: PassCosts) -> None:
        self._sources = sources
        self._target_costs = target_costs
        self._plain_seconds: float | None = None
        """What this round would take without drafts. A GPU reports its first pass's time a round late."""
        self._gained, self._spent = 1.5, 1.0
        """Decayed totals, in plain steps: what recent rounds' tokens would have taken, and what they took."""
        self._probe_seconds = 0.0
        self._probes = 0

    def budgets(self, generations: Sequence[Generation], rows: int, context: int) -> list[RoundBudget]:
        """One for each generation. Without drafts, the next pass has `rows` rows over `context` cached tokens."""
        batch = len(generations)
        seconds = self._seconds_each(batch, rows, context)
        self._plain_seconds = seconds[0] * rows if self._target_costs.known else None
        return [self._budget(generation, batch, seconds) for generation in generations]

    def repays_reading(self, ranker: DraftSource, generation: Generation, batch: int) -> bool:
        """Whether a ranker should read a prompt, if `batch` requests will then be decoding together."""
        if batch == 1 or not self._target_costs.known:
            return True
        price, seconds = (
            ranker.price(generation, batch),
            self._seconds_each(batch, batch, batch * len(generation.tokens)),
        )
        return price is not None and self._gain(ranker, generation, price, seconds, _TYPICAL_REPLY) >= _LEAST_GAIN

    def observe(self, tokens_each: float, seconds: float) -> None:
        """Record a round in which no prompt was read."""
        if self._plain_seconds is None:
            return
        self._gained = _RATE_MEMORY * self._gained + tokens_each
        self._spent = _RATE_MEMORY * self._spent + min(seconds / self._plain_seconds, 4 * tokens_each)
        self._probe_seconds += _PROBE_SHARE * seconds

    def _seconds_each(self, batch: int, rows: int, context: int) -> list[float]:
        """One generation's share of a pass, with 0, 1, 2, ... drafted rows."""
        # Each generation is charged as if all drafted as much as it does, which lets them decide apart.
        seconds = self._target_costs.seconds(rows + batch * np.arange(MAX_AUTO_ROWS + 1), context)
        # The rows that are there anyway share the pass's time, and the drafts share only what they add.
        return list((seconds[0] / rows + (np.maximum.accumulate(seconds) - seconds[0]) / batch).tolist())

    def _budget(self, generation: Generation, batch: int, seconds: list[float]) -> RoundBudget:
        room = generation.remaining - 1  # the target's own token ends every round
        prices = {s: price for s in self._sources if (price := s.price(generation, batch)) is not None}
        if generation.lookahead is not None:
            depth = min(generation.lookahead, room)
            hinters = [source for source in prices if not source.is_ranker]
            ranker = next((source for source in prices if source.is_ranker), None)
            return RoundBudget(depth, hinters, ranker, [0.0] * (depth + 1))
        if generation.pending > 1 or not self._target_costs.known:
            return RoundBudget(0, (), None, [0.0])  # a draft would hold up the first token

        expected = _LEAST_HORIZON + generation.generated / 2
        gains = {source: self._gain(source, generation, price, seconds, expected) for source, price in prices.items()}
        paying = [source for source in prices if gains[source] >= _LEAST_GAIN or prices[source] == Price()]
        ranker = max((s for s in paying if s.is_ranker), key=gains.__getitem__, default=None)
        chosen = [source for source in paying if not source.is_ranker or source is ranker]
        idle = {source: price.probe for source, price in prices.items() if source not in chosen}
        rows_are_dear = seconds[1] > (1 + _GOOD_ACCEPTANCE) * seconds[0]
        probe = None if rows_are_dear else self._next_probe(idle, generation.generated)
        if probe:
            probe.probe(generation)

        rate = max(self._gained / self._spent, 1) / seconds[0]
        price = prices[ranker] if ranker else Price()
        return RoundBudget(
            depth=min(MAX_AUTO_ROWS, room),
            hinters=[source for source in [*chosen, probe] if source and not source.is_ranker],
            ranker=ranker,
            row_prices=[rate * (time - seconds[0]) for time in seconds[: room + 1]],
            step_price=rate * price.per_step,
            extra_row_price=rate * price.per_extra_row,
        )

    def _gain(
        self, source: DraftSource, generation: Generation, price: Price, seconds: list[float], expected: float
    ) -> float:
        """The source's speed-up alone at its best length, with catching up spread over the `expected` tokens."""
        acceptance = source.calibration(generation.mode).acceptance
        horizon = min(generation.remaining, expected) + generation.inherited
        best, tokens = seconds[0], 1.0
        for length in range(1, min(len(seconds), generation.remaining, 12)):
            tokens += acceptance**length
            best = min(best, (seconds[length] + price.per_round + length * price.per_step) / tokens)
        return seconds[0] / (best + price.catch_up / horizon)

    def _next_probe(self, costs: dict[DraftSource, float], sample: int) -> DraftSource | None:
        """The idle source whose turn it is, once enough time has been saved up for it."""
        if not (costs and sample):
            return None
        source = list(costs)[self._probes % len(costs)]
        if costs[source] * (1 if sample >= _PROBE_SAMPLE else 3) > self._probe_seconds:
            return None
        self._probes += 1
        self._probe_seconds = 0  # savings from good times must not buy a run of probes in bad ones
        return source
