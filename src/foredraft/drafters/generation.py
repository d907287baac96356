"""What a drafter may know about the request that it drafts for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

from foredraft.core import Cache, PickRule
from foredraft.grammar import Matcher
from foredraft.sampling import LogitsPipeline, Noise, Verifier

Mode: TypeAlias = Literal["greedy", "coupled", "sampled"]
"""How guesses are drawn and verified. A draft's confidence means something different in each."""


class Generation(Protocol):
    """A read-only view of a running request, which alone changes any of this. Sources key their own state by it."""

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt, then the output so far."""

    @property
    def prompt_length(self) -> int: ...

    @property
    def generated(self) -> int:
        """The number of output tokens so far."""

    @property
    def remaining(self) -> int:
        """The most tokens that may still be generated."""

    @property
    def pending(self) -> int:
        """The number of tokens that the target has yet to read: one while decoding, more during prefill."""

    @property
    def lookahead(self) -> int | None:
        """A fixed number of tokens to draft. None leaves it to the planner."""

    @property
    def prediction(self) -> Sequence[int]:
        """The tokens that the user expects the reply to resemble."""

    @property
    def use_cache(self) -> bool:
        """Whether the request may share state with others."""

    @property
    def cache(self) -> Cache:
        """The target's. A source may add tentative rows, if it drops them before the target's pass."""

    @property
    def inherited(self) -> float:
        """About how many tokens earlier requests generated on the prefix that this one found in the cache."""

    @property
    def mode(self) -> Mode: ...

    @property
    def verifier(self) -> Verifier: ...

    @property
    def noise(self) -> Noise: ...

    @property
    def pipeline(self) -> LogitsPipeline: ...

    @property
    def matcher(self) -> Matcher | None:
        """The request's place in its grammar, if it has one."""

    @property
    def probabilities(self) -> Sequence[float]:
        """In sampled mode, the target's probability of each output token."""

    def stops_after(self, branch: Sequence[int]) -> bool:
        """Whether a draft must end with `branch`: at an end token, the end of its grammar, or of the time for masks."""


def pick_rule(generation: Generation) -> PickRule | None:
    """How an accelerator can pick this generation's tokens, if it can. That holds for the whole generation."""
    return generation.pipeline.rule if generation.verifier.coupled else None
