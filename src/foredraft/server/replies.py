"""Running an exchange and sending its answer, whole or as a stream, for as long as the client listens."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from foredraft.chat.replies import without_broken_calls
from foredraft.results import Delta
from foredraft.server.errors import ApiError, api_error
from foredraft.server.exchange import Exchange
from foredraft.server.hosting import Hosted
from foredraft.server.worker import Job

logger = logging.getLogger(__name__)

DISCONNECTED = 499
"""nginx's status for a client that left. It is never sent."""

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_MOST_TAKEN = 128
"""A backlog of deltas is written this many at a time, with a turn for the other streams in between."""


async def client_leaves(receive: Receive) -> None:
    """Wait until the client has disconnected. Its request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Reply:
    """An ASGI application that runs once."""

    def __init__(self, exchange: Exchange, model: Hosted, keep_alive_seconds: float) -> None:
        self._exchange = exchange
        self._worker = model.worker
        self._keep_alive_seconds = keep_alive_seconds
        self._job = Job(model.session, exchange.choices, exchange.live)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.running(self._job):
            watcher = asyncio.create_task(self._watch(receive))
            try:
                if self._exchange.stream:
                    await self._send_events(send)
                else:
                    await (await self._whole())(scope, receive, send)
            finally:
                watcher.cancel()
                self._log()

    async def _watch(self, receive: Receive) -> None:
        await client_leaves(receive)
        self._job.fail(ApiError("the client left", DISCONNECTED, code="client_left"))

    async def _whole(self) -> Response:
        gathered: list[list[Delta]] = [[] for _ in self._job.choices]
        while not self._finished:
            await self._job.changed.wait()
            for index, deltas in self._take():
                gathered[index] += deltas
        body = await asyncio.to_thread(lambda: self._exchange.whole(list(map(without_broken_calls, gathered))))
        return Response(body, media_type="application/json")

    async def _send_events(self, send: Send) -> None:
        headers = [(b"content-type", self._exchange.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for events in self._events():
                await send({"type": "http.response.body", "body": events, "more_body": True})
            ending = self._exchange.closing()
        except Exception as error:  # too late for a status
            self._job.fail(failure := api_error(error))
            ending = self._exchange.failure(failure)
        await send({"type": "http.response.body", "body": ending})

    async def _events(self) -> AsyncIterator[bytes]:
        exchange, loop = self._exchange, asyncio.get_running_loop()
        yield exchange.opening()
        deadline = loop.time() + self._keep_alive_seconds
        while not self._finished:
            alarm = loop.call_at(deadline, self._job.changed.set)
            await self._job.changed.wait()
            alarm.cancel()
            output = self._take()
            events = await asyncio.to_thread(self._written, output) if exchange.slow else self._written(output)
            if events or loop.time() >= deadline:
                yield events or exchange.keep_alive()
                deadline = loop.time() + self._keep_alive_seconds
            if self._job.changed.is_set():
                await asyncio.sleep(0)

    def _written(self, output: Iterable[tuple[int, list[Delta]]]) -> bytes:
        return b"".join(self._exchange.progress(index, deltas) for index, deltas in output)

    @property
    def _finished(self) -> bool:
        return len(self._exchange.results) == len(self._job.choices)

    def _take(self) -> list[tuple[int, list[Delta]]]:
        """The output that is new. An error is raised once everything before it has been taken."""
        job, results, output = self._job, self._exchange.results, []
        if job.error and not job.output:
            raise job.error.again()
        for _ in range(min(len(job.output), _MOST_TAKEN)):
            index, deltas = job.output.popleft()
            if index not in results:
                output.append((index, deltas := self._exchange.cut(deltas)))
                if result := deltas[-1].result:
                    results[index] = result
        if not (job.error or job.output):
            job.changed.clear()
        return output

    def _log(self) -> None:
        seconds = time.monotonic() - self._job.since
        if not self._finished:
            cause = self._job.error.code if self._job.error else None  # its message may quote the prompt
            logger.info("%s: stopped after %.2f s (%s)", self._exchange.id, seconds, cause or "unexpected error")
            return
        totals = self._exchange.totals()
        logger.info(
            "%s: %d prompt tokens (%d cached) and %d new in %.2f s; %d of %d drafted were accepted",
            self._exchange.id,
            totals.prompt_tokens,
            totals.cached_tokens,
            totals.new_tokens,
            seconds,
            totals.accepted,
            totals.drafted,
        )
