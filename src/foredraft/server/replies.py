"""Running an exchange and sending its answer, whole or as server-sent events, for as long as the client listens."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from foredraft.results import Delta
from foredraft.server.bodies import encode_json
from foredraft.server.errors import ApiError, api_error
from foredraft.server.exchange import Exchange, Json
from foredraft.server.hosting import Hosted
from foredraft.server.worker import Job

logger = logging.getLogger(__name__)

DISCONNECTED = 499
"""nginx's status for a client that left. It is never sent."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_KEEP_ALIVE = b": keep-alive\n\n"
_MOST_TAKEN = 128
"""A backlog of deltas is written this many at a time, with a turn for the other streams in between."""


class Reply(Response):
    def __init__(self, exchange: Exchange, hosted: Hosted, keep_alive_seconds: float) -> None:
        super().__init__()
        self._exchange = exchange
        self._worker = hosted.worker
        self._keep_alive_seconds = keep_alive_seconds
        self._job = Job(hosted.session, exchange.choices, exchange.live)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._worker.running(self._job):
            watcher = asyncio.create_task(self._watch(receive))
            try:
                if self._exchange.fields.stream:
                    await self._send_events(send)
                else:
                    await (await self._whole())(scope, receive, send)
            finally:
                watcher.cancel()
                self._log()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.fail(ApiError("the client left", DISCONNECTED, code="client_left"))

    async def _whole(self) -> Response:
        exchange, finished = self._exchange, dict[int, list[Delta]]()
        while not self._finished:
            await self._job.changed.wait()
            finished.update(self._take())

        def body() -> bytes:
            # A choice at a time, as no other thread runs while JSON is encoded.
            choices = [
                encode_json({"index": at} | each.whole(finished[at])) for at, each in enumerate(exchange.writers)
            ]
            head, _, tail = encode_json(exchange.answer([], usage=exchange.usage())).partition(b'"choices":[')
            return b'%b"choices":[%b]%b' % (head, b",".join(choices), tail[1:])

        return Response(await asyncio.to_thread(body), media_type="application/json")

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b"data: [DONE]\n\n"
        try:
            async for events in self._events():
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:  # too late for a status
            self._job.fail(failure := api_error(error))
            ending = _event(failure.body) + ending
        await send({"type": "http.response.body", "body": ending})

    async def _events(self) -> AsyncIterator[bytes]:
        exchange, loop = self._exchange, asyncio.get_running_loop()
        yield b"".join(self._chunks(index, writer.opening()) for index, writer in enumerate(exchange.writers))
        deadline = loop.time() + self._keep_alive_seconds
        while not self._finished:
            alarm = loop.call_at(deadline, self._job.changed.set)
            await self._job.changed.wait()
            alarm.cancel()
            output = self._take()
            events = await asyncio.to_thread(self._written, output) if exchange.echoed else self._written(output)
            if events or loop.time() >= deadline:
                yield events or _KEEP_ALIVE
                deadline = loop.time() + self._keep_alive_seconds
            if self._job.changed.is_set():
                await asyncio.sleep(0)
        if exchange.fields.stream_options.include_usage:
            yield _event(exchange.answer([], usage=exchange.usage()))

    def _written(self, output: Iterable[tuple[int, list[Delta]]]) -> bytes:
        return b"".join(self._chunks(at, self._exchange.writers[at].chunks(deltas)) for at, deltas in output)

    def _chunks(self, index: int, choices: Iterable[Json]) -> bytes:
        usage = {"usage": None} if self._exchange.fields.stream_options.include_usage else {}
        return b"".join(_event(self._exchange.answer([{"index": index} | choice], **usage)) for choice in choices)

    @property
    def _finished(self) -> bool:
        return len(self._exchange.results) == len(self._job.choices)

    def _take(self) -> list[tuple[int, list[Delta]]]:
        """The output that is new. An error is raised once everything before it has been taken."""
        job = self._job
        output = [job.output.popleft() for _ in range(min(len(job.output), _MOST_TAKEN))]
        if job.error and not output:
            raise job.error.again()
        if not (job.error or job.output):
            job.changed.clear()
        self._exchange.results |= {index: deltas[-1].result for index, deltas in output if deltas[-1].result}
        return output

    def _log(self) -> None:
        seconds = time.monotonic() - self._job.since
        if not self._finished:
            cause = self._job.error.code if self._job.error else None  # its message may quote the prompt
            logger.info("%s: stopped after %.2f s (%s)", self._exchange.id, seconds, cause or "unexpected error")
            return
        usage, stats = self._exchange.usage(), [result.stats for result in self._exchange.results.values()]
        logger.info(
            "%s: %d prompt tokens (%d cached) and %d new in %.2f s; %d of %d drafted were accepted",
            self._exchange.id,
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
            seconds,
            sum(each.accepted for each in stats),
            sum(each.drafted for each in stats),
        )


def _event(data: Json) -> bytes:
    return b"data: " + encode_json(data) + b"\n\n"
