"""Repetition, presence and frequency penalties."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from foredraft.core import Array
from foredraft.sampling import arrays
from foredraft.sampling.params import SamplingParams


class Penalties:
    """One request's token counts, kept in arrays so that a row costs no Python work per token of history."""

    def __init__(self, params: SamplingParams, prompt_ids: Sequence[int], vocab_size: int) -> None:
        self._params = params
        self._seen = set(prompt_ids) if params.repetition_penalty != 1 else set()
        self._seen_ids = arrays.integers(self._seen)
        self._output_counts = np.zeros(vocab_size)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._output_counts[token] += 1
        if new := set(tokens) - self._seen:
            self._seen |= new
            self._seen_ids = np.append(self._seen_ids, arrays.integers(new))

    def apply(self, scores: Array, branch: Sequence[int]) -> None:
        """Penalise `scores` in place, as if `branch` had been emitted too."""
        repeats = Counter(branch)
        drafted_ids = arrays.integers(repeats)
        seen_counts = self._output_counts[self._seen_ids]
        drafted_counts = self._output_counts[drafted_ids] + arrays.floats(repeats.values())
        seen_ids, drafted_ids = arrays.beside(scores, self._seen_ids), arrays.beside(scores, drafted_ids)
        # Both groups start from unpenalised scores, so a token in both is penalised once, with its whole count.
        seen = self._penalised(scores[seen_ids], arrays.beside(scores, seen_counts))
        drafted = self._penalised(scores[drafted_ids], arrays.beside(scores, drafted_counts))
        scores[seen_ids] = seen
        scores[drafted_ids] = drafted

    def _penalised(self, scores: Array, counts: Array) -> Array:
        params = self._params
        scores = arrays.where(scores > 0, scores / params.repetition_penalty, scores * params.repetition_penalty)
        return arrays.where(counts > 0, scores - (params.presence_penalty + params.frequency_penalty * counts), scores)
