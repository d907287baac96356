"""Requests from asyncio. One thread steps the session for all of them, so that no event loop waits for a pass."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import TypeAlias

from foredraft.engine.request import PrefillProgress, Request
from foredraft.engine.session import OnPrefill, Session
from foredraft.errors import ForedraftError
from foredraft.results import Delta

Event: TypeAlias = Delta | PrefillProgress | Exception | None
"""What a reader is sent. None ends its stream."""


class Relay:
    """Its thread runs only while it has requests. Any number of event loops may share it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._readers: dict[Request, Callable[[Event], None]] = {}
        self._lock = threading.Lock()
        self._running = False

    async def stream(self, request: Request, on_prefill: OnPrefill | None) -> AsyncGenerator[Delta]:
        """The request's deltas. Closing this, or cancelling the task that reads it, cancels the request."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def send(event: Event) -> None:
            if loop.is_closed():
                self._session.cancel([request])
            with suppress(RuntimeError):  # it may close at any moment
                loop.call_soon_threadsafe(events.put_nowait, event)

        try:
            self._session.submit([request])
            self._watch(request, send)
            while (event := await events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Delta):
                    yield event
                elif on_prefill:
                    on_prefill(event.done, event.total)
        finally:
            self._session.cancel([request])

    def _watch(self, request: Request, send: Callable[[Event], None]) -> None:
        with self._lock:
            self._readers[request] = send
            if not self._running:
                threading.Thread(target=self._run, name="foredraft-relay").start()
                self._running = True

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._readers:
                    self._running = False
                    return
            try:
                self._session.wait_until(lambda: any(each.outbox or each.done for each in list(self._readers)))
            except Exception as error:  # a fault in the engine, which a caller that stepped it would have met itself
                for request in list(self._readers):
                    self._end(request, error)
            else:
                for request in list(self._readers):
                    self._pass_on(request)

    def _pass_on(self, request: Request) -> None:
        send, ended = self._readers[request], request.done  # before polling, as another thread may be stepping
        try:
            while delta := self._session.poll(request, lambda done, total: send(PrefillProgress(done, total))):
                send(delta)
        except ForedraftError as error:
            self._end(request, error)
        else:
            if ended:
                self._end(request, None)

    def _end(self, request: Request, event: Exception | None) -> None:
        with self._lock:
            send = self._readers.pop(request)
        send(event)
