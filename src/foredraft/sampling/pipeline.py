"""The one path from a row of logits to the distribution that is sampled, for target and draft alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft.core import Array, Distribution, PickRule
from foredraft.sampling import arrays, selection
from foredraft.sampling.distributions import normalised, point_mass
from foredraft.sampling.params import SamplingParams
from foredraft.sampling.penalties import Penalties
from foredraft.sampling.shortlist import LONGEST, Shortlist, shortlist

_RULE_TEMPERATURES = 1e-6, 1e6
"""Beyond these, float32 is not enough."""


class Constraint(Protocol):
    """Limits which tokens may come next, as a grammar does."""

    def ruled_out(self, branch: Sequence[int]) -> NDArray[np.bool_]:
        """For each token of the vocabulary, whether it may not follow `branch`. The caller must not change it."""


class LogitsPipeline:
    """One request's sampling options and history.

    A result depends only on the logits and the tokens before their row, whether those came through `extend` or as
    `branch`: the drafted tokens between the emitted text and the row.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        stop_ids: frozenset[int],
        vocab_size: int,
        constraint: Constraint | None = None,
    ) -> None:
        self._params = params
        self.temperature = params.temperature
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._emitted = 0
        self._stop_ids = arrays.integers(token for token in stop_ids if 0 <= token < vocab_size)
        finite_bias = {token: bias for token, bias in params.logit_bias.items() if bias != -math.inf}
        self._biased_ids = arrays.integers(finite_bias)
        self._biases = arrays.floats(finite_bias.values())
        self._banned_ids = arrays.integers(params.logit_bias.keys() - finite_bias.keys())
        penalised = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        self._penalties = Penalties(params, prompt_ids, vocab_size) if penalised else None
        self.rule: PickRule | None = None
        """The whole pipeline, if it is simple enough for an accelerator to pick by."""
        lowest, highest = _RULE_TEMPERATURES
        is_simple = not (params.logit_bias or penalised or params.min_tokens or constraint)
        if is_simple and (params.temperature == 0 or lowest <= params.temperature <= highest):
            top_k = params.top_k if params.top_k < vocab_size else 0
            self.rule = PickRule(params.temperature, top_k, params.top_p, params.min_p)

    def extend(self, tokens: Sequence[int]) -> None:
        """Record emitted tokens."""
        self._emitted += len(tokens)
        if self._penalties:
            self._penalties.extend(tokens)

    def distribution(self, logits: Array, branch: Sequence[int] = ()) -> Distribution:
        return self.shape(self.adjust(logits, branch))

    def adjust(self, logits: Array, branch: Sequence[int] = ()) -> Array:
        """Scores after bias, penalties, `min_tokens` and the constraint. They may share memory with `logits`."""
        # A draft's embeddings can be padded to another size than the target's.
        if len(logits) > self._vocab_size:
            logits = logits[: self._vocab_size]
        too_early_to_stop = self._emitted + len(branch) < self._params.min_tokens
        adjusted = self._params.logit_bias or self._penalties or too_early_to_stop or self._constraint
        if len(logits) == self._vocab_size and not adjusted:
            return logits

        scores = arrays.full_beside(logits, self._vocab_size, -math.inf)  # float64, so that no penalty overflows
        scores[: len(logits)] = logits
        if len(self._biased_ids):
            scores[arrays.beside(scores, self._biased_ids)] += arrays.beside(scores, self._biases)
        if self._penalties:
            self._penalties.apply(scores, branch)
        arrays.rule_out(scores, self._banned_ids)
        if too_early_to_stop:
            arrays.rule_out(scores, self._stop_ids)
        if self._constraint:
            arrays.rule_out(scores, self._constraint.ruled_out(branch))
        return scores

    def shape(self, scores: Array) -> Distribution:
        """The distribution after temperature, top-k, top-p and min-p."""
        params = self._params
        if params.temperature == 0:
            return point_mass(selection.winner(scores))
        top_k = params.top_k if params.top_k < len(scores) else 0
        if arrays.on_device(scores) and (0 < top_k <= LONGEST or (not top_k and (params.top_p < 1 or params.min_p))):
            best = shortlist(scores, top_k or LONGEST, params.temperature)
            if self._ends_within(best, top_k):
                return self._truncated(best.scores, best.highest, top_k, best.ids, None if top_k else best.total)
        return self._truncated(scores, selection.highest(scores), top_k)

    def _truncated(
        self, scores: Array, highest: float, top_k: int, ids: Array | None = None, total: float | None = None
    ) -> Distribution:
        """Apply top-k, temperature, top-p and min-p.

        If `scores` are only the best of a row, `ids` gives their tokens and `total` is the whole row's weight.
        """
        params = self._params
        # Temperature keeps the order of scores, so top-k can go first and spare most of the exponentials.
        if top_k:
            kept = selection.best(scores, top_k)
            scores, ids = scores[kept], kept if ids is None else ids[kept]
        weights = arrays.softmax_weights(scores, highest, params.temperature)
        if params.top_p < 1:
            kept = selection.nucleus(scores, weights, params.top_p * (total or arrays.total(weights)))
            kept = kept[self._passes_min_p(weights[kept])]
        else:
            kept = arrays.true_indices(self._passes_min_p(weights))
        if len(kept) < len(weights):
            weights = weights[kept]
        return normalised(kept if ids is None else ids[kept], weights)

    def _ends_within(self, best: Shortlist, top_k: int) -> bool:
        """Whether truncation drops every token that is not on the shortlist."""
        params = self._params
        floor = arrays.softmax_weights(np.array([best.floor], best.scores.dtype), best.highest, params.temperature)
        if top_k or not len(best.ids):
            return len(best.ids) >= max(top_k, 1) or best.floor == -math.inf
        listed = arrays.total(arrays.softmax_weights(best.scores, best.highest, params.temperature))
        return not self._passes_min_p(floor)[0] or (params.top_p < 1 and listed >= params.top_p * best.total)

    def _passes_min_p(self, weights: Array) -> Array:
        """Which tokens min-p keeps. The likeliest token's weight is one, so a weight is the ratio that it bounds."""
        possible = weights > 0
        return possible & (weights >= self._params.min_p) if self._params.min_p else possible
