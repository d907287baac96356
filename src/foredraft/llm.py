"""The public facade."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from foredraft.engine.driver import Driver
from foredraft.engine.request import Request, RequestOptions
from foredraft.engine.scheduler import Load
from foredraft.engine.stream import Stream
from foredraft.errors import RequestError, shown
from foredraft.grammar import GrammarCompiler
from foredraft.loading import Loaded, Settings, checked_lookahead, load
from foredraft.loading.settings import DraftChoice, ModelChoice
from foredraft.prompts import Prompt, prediction_ids, prompt_ids, template_variables
from foredraft.results import Result
from foredraft.sampling import VERIFIERS, SamplingParams

log = logging.getLogger("foredraft")

_REQUEST_OPTIONS = ("lookahead", "prediction", "use_cache", "chat_template_kwargs", "tools", "json_schema", "regex")


class LLM:
    """A language model that generates by speculative sampling, with exactly its own distribution.

    `model` is a Hugging Face Hub id, a folder, or a model that transformers has loaded, with its `tokenizer`. The
    defaults are the fastest setting. An LLM may be used from several threads at once, and their requests then share
    passes. docs/usage.md describes every argument and option.
    """

    def __init__(
        self,
        model: ModelChoice,
        *,
        tokenizer: object | None = None,
        draft: DraftChoice | Sequence[DraftChoice] | None = "auto",
        lookahead: int | str = "auto",
        verifier: str = "auto",
        weights: str = "original",
        draft_weights: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        device: str | None = None,
        dtype: str | None = None,
        compile_draft: bool = False,
        tensor_parallel: int | None = None,
    ) -> None:
        settings = Settings(
            tokenizer=tokenizer,
            draft=draft,
            lookahead=lookahead,
            verifier=verifier,
            weights=weights,
            draft_weights=draft_weights,
            backend=backend,
            threads=threads,
            revision=revision,
            max_context=max_context,
            cache_bytes=cache_bytes,
            device=device,
            dtype=dtype,
            compile_draft=compile_draft,
            tensor_parallel=tensor_parallel,
        )
        self._adopt(load(model, settings), settings)

    def _adopt(self, loaded: Loaded, settings: Settings) -> None:
        # Only the driver holds the engine, so that closing it frees the models.
        self._driver = Driver(loaded.engine)
        self._tokenizer = loaded.tokenizer
        self._vocab_size = loaded.vocab_size
        self._max_context = loaded.max_context
        self._eos_ids = loaded.eos_ids
        self._grammars = GrammarCompiler(loaded.tokenizer, loaded.vocab_size, loaded.eos_ids)
        self._sampling_defaults = MappingProxyType(dict(loaded.sampling_defaults))
        self._lookahead = checked_lookahead(settings.lookahead)
        self._verifier = VERIFIERS["coupled" if settings.verifier == "auto" else settings.verifier]
        self._explained_strings = False

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return self._max_context

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_chat_template

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The sampling options that the checkpoint sets."""
        return self._sampling_defaults

    def tokenize(
        self,
        prompt: Prompt,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """The token ids that a prompt becomes. One that leaves no room for a reply is a ContextLengthError."""
        variables = template_variables(chat_template_kwargs, tools)
        return prompt_ids(prompt, variables, self._tokenizer, self._vocab_size, self._max_context)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a string or a list of token ids, or answer a list of chat messages."""
        return self._results([prompt], options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Run the prompts together. Each result is what `generate` would give for that prompt alone."""
        if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
            raise RequestError(f"prompts is {shown(prompts)}; pass a list of prompts, or use generate")
        return self._results(list(prompts), options, numbered=True)

    def stream(
        self, prompt: Prompt, *, on_prefill: Callable[[int, int], object] | None = None, **options: Any
    ) -> Stream:
        """An iterator with a delta for each round; the last holds the result. Closing the stream cancels the request.

        `on_prefill(done, total)` is called after each chunk of the prompt, about once a second.
        """
        return self._streams([prompt], options, on_prefill=on_prefill)[0]

    def close(self) -> None:
        """Cancel every request, and free the models and caches."""
        self._driver.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _streams(
        self,
        prompts: Sequence[Prompt],
        options: Mapping[str, Any],
        *,
        choices: int = 1,
        lark: str | None = None,
        on_prefill: Callable[[int, int], object] | None = None,
    ) -> list[Stream]:
        """A checked but unstarted stream for each choice of each prompt. A prompt's first is what `stream` gives."""
        if on_prefill is not None and not callable(on_prefill):
            raise RequestError(f"on_prefill is {shown(on_prefill)}; it must be a function")
        checked, all_ids = self._options(options, lark), [self._prompt_ids(prompt, options) for prompt in prompts]
        variants = [dataclasses.replace(checked, choice=choice) for choice in range(choices)]
        return [
            Stream(self._driver, self._request(ids, variant), on_prefill, on_result=partial(self._explain, prompt))
            for prompt, ids in zip(prompts, all_ids, strict=True)
            for variant in variants
        ]

    def _step(self) -> bool:
        """Run one step for all the started streams, and say whether there were any."""
        return self._driver.step()

    def _load(self) -> Load:
        """Safe from any thread, and never waits for a step."""
        return self._driver.load()

    def _requests(self, prompts: Iterable[Prompt], options: Mapping[str, Any], numbered: bool = False) -> list[Request]:
        checked = self._options(options)
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                ids = self._prompt_ids(prompt, options)
            except RequestError as error:
                if numbered:
                    raise type(error)(f"prompts[{index}]: {error}") from None
                raise
            requests.append(self._request(ids, checked))
        return requests

    def _request(self, ids: Sequence[int], options: RequestOptions) -> Request:
        return Request(ids, options, self._tokenizer, self._vocab_size, self._max_context)

    def _prompt_ids(self, prompt: Prompt, options: Mapping[str, Any]) -> list[int]:
        template_kwargs, tools = options.get("chat_template_kwargs"), options.get("tools")
        return self.tokenize(prompt, chat_template_kwargs=template_kwargs, tools=tools)

    def _options(self, options: Mapping[str, Any], lark: str | None = None) -> RequestOptions:
        sampling = {name: value for name, value in options.items() if name not in _REQUEST_OPTIONS}
        lookahead, prediction, use_cache, template_kwargs, tools, json_schema, regex = map(
            options.get, _REQUEST_OPTIONS
        )
        if not isinstance(use_cache, (bool, type(None))):
            raise RequestError(f"use_cache is {shown(use_cache)}; it must be True or False")
        template_variables(template_kwargs, tools)  # a mistake here is not any one prompt's
        return RequestOptions(
            sampling=SamplingParams.resolve(sampling, self._sampling_defaults, self._vocab_size, _REQUEST_OPTIONS),
            verifier=self._verifier,
            eos_ids=self._eos_ids,
            lookahead=self._lookahead if lookahead is None else checked_lookahead(lookahead),
            prediction=prediction_ids(prediction, self._tokenizer, self._vocab_size),
            use_cache=use_cache is not False,
            grammar=self._grammars.compile(json_schema=json_schema, regex=regex, lark=lark),
        )

    def _results(self, prompts: Sequence[Prompt], options: Mapping[str, Any], numbered: bool = False) -> list[Result]:
        results = self._finish(self._requests(prompts, options, numbered))
        for prompt, result in zip(prompts, results, strict=True):
            self._explain(prompt, result)
        return results

    def _explain(self, prompt: Prompt, result: Result) -> None:
        """Say, once, why a chat model had nothing to add to a bare question."""
        ended_at_once = len(result.token_ids) == 1 and result.token_ids[0] in self._eos_ids
        if ended_at_once and isinstance(prompt, str) and self.has_chat_template and not self._explained_strings:
            self._explained_strings = True
            log.warning('The reply is empty. A string is only continued; ask with [{"role": "user", "content": ...}].')

    def _finish(self, requests: Sequence[Request]) -> list[Result]:
        with self._driver.running(requests):
            streams = [Stream(self._driver, request, submitted=True) for request in requests]
            return [delta.result for stream in streams for delta in stream if delta.result]
