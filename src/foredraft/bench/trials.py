"""Timing one contender on one prompt."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from foredraft.bench.contenders import CountedModel
from foredraft.engine.session import Session
from foredraft.text.prompts import Prompt

T = TypeVar("T")


@dataclass(frozen=True)
class Trial:
    """One timed reply. The `decode_` fields and `passes` leave out the first output; other counts include it."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    first_token_seconds: float
    decode_seconds: float
    decode_tokens: int
    decode_calls: int
    drafted: int
    accepted: int
    corrected: int
    passes: dict[str, list[list[int]]]
    """For each model that ran, pairs of a number of rows and how many passes had that many."""

    @property
    def decoding(self) -> tuple[float, int]:
        return self.decode_seconds, self.decode_tokens

    @property
    def end_to_end(self) -> tuple[float, int]:
        return self.first_token_seconds + self.decode_seconds, len(self.token_ids)


def run_trial(
    session: Session, prompt: Prompt, models: Sequence[CountedModel] = (), *, warm: bool = False, **options: Any
) -> Trial:
    """Generate with nothing cached, counting the passes of `models`. Unless `warm`, recycling starts afresh too."""
    session.engine.scheduler.forget_prefixes()
    for source in () if warm else session.engine.drafter.sources:
        source.forget()
    with closing(session.stream(prompt, **options)) as stream:
        deltas = [next(stream)]
        for model in models:  # the engine runs only while it is asked for output, so no later pass is lost
            model.passes.clear()
        deltas += stream
    session.engine.scheduler.forget_prefixes()
    result = deltas[-1].result
    assert result is not None
    return Trial(
        text=result.text,
        token_ids=result.token_ids,
        prompt_tokens=result.stats.prompt_tokens,
        first_token_seconds=result.stats.prefill_seconds,
        decode_seconds=result.stats.decode_seconds,
        decode_tokens=len(result.token_ids) - len(deltas[0].token_ids),
        decode_calls=len(deltas) - 1,
        drafted=result.stats.drafted,
        accepted=result.stats.accepted,
        corrected=sum(delta.origins.count("corrected") for delta in deltas),
        passes={model.name: sorted(map(list, model.passes.items())) for model in models if model.passes},
    )


def in_turn(contenders: Sequence[T], turn: int) -> list[T]:
    """The contenders, rotated so that a different one goes first each turn and none always gains by its place."""
    first = turn % len(contenders)
    return [*contenders[first:], *contenders[:first]]
