"""HTTP connections that drop a client which has stopped sending its request, or reading its answer."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30
LEAST_BYTES = 64 * 1024
"""While the server waits for a client, the client must finish or move this much in every PATIENCE_SECONDS."""
_SEND_BUFFER_BYTES = 128 * 1024
"""By default the system takes megabytes, so a client that reads nothing could go unnoticed for an hour."""


class Deadline:
    """Calls `expire` after a period in which the count of bytes that `moved` gives has grown too little."""

    def __init__(self, loop: asyncio.AbstractEventLoop, moved: Callable[[], int], expire: Callable[[], None]) -> None:
        self._loop = loop
        self._moved = moved
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(PATIENCE_SECONDS, self._check, self._moved())

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self, before: int) -> None:
        self._timer = None
        if self._moved() - before < LEAST_BYTES:
            self._expire()
        else:
            self.start()


class Connection(H11Protocol):
    """uvicorn's protocol with two deadlines added. By itself, it limits only the time between requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        transport.set_write_buffer_limits(0)  # so that writing is paused whenever anything is left unsent
        self._received = 0
        self._sending = Deadline(self.loop, lambda: self._received, lambda: self._drop("sending its request"))
        self._reading = Deadline(self.loop, lambda: -transport.get_write_buffer_size(), lambda: self._drop("reading"))
        self._sending.start()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sending.stop()
        self._reading.stop()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and self.timeout_keep_alive_task is None:
            self._sending.start()
        else:
            self._sending.stop()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reading.stop()

    def _drop(self, activity: str) -> None:
        logger.info("Dropped a client that had stopped %s for %g s.", activity, PATIENCE_SECONDS)
        self.transport.abort()
