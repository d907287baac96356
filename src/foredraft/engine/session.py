"""A loaded model that takes requests. The library, the server and every command generate through a session."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeAlias

from foredraft.engine.loop import Engine
from foredraft.engine.options import RequestOptions, prompt_options
from foredraft.engine.preparation import Preparer
from foredraft.engine.request import PrefillProgress, Request
from foredraft.engine.scheduler import Occupancy
from foredraft.errors import ForedraftError, GenerationError, RequestError
from foredraft.results import Delta, Result
from foredraft.sampling import Verifier
from foredraft.text import Tokenizer
from foredraft.text.encoder import TurnCache
from foredraft.text.prompts import Prompt, checked_ids

OnPrefill: TypeAlias = Callable[[int, int], object]
"""Called after each chunk of a prompt, with the number of tokens read so far and the total."""

_CLOSED = "this LLM is closed; make a new one"
_RECHECK_SECONDS = 0.5
"""A waiting thread looks again after this, in case a Ctrl-C cost it its wake-up."""


class Session:
    """An engine with its tokenizer and defaults, which any number of threads may share.

    Prepare a request with `options` and `request`, then `submit` it, and call `step` and `poll` until it is done.
    `stream` and `run` do that for the caller. A session has no thread of its own: whichever caller needs output next
    steps the engine for all the requests.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        *,
        max_context: int,
        eos_ids: frozenset[int],
        sampling_defaults: Mapping[str, Any],
        lookahead: int | None,
        verifier: Verifier,
    ) -> None:
        self.vocab_size = engine.target.vocab_size
        self.max_context = max_context
        self.sampling_defaults: Mapping[str, Any] = MappingProxyType(dict(sampling_defaults))
        self._preparer = Preparer(
            tokenizer, self.vocab_size, max_context, eos_ids, self.sampling_defaults, lookahead, verifier
        )
        self._engine: Engine | None = engine
        """The only reference to the models, so that closing frees them."""
        self._closed = False
        # Always taken directly: a Condition's own `with` is Python code, which a Ctrl-C can cut in two.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._inside: int | None = None
        """The thread that is running the engine."""

    @property
    def engine(self) -> Engine:
        """For looking at the models and draft sources. Only the session may step it."""
        if (engine := self._engine) is None or self._closed:
            raise RequestError(_CLOSED)
        return engine

    @property
    def tokenizer(self) -> Tokenizer:
        return self._preparer.tokenizer

    @property
    def eos_ids(self) -> frozenset[int]:
        return self._preparer.eos_ids

    @property
    def has_chat_template(self) -> bool:
        return self.tokenizer.has_chat_template

    @property
    def thinks(self) -> bool:
        """Whether the chat template, or the checkpoint's `response_template`, provides for thoughts."""
        return self._preparer.dialect.thinking.vouched

    @property
    def fills_in(self) -> bool:
        """Whether the model has tokens for filling in the middle, which `suffix` needs."""
        return self.tokenizer.infill is not None

    def use_chat_template(self, source: str) -> None:
        """Replace the checkpoint's templates, for later requests. One that is not valid Jinja is a ModelError."""
        tokenizer = self.tokenizer.with_chat_template(source)
        with suppress(RequestError):  # it may refuse this chat and suit others
            tokenizer.render_chat([{"role": "user", "content": "Hello"}])
        self._preparer = replace(self._preparer, tokenizer=tokenizer, eos_ids=tokenizer.with_end_of_turn(self.eos_ids))

    def tokenize(
        self,
        prompt: Prompt,
        chat_template_kwargs: object = None,
        tools: object = None,
        cache: TurnCache | None = None,
        **keywords: Any,
    ) -> list[int]:
        """The token ids of a prompt. One that leaves no room for a reply is a ContextLengthError.

        `keywords` are those of `options`, of which any that cannot change the prompt are ignored.
        """
        options = prompt_options(keywords | {"chat_template_kwargs": chat_template_kwargs, "tools": tools})
        return self._preparer.prompt_ids(prompt, options, cache)

    def detokenize(self, ids: Sequence[int], *, special: bool = False) -> str:
        """The text of token ids. Special tokens are left out unless `special`."""
        return self.tokenizer.decode(checked_ids(ids, self.vocab_size), special)

    def options(self, keywords: Mapping[str, Any]) -> RequestOptions:
        """Check the keywords of `LLM.generate`, and fill in the defaults.

        Compiling a grammar can be slow, so requests with the same options should share the result.
        """
        return self._preparer.options(keywords)

    def request(self, prompt: Prompt, options: RequestOptions, cache: TurnCache | None = None) -> Request:
        """A checked request, which does nothing until it is submitted."""
        return self._preparer.choices(prompt, options, 1, cache)[0]

    def choices(self, prompt: Prompt, options: RequestOptions, count: int) -> list[Request]:
        """Requests for `count` independent replies to one prompt. With a seed, the first is what `request` gives."""
        return self._preparer.choices(prompt, options, count, None)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue the requests as one job. However many they are, they leave room in the batch for other jobs."""
        with self._lock:
            self.engine.scheduler.submit(requests)

    def step(self) -> bool:
        """Run one step of the engine if it has any request, and say whether it had."""
        self._refuse_reentry()
        if self._idle():
            return False
        self._enter(step_unless=self._idle)
        return True

    def wait(self, request: Request) -> None:
        """Step the engine, or wait for the thread that does, until the request has something to poll or is done."""
        self.wait_until(lambda: bool(request.outbox or request.done))

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """As `wait`, for any condition that a step or a cancellation will bring about."""
        self._refuse_reentry()
        while not (ready() or self._engine is None):
            self._enter(step_unless=ready)

    def poll(self, request: Request, on_prefill: OnPrefill | None = None) -> Delta | None:
        """The request's next delta if one is ready, or its error, raised. This never steps or waits."""
        if self._engine is None and not (request.outbox or request.done):
            raise RequestError(_CLOSED)
        while request.outbox:
            output = request.outbox.popleft()
            if isinstance(output, ForedraftError):
                raise output
            if not isinstance(output, PrefillProgress):
                return output
            if on_prefill:
                on_prefill(output.done, output.total)
        return None

    def cancel(self, requests: Sequence[Request]) -> None:
        """Stop requests and free their caches, from any thread at any time. Finished ones are left as they are."""
        unfinished = [request for request in requests if not request.done]
        for request in unfinished:
            request.cancel()
        if unfinished and (engine := self._engine):
            engine.scheduler.cancellations = True
        self._enter(None)

    def stream(self, prompt: Prompt, *, on_prefill: OnPrefill | None = None, **keywords: Any) -> Stream:
        return Stream(self, self.request(prompt, self.options(keywords)), on_prefill)

    def run(self, requests: Sequence[Request]) -> list[list[Delta]]:
        """Run the requests as one batch, and return the deltas of each. If one fails, the rest are cancelled."""
        try:
            self.submit(requests)
            return [list(Stream(self, request, submitted=True)) for request in requests]
        finally:
            self.cancel(requests)

    def occupancy(self) -> Occupancy:
        """How busy the engine is. Safe from any thread, and never waits for a step."""
        engine = self._engine
        return engine.scheduler.occupancy() if engine else Occupancy()

    def close(self) -> None:
        """Fail every request and free the models. From inside a step (a signal handler), that happens as it ends."""
        self._closed = True
        while self._engine is not None and self._inside != threading.get_ident():
            self._enter(step_unless=lambda: self._engine is None)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _idle(self) -> bool:
        engine = self._engine
        return engine is None or engine.scheduler.idle

    def _refuse_reentry(self) -> None:
        if self._inside == threading.get_ident():
            raise RequestError("a drafter cannot call the LLM that it drafts for; give it an LLM of its own")

    def _enter(self, step_unless: Callable[[], bool] | None) -> None:
        """Wait until the engine is free, step it, and clear away finished requests.

        It gives up as soon as `step_unless()` is true. With None it neither waits nor steps.
        """
        thread, entered = threading.get_ident(), False
        try:
            with self._lock:
                while step_unless and self._inside is not None and not step_unless():
                    self._changed.wait(_RECHECK_SECONDS)
                engine = self._engine
                if engine is None or self._inside is not None or (step_unless and step_unless()):
                    return
                entered = True
                self._inside = thread
            if step_unless and not self._closed:
                engine.step()
            with self._lock:  # so that whatever was cancelled until now is seen
                self._tidy(engine)
                entered, self._inside = False, None
        finally:
            if entered:
                self._inside = None
            with self._lock:
                self._changed.notify_all()

    def _tidy(self, engine: Engine) -> None:
        if self._closed:
            engine.abort(GenerationError(_CLOSED))
            engine.scheduler.forget_prefixes()
            self._engine = None
        else:
            engine.scheduler.retire()


class Stream:
    """An iterator over one request's deltas. The request starts at the first read, and any thread may `close` it."""

    def __init__(
        self,
        session: Session,
        request: Request,
        on_prefill: OnPrefill | None = None,
        *,
        on_result: Callable[[Result], None] | None = None,
        submitted: bool = False,
    ) -> None:
        self._session = session
        self._request = request
        self._on_prefill = on_prefill
        self._on_result = on_result
        self._submitted = submitted
        self._closed = False

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Delta:
        try:
            delta = self._read()
        except BaseException:
            self.close()
            raise
        if delta.result and self._on_result:
            self._on_result(delta.result)
        return delta

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._session.cancel([self._request])

    def __del__(self) -> None:
        self.close()

    def _read(self) -> Delta:
        if not (self._submitted or self._closed):
            self._submitted = True
            self._session.submit([self._request])
        while not self._closed:
            self._session.wait(self._request)
            ended = self._request.done  # before polling, as another thread's step may add the last delta meanwhile
            delta = self._session.poll(self._request, self._on_prefill)
            if delta and not self._closed:
                return delta
            if ended:
                break
        raise StopIteration
