"""The parts of a loaded LLM, and engines made of them. No other module of the audit looks inside an LLM."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.backends.cpu.model import NativeModel
from foredraft.core import Model
from foredraft.drafters import LookupSource, ModelSource, SelfSource, Source, Target
from foredraft.drafters.vocabulary import Vocabulary
from foredraft.engine.driver import Driver
from foredraft.engine.request import Request
from foredraft.engine.stream import Stream
from foredraft.llm import LLM
from foredraft.loading import Settings, assemble
from foredraft.results import Delta
from foredraft.sampling import SamplingParams, Verifier

_LONGEST_TEXT = 512


@dataclass(frozen=True)
class DraftModel:
    name: str
    model: Model
    vocabulary: Vocabulary
    is_copy: bool

    def source(self, target: Target) -> Source:
        return SelfSource(self.model, target) if self.is_copy else ModelSource(self.model, self.vocabulary, target)


class Subject:
    """`drafts` is what the LLM was loaded with, and serves to name its draft models."""

    def __init__(self, llm: LLM, drafts: Sequence[str]) -> None:
        engine = llm._driver._engine
        assert engine is not None
        sources = engine._drafter._sources
        models = [source for source in sources if isinstance(source, ModelSource)]
        names = [name for name in dict.fromkeys(drafts) if name not in ("lookup", "none")]
        if len(names) > len(models):
            names.remove("auto")  # it found no model
        self._llm = llm
        self._context = min(llm.max_context, _LONGEST_TEXT)
        self.driver = llm._driver
        self.target: Model = engine._target
        self.is_invariant = isinstance(self.target, NativeModel)
        """Whether a position's logits are the same bits in any pass."""
        self.max_context = llm.max_context
        self.has_lookup = any(type(source) is LookupSource for source in sources)
        self.drafts = [
            DraftModel(name, source._model, source._vocabulary, isinstance(source, SelfSource))
            for name, source in zip(names, models, strict=True)
        ]

    def prompt(self, text: str, *, as_message: bool) -> list[int]:
        """Its tokens, less the first few if that is what it takes to leave half the context free."""
        tokenizer = self._llm._tokenizer
        if as_message and tokenizer.has_chat_template:
            ids = tokenizer.encode_chat([{"role": "user", "content": text}])
        else:
            ids = tokenizer.encode(text)
        return self._llm.tokenize(ids[-(self._context // 2) :])

    def driver_for(self, target: Target, drafts: Sequence[DraftModel], *, lookup: bool) -> Driver:
        sources = [draft.source(target) for draft in drafts] + ([LookupSource()] if lookup else [])
        return Driver(assemble(target, sources, Settings(max_context=self._context))[0])

    def run(
        self, driver: Driver, verifier: Verifier, jobs: Sequence[tuple[list[int], int]], options: Mapping[str, Any]
    ) -> list[list[Delta]]:
        """The rounds of each prompt with its seed, as one batch. The checkpoint's sampling defaults play no part."""
        llm = self._llm
        neutral = dataclasses.asdict(SamplingParams())
        shared = llm._options({name: neutral[name] for name in llm.sampling_defaults} | dict(options))
        requests = []
        for prompt, seed in jobs:
            own = dataclasses.replace(
                shared, verifier=verifier, sampling=dataclasses.replace(shared.sampling, seed=seed)
            )
            requests.append(Request(prompt, own, llm._tokenizer, llm._vocab_size, self._context))
        with driver.running(requests):
            return [list(Stream(driver, request, submitted=True)) for request in requests]


def guesses_judged(runs: Sequence[Sequence[Delta]]) -> tuple[int, int]:
    """How many guesses were kept, and how many were replaced."""
    origins = [origin for rounds in runs for delta in rounds for origin in delta.origins]
    return origins.count("accepted"), origins.count("corrected")
