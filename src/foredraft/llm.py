"""The public `LLM` class, a thin facade over a session."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from foredraft.engine.relay import Relay
from foredraft.engine.request import Request
from foredraft.engine.session import OnPrefill, Stream
from foredraft.errors import GenerationError, RequestError, shown
from foredraft.loading import Settings, load
from foredraft.loading.settings import DraftChoice, ModelChoice, ModelName
from foredraft.results import Delta, Result
from foredraft.text.prompts import Prompt

log = logging.getLogger("foredraft")


class LLM:
    """A language model that generates by speculative sampling, with exactly its own distribution.

    `model` is a Hugging Face Hub id, a folder, a GGUF file, `owner/model-GGUF:TAG`, `ollama:NAME`, or a model that
    transformers has loaded, with its `tokenizer`.
    `adapter` names a PEFT LoRA to merge into it. The defaults are the fastest setting. An LLM may be used from several
    threads at once, and their requests then share passes. docs/usage.md describes every argument and option.
    """

    def __init__(
        self,
        model: ModelChoice,
        *,
        adapter: ModelName | None = None,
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
            adapter=adapter,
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
        self._session = load(model, settings)
        self._relay = Relay(self._session)
        self._explained_strings = False

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its reply together."""
        return self._session.max_context

    @property
    def has_chat_template(self) -> bool:
        return self._session.has_chat_template

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """The sampling options that the checkpoint sets."""
        return self._session.sampling_defaults

    def tokenize(
        self,
        prompt: Prompt,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> list[int]:
        """The token ids that a prompt becomes with these options of `generate`.

        One that leaves no room for a reply is a ContextLengthError.
        """
        if options:
            self._session.options(options | {"tools": tools})  # which names any that is misspelt
        return self._session.tokenize(prompt, chat_template_kwargs, tools, None, **options)

    def detokenize(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of token ids. Special tokens are left out, as they are from a result, unless `special`."""
        return self._session.detokenize(ids, special=special)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a string or a list of token ids, or answer a list of chat messages."""
        return self._results([prompt], [self._request(prompt, options)])[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], *, per_prompt: Iterable[Mapping[str, Any]] | None = None, **options: Any
    ) -> list[Result]:
        """Run the prompts together. Each result is what `generate` would give for that prompt alone.

        `per_prompt` holds each prompt's own options, which beat those that all share.
        """
        if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
            raise RequestError(f"prompts is {shown(prompts)}; pass a list of prompts, or use generate")
        prompts, requests = list(prompts), []
        overrides = _one_each(per_prompt, len(prompts))
        shared = None if overrides and all(overrides) else self._session.options(options)
        for index, (prompt, own) in enumerate(zip(prompts, overrides, strict=True)):
            try:
                checked = shared if shared and not own else self._session.options({**options, **own})
                requests.append(self._session.request(prompt, checked))
            except RequestError as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return self._results(prompts, requests)

    def stream(self, prompt: Prompt, *, on_prefill: OnPrefill | None = None, **options: Any) -> Stream:
        """An iterator with a delta for each round; the last holds the result. Closing the stream cancels the request.

        `on_prefill(done, total)` is called after each chunk of the prompt, about once a second.
        """
        _check_callback(on_prefill)
        request = self._request(prompt, options)
        return Stream(self._session, request, on_prefill, on_result=partial(self._explain, prompt))

    async def agenerate(self, prompt: Prompt, **options: Any) -> Result:
        """`generate` for asyncio. Cancelling the task cancels the request."""
        async with aclosing(self.astream(prompt, **options)) as deltas:
            async for delta in deltas:
                if delta.result:
                    return delta.result
        raise GenerationError("the request was cancelled before it finished; send it again")

    async def astream(
        self, prompt: Prompt, *, on_prefill: OnPrefill | None = None, **options: Any
    ) -> AsyncGenerator[Delta]:
        """`stream` for asyncio. Closing it, or cancelling the task that waits on it, cancels the request."""
        _check_callback(on_prefill)
        request = await asyncio.to_thread(self._request, prompt, options)  # templates and grammars take time
        async with aclosing(self._relay.stream(request, on_prefill)) as deltas:
            async for delta in deltas:
                if delta.result:
                    self._explain(prompt, delta.result)
                yield delta

    def close(self) -> None:
        """Cancel every request, and free the models and caches."""
        self._session.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, options: Mapping[str, Any]) -> Request:
        return self._session.request(prompt, self._session.options(options))

    def _results(self, prompts: Sequence[Prompt], requests: Sequence[Request]) -> list[Result]:
        results = [delta.result for deltas in self._session.run(requests) for delta in deltas if delta.result]
        for prompt, result in zip(prompts, results, strict=True):
            self._explain(prompt, result)
        return results

    def _explain(self, prompt: Prompt, result: Result) -> None:
        """Say, once, why a chat model had nothing to add to a bare question."""
        ended_at_once = len(result.token_ids) == 1 and result.token_ids[0] in self._session.eos_ids
        if ended_at_once and isinstance(prompt, str) and self.has_chat_template and not self._explained_strings:
            self._explained_strings = True
            log.warning('The reply is empty. A string is only continued; ask with [{"role": "user", "content": ...}].')


def _check_callback(on_prefill: object) -> None:
    if on_prefill is not None and not callable(on_prefill):
        raise RequestError(f"on_prefill is {shown(on_prefill)}; it must be a function")


def _one_each(per_prompt: object, prompts: int) -> list[Mapping[str, Any]]:
    if per_prompt is None:
        return [{}] * prompts
    given: list[Any] = list(per_prompt) if isinstance(per_prompt, Iterable) else [per_prompt]
    if len(given) != prompts or not all(isinstance(options, Mapping) for options in given):
        raise RequestError(f"per_prompt is {shown(per_prompt)}; give a dictionary for each of the {prompts} prompts")
    return given
