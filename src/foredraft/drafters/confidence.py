"""Turning a row of a draft model's logits into guesses, each with the features that predict its acceptance."""

from __future__ import annotations

import math
from collections.abc import Sequence

from foredraft.core import Array
from foredraft.drafters.calibration import Prior
from foredraft.drafters.generation import Generation, Mode
from foredraft.drafters.source import Branch, Guess
from foredraft.errors import GenerationError
from foredraft.sampling import likeliest, perturbed, pick, probability

_CLEAR_LEAD = 6.0
_LOWEST_LOGPROB = -8.0
_USUAL_EVIDENCE = (2.5, 0.0, -0.6), (0.0, 2.5, -2.2), (0.0, 3.5, -3.0), (0.0, 4.5, -3.6)

# The weights are for: the bias; the lead over the best rival, the shortfall behind it, and the log-probability; then
# whether the hint is the same token, the hint's chance if so, and its chance if not.
PRIORS: dict[Mode, Prior] = {
    "greedy": Prior(0.7, (0.2, 0.6, -0.1, 1.0, 0.3, 0.6, -0.4)),
    "coupled": Prior(0.7, (-0.3, 0.5, -0.4, 0.45, 0.0, 1.3, -0.3)),
    "sampled": Prior(0.7, (1.8, 0.0, 0.0, 0.6, 0.0, 1.3, -0.3)),
}


def guesses_from(logits: Array, generation: Generation, branch: Branch, count: int) -> list[Guess]:
    """Up to `count` guesses for the token after `branch`, best first. Logits that are not numbers give none."""
    pipeline, noise, depth = generation.pipeline, generation.noise.at(len(generation.tokens)), len(branch)
    try:
        scores = pipeline.adjust(logits, branch)
        if generation.mode == "greedy":
            tokens, logprobs = likeliest(scores, max(count, 2))
            return _ranked(tokens, logprobs, logprobs)[:count]
        distribution = pipeline.shape(scores)
    except GenerationError:
        return []
    if generation.mode == "sampled":
        token = generation.verifier.propose(distribution, noise, depth)
        return [Guess(token, (0.0, 0.0, _bounded(math.log(probability(distribution, token)))), distribution)]
    # The noise is the target's too, so the gaps between perturbed scores tell how wrong the draft can afford to be.
    tokens, noisy = perturbed(distribution, noise, depth, max(count, 2))
    return _ranked(tokens, noisy, [math.log(probability(distribution, token)) for token in tokens])[:count]


def unseen_guesses(stand_ins: Sequence[int]) -> list[Guess]:
    """For tokens that are still on an accelerator. Only its rank is known, so each gets that rank's usual evidence."""
    return [Guess(token, evidence) for token, evidence in zip(stand_ins, _USUAL_EVIDENCE, strict=False)]


def chance_of_guessing(logits: Array, generation: Generation, position: int) -> float:
    """How likely a guess from these logits was to be the text's token at `position`, leaving penalties aside."""
    token = generation.tokens[position]
    try:
        distribution = generation.pipeline.shape(logits)
    except GenerationError:
        return 0.0
    if generation.mode == "sampled":  # over the target's own tokens, the mean of this is the acceptance rate
        return min(
            1.0, probability(distribution, token) / generation.probabilities[position - generation.prompt_length]
        )
    return float(pick(distribution, generation.noise.at(position), 0) == token)


def _ranked(tokens: list[int], scores: list[float], logprobs: list[float]) -> list[Guess]:
    lead = min(scores[0] - scores[1], _CLEAR_LEAD) if len(scores) > 1 else _CLEAR_LEAD
    return [
        Guess(token, (0.0 if rank else lead, min(scores[0] - score, _CLEAR_LEAD), _bounded(logprob)))
        for rank, (token, score, logprob) in enumerate(zip(tokens, scores, logprobs, strict=True))
    ]


def _bounded(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
