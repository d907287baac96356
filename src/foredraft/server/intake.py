"""Receiving and preparing requests, so many at a time.

Parsing, rendering, tokenising and compiling a grammar run in threads, apart from the engine and the event loop. Their
time and memory follow the size of the body, so large bodies have a narrow lane of their own, and hold up no small one.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from foredraft.server.bodies import body_chunks
from foredraft.server.errors import ApiError

LARGE_BYTES = 128 * 1024
SMALL_AT_ONCE, LARGE_AT_ONCE = 16, 2
MAX_HELD_BYTES = 256 * 2**20
"""Once the bodies that are arriving or waiting for their turn come to this, large ones are refused."""

T = TypeVar("T")


class Turn:
    """A request's body, with a place in its lane."""

    def __init__(self, body: bytes, lane: asyncio.Semaphore, threads: ThreadPoolExecutor) -> None:
        self.body = body
        self._lane = lane
        self._threads = threads

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    @asynccontextmanager
    async def set_aside(self) -> AsyncIterator[None]:
        """Lend the place to other requests while the block waits for something slow."""
        self._lane.release()
        try:
            yield
        finally:
            await self._lane.acquire()


class Intake:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(SMALL_AT_ONCE + LARGE_AT_ONCE, "foredraft-intake")
        self._small_lane, self._large_lane = asyncio.Semaphore(SMALL_AT_ONCE), asyncio.Semaphore(LARGE_AT_ONCE)
        self._held_bytes = 0

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[Turn]:
        """Receive a request's body, and wait for a place in its lane."""
        body = bytearray()
        try:
            async for chunk in body_chunks(request):
                body += chunk
                self._held_bytes += len(chunk)
                if len(body) > LARGE_BYTES and self._held_bytes > MAX_HELD_BYTES:
                    raise ApiError("too many large requests are waiting; try again shortly", 429, code="queue_full")
            async with (lane := self._large_lane if len(body) > LARGE_BYTES else self._small_lane):
                if await request.is_disconnected():
                    raise ClientDisconnect
                yield Turn(bytes(body), lane, self._threads)
        finally:
            self._held_bytes -= len(body)
