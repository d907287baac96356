"""From a prompt and keywords to requests that are ready to submit. None of this touches the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from foredraft.chat.splitting import THINKING, Phase
from foredraft.engine.options import (
    REQUEST_OPTIONS,
    RequestOptions,
    checked_lookahead,
    count,
    flag,
    one_of,
    prompt_options,
)
from foredraft.engine.request import Request
from foredraft.grammar import GrammarCompiler, Matcher
from foredraft.grammar.calls import reply_grammar
from foredraft.grammar.thoughts import ThoughtMatcher, ThoughtTokens
from foredraft.sampling import SamplingParams, Verifier
from foredraft.text import Tokenizer
from foredraft.text.dialect import Dialect, PromptOptions
from foredraft.text.encoder import TurnCache
from foredraft.text.prompts import Prompt, infill_tokens, prediction_ids, prompt_ids


@dataclass(frozen=True)
class Preparer:
    """Makes requests for one model with one chat template. Safe to share between threads."""

    tokenizer: Tokenizer
    vocab_size: int
    max_context: int
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    lookahead: int | None
    verifier: Verifier

    @cached_property
    def dialect(self) -> Dialect:
        return Dialect(self.tokenizer)

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        given = {name: value for name, value in keywords.items() if name not in REQUEST_OPTIONS}
        sampling = SamplingParams.resolve(given, self.sampling_defaults, self.vocab_size, REQUEST_OPTIONS)
        prompt, lookahead = prompt_options(keywords), keywords.get("lookahead")
        separate = one_of(keywords, "reasoning_format", ("inline", "separate")) == "separate"
        budget = count(keywords, "max_reasoning_tokens")
        free_thought = separate or budget is not None
        if prompt.effort == "none" and not self.dialect.thinking.optional:
            budget = 0
        schema, regex = keywords.get("json_schema"), keywords.get("regex")
        grammar = reply_grammar(self._grammars, self.dialect, prompt.offer, schema, regex)
        if grammar:  # a free thought is only for a model that thinks, or for a reply that may be any text anyway
            allows_any_text = grammar.has_calls and not prompt.offer.required and schema is None
            free_thought = allows_any_text or (free_thought and self.dialect.thinking.known)
        return RequestOptions(
            sampling=sampling,
            verifier=self.verifier,
            eos_ids=self.eos_ids if prompt.suffix is None else self.eos_ids | infill_tokens(self.tokenizer).ends,
            lookahead=self.lookahead if lookahead is None else checked_lookahead(lookahead),
            prediction=prediction_ids(keywords.get("prediction"), self.tokenizer, self.vocab_size),
            use_cache=flag(keywords, "use_cache", default=True),
            grammar=grammar,
            prompt=prompt,
            max_reasoning_tokens=budget,
            free_thought=free_thought,
        )

    def prompt_ids(self, prompt: Prompt, options: PromptOptions, cache: TurnCache | None) -> list[int]:
        return prompt_ids(prompt, options, self.dialect, self.vocab_size, self.max_context, cache)

    def choices(self, prompt: Prompt, options: RequestOptions, number: int, cache: TurnCache | None) -> list[Request]:
        ids = self.prompt_ids(prompt, options.prompt, cache)
        start = self.dialect.phase_after(ids, options.prompt)
        new_reader = partial(self.dialect.reader, ids, start, options.prompt.offer, options.sampling.stop)
        new_matcher = self._matcher_for(options, start, written_by_caller=isinstance(prompt, str))
        limits = self.vocab_size, self.max_context
        return [Request(ids, options, choice, new_reader(), new_matcher, *limits) for choice in range(number)]

    def _matcher_for(
        self, options: RequestOptions, start: Phase, *, written_by_caller: bool
    ) -> Callable[[frozenset[int]], Matcher] | None:
        """What makes a request's matcher from its stop tokens, if anything constrains it."""
        grammar, budget, limit = options.grammar, options.max_reasoning_tokens, options.sampling.max_tokens
        if grammar is None:
            if budget is None or start is Phase.VERBATIM or budget >= (self.max_context if limit is None else limit):
                return None
        elif start in THINKING:
            if written_by_caller and not options.free_thought:
                return partial(Matcher, grammar)
        elif not (start is Phase.START and options.free_thought):
            return partial(Matcher, grammar)
        self._thought_tokens.index()
        return partial(ThoughtMatcher, grammar, tokens=self._thought_tokens, start=start, budget=budget)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer, self.vocab_size, self.eos_ids)

    @cached_property
    def _thought_tokens(self) -> ThoughtTokens:
        return ThoughtTokens(self.dialect, self.vocab_size)
