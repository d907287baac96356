"""What an audit examines: the models of a session, and further sessions over those same models."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.backends.graph_model import GraphModel
from foredraft.core import Model
from foredraft.drafters import DraftSource, HeadSource, LookupSource, ModelSource, SelfSource, TargetState
from foredraft.drafters.vocabulary import Vocabulary
from foredraft.engine.session import Session
from foredraft.loading import Settings, assemble
from foredraft.results import Delta
from foredraft.sampling import SamplingParams, Verifier
from foredraft.text.dialect import Dialect, PromptOptions
from foredraft.text.prompts import prompt_ids

_LONGEST_TEXT = 512


@dataclass(frozen=True)
class DraftModel:
    name: str
    model: Model
    vocabulary: Vocabulary
    is_copy: bool
    head: HeadSource | None = None

    def source(self, target: TargetState) -> DraftSource:
        if self.head:
            return self.head.again(target)
        return SelfSource(self.model, target) if self.is_copy else ModelSource(self.model, self.vocabulary, target)


class Subject:
    """A session under audit. `drafts` is the argument that it was loaded with, which gives its draft models' names."""

    def __init__(self, session: Session, drafts: Sequence[str]) -> None:
        sources = session.engine.drafter.sources
        models = [source for source in sources if isinstance(source, ModelSource)]
        names = [name for name in dict.fromkeys(drafts) if name not in ("lookup", "recycle", "none")]
        if len(names) > len(models):
            names.remove("auto")  # it found no model
        self.session = session
        self._context = min(session.max_context, _LONGEST_TEXT)
        self.target: Model = session.engine.target
        self.is_invariant = isinstance(self.target, GraphModel)
        """Whether a position's logits are the same bits in any pass."""
        self.max_context = session.max_context
        self.has_lookup = any(type(source) is LookupSource for source in sources)
        self.drafts = [
            DraftModel(name, source.model, source.vocabulary, isinstance(source, SelfSource), _as_head(source))
            for name, source in zip(names, models, strict=True)
        ]

    def prompt(self, text: str, *, as_message: bool) -> list[int]:
        """The text's token ids, cut from the front so that they leave half the context free."""
        session = self.session
        prompt = [{"role": "user", "content": text}] if as_message and session.has_chat_template else text
        ids = prompt_ids(prompt, PromptOptions(), Dialect(session.tokenizer), session.vocab_size, sys.maxsize)
        return ids[-(self._context // 2) :]

    def session_with(self, target: TargetState, drafts: Sequence[DraftModel], *, lookup: bool) -> Session:
        sources = [draft.source(target) for draft in drafts] + ([LookupSource()] if lookup else [])
        settings = Settings(max_context=self._context)
        return assemble(target, sources, self.session.tokenizer, settings, self.session.eos_ids)


def _as_head(source: DraftSource) -> HeadSource | None:
    return source if isinstance(source, HeadSource) else None


def run_jobs(
    session: Session, verifier: Verifier, jobs: Sequence[tuple[list[int], int]], keywords: Mapping[str, Any]
) -> list[list[Delta]]:
    """Run each prompt with its seed, as one batch. The checkpoint's sampling defaults play no part."""
    neutral = dataclasses.asdict(SamplingParams())
    shared = session.options({name: neutral[name] for name in session.sampling_defaults} | dict(keywords))
    requests = []
    for prompt, seed in jobs:
        sampling = dataclasses.replace(shared.sampling, seed=seed)
        requests.append(session.request(prompt, dataclasses.replace(shared, verifier=verifier, sampling=sampling)))
    return session.run(requests)


def guesses_judged(runs: Sequence[Sequence[Delta]]) -> tuple[int, int]:
    """How many guesses were kept, and how many were replaced."""
    origins = [origin for rounds in runs for delta in rounds for origin in delta.origins]
    return origins.count("accepted"), origins.count("corrected")
