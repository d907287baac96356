"""Token recycling (Luo et al. 2024): guessing what the target thought likely the last time that a text ended alike."""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

import numpy as np

from foredraft.core import ROOT, Array, Draft
from foredraft.drafters.calibration import Prior
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.source import Branch, DraftSource, Guess, Price, Question
from foredraft.errors import GenerationError
from foredraft.sampling import likeliest

MOST_ENDINGS = 1 << 15
"""A full table takes about 53 MB. Those that were seen longest ago go first."""
_LONGEST_ENDING = 3
_SUCCESSORS = 12
_LEAST_SHARE = 0.15
"""Of an ending's average, what its newest row always counts for."""
_TRUST = 0.6
"""The share of a guess that comes from a longer ending, over all the shorter ones."""
_LOWEST_SCORE, _HIGHEST_SCORE = -6.0, 4.0

# For: the bias; the score with the target's noise, the log-probability, and the longest ending that was known; then as
# for any ranker, whether the hint is the same token, the hint's chance if so, and its chance if not.
_PRIORS: dict[Mode, Prior] = {
    "greedy": Prior(0.3, (-0.6, 0.0, 1.1, 0.3, 0.3, 2.0, -1.5)),
    "coupled": Prior(0.3, (-1.3, 0.6, 0.6, 0.3, 0.3, 2.0, -1.5)),
}


class RecyclingSource(DraftSource):
    """A table from the last one to three tokens to their likeliest successors, which all of a session's requests share.

    It learns from every row that the target scores, rejected ones too. It serves only where guesses cannot change a
    seeded text, as they depend on what was asked before.
    """

    is_ranker = True

    def __init__(self) -> None:
        super().__init__()
        self._table: OrderedDict[Branch, tuple[int, dict[int, float]]] = OrderedDict()
        """By ending: how many rows it has seen, and each successor's mean probability."""

    @property
    def endings(self) -> int:
        return len(self._table)

    def prior(self, mode: Mode) -> Prior:
        return _PRIORS[mode]

    def open(self, generation: Generation) -> None:
        pass

    def close(self, generation: Generation, *, keep: bool) -> None:
        pass

    def price(self, generation: Generation, batch: int) -> Price | None:
        return Price() if generation.use_cache and generation.mode != "sampled" else None

    def study(self, generation: Generation, draft: Draft, logits: Array) -> None:
        for node in reversed(range(ROOT, len(draft))) if generation.use_cache else ():  # the real text's row goes last
            with suppress(GenerationError):  # a row that is not numbers
                tokens, logprobs = likeliest(logits[node - ROOT], _SUCCESSORS)
                row = dict(zip(tokens, map(math.exp, logprobs), strict=True))
                for ending in _endings(generation, draft.branch(node)):
                    seen, earlier = self._table.pop(ending, (0, {}))
                    self._table[ending] = seen + 1, _blend(earlier, row, max(1 / (seen + 1), _LEAST_SHARE))
        while len(self._table) > MOST_ENDINGS:
            self._table.popitem(last=False)

    def forget(self) -> None:
        self._table.clear()

    def rank(self, questions: Sequence[Question]) -> list[list[list[Guess]]]:
        return [[self._guesses(each.generation, branch, each.count) for branch in each.branches] for each in questions]

    def _guesses(self, generation: Generation, branch: Branch, count: int) -> list[Guess]:
        successors: dict[int, float] = {}
        longest, matcher = 0, generation.matcher
        for ending in filter(self._table.__contains__, _endings(generation, branch)):
            successors, longest = _blend(successors, self._table[ending][1], _TRUST), len(ending)
        tokens = [token for token in successors if not matcher or matcher.allows(branch, token)]
        if not tokens:
            return []
        scores = logprobs = np.log([successors[token] for token in tokens])
        if generation.mode == "coupled":
            sharpened = (logprobs - logprobs.max()) / max(generation.pipeline.temperature, 1e-3)
            sharpened += math.log(
                sum(successors.values()) / np.exp(sharpened).sum()
            )  # unlisted tokens keep their share
            scores = sharpened + generation.noise.at(len(generation.tokens)).gumbel(len(branch), np.array(tokens))
        best = heapq.nlargest(count, zip(scores.tolist(), logprobs.tolist(), tokens, strict=True))
        return [
            Guess(token, (min(max(score, _LOWEST_SCORE), _HIGHEST_SCORE), max(logprob, _LOWEST_SCORE), longest))
            for score, logprob, token in best
        ]


def _endings(generation: Generation, branch: Sequence[int]) -> Iterator[Branch]:
    """The shortest first."""
    text = (*generation.tokens[-_LONGEST_ENDING:], *branch)[-_LONGEST_ENDING:]
    return (text[start:] for start in reversed(range(len(text))))


def _blend(earlier: dict[int, float], newer: dict[int, float], share: float) -> dict[int, float]:
    if not earlier:
        return newer
    mixed = {token: probability * (1 - share) for token, probability in earlier.items()}
    for token, probability in newer.items():
        mixed[token] = mixed.get(token, 0.0) + probability * share
    return dict(sorted(mixed.items(), key=itemgetter(1), reverse=True)[:_SUCCESSORS])
