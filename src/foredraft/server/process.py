"""The server process: binding a port, serving, and shutting down gracefully."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from foredraft.errors import ForedraftError, shown
from foredraft.server.app import create_app
from foredraft.server.connections import Connection
from foredraft.server.errors import ApiError
from foredraft.server.hosting import Host
from foredraft.server.settings import Settings

logger = logging.getLogger(__name__)

_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep theirs, so that we never close one as they reuse it."""
_FAREWELL_SECONDS = 1.0
"""How long clients get to read that their requests were abandoned, before their connections are closed."""


def bind(host: str, port: int) -> socket.socket:
    """Claim an address. Connections are refused until a server runs on it."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        # Only with the protocol named does asyncio turn off Nagle's algorithm, which would delay small events.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a numeric address."""
    return ipaddress.ip_address(host).is_loopback


def exposure_warning(host: str, settings: Settings) -> str | None:
    """A warning if other machines can reach the numeric address `host` and no API key is set."""
    if settings.api_key is not None or is_loopback(host):
        return None
    return f"{host} can be reached from other machines, and anyone there may use the model; set --api-key"


class Server(uvicorn.Server):
    """A uvicorn server that sleeps while idle, and lets requests finish before it stops."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self.signal: int | None = None
        """The signal that stopped the server."""
        self._settings = settings
        self._names = dict.fromkeys(host.listing(name).names[0] for name in host.names)
        self._worker = host.worker
        self._stopping = asyncio.Event()
        config = uvicorn.Config(
            create_app(host, host.metrics, settings),
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        super().__init__(config)

    @property
    def stuck(self) -> bool:
        """Whether the server stopped with the engine in a step that did not end, so that closing it would hang."""
        return self._worker.stuck

    def run_on(self, listener: socket.socket) -> None:
        """Serve until `stop` is called, as SIGTERM and Ctrl-C do."""
        asyncio.run(self.serve_on(listener))

    async def serve_on(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        try:
            listener.listen(self.config.backlog)
        except OSError as error:  # another server took the port while the model loaded
            raise _cannot_listen(host, port, error) from None
        if warning := exposure_warning(host, self._settings):
            logger.warning(warning)
        with self._worker.working():
            await self.serve([listener])

    def stop(self, signal_number: int | None = None) -> None:
        """Shut down once the requests in progress finish, or at once if called again. Call it on the event loop."""
        if self._stopping.is_set():
            self._abandon()
            return
        self.signal = signal_number
        self._stopping.set()
        if self.server_state.tasks:
            logger.info("Stopping once the requests in progress have finished. Press Ctrl-C to end them now.")
        asyncio.get_running_loop().call_later(self._settings.drain_seconds, self._abandon)

    async def main_loop(self) -> None:
        """Sleep until told to stop. uvicorn's own loop would wake ten times a second."""
        (listener,) = self.servers[0].sockets
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        logger.info("Serving %s at %s/v1, with a playground at %s", ", ".join(self._names), url, url)
        await self._stopping.wait()
        # asyncio strands a connection that it is still setting up when its listener closes.
        asyncio.get_running_loop().remove_reader(listener.fileno())
        await asyncio.sleep(0.01)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Call `stop` on SIGINT and SIGTERM. uvicorn's handlers need its polling loop, and raise the signal again."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not signal.SIG_IGN:  # a background job inherits "ignore"
                    asyncio.get_running_loop().add_signal_handler(number, self.stop, number)
        yield

    def _abandon(self) -> None:
        self._worker.abandon(ApiError("the server is stopping; send the request again", 503, code="shutting_down"))
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._hang_up)

    def _hang_up(self) -> None:
        """Abort every connection, since a client that neither sends nor reads would keep the process alive."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _cannot_listen(host: str, port: int, error: Exception) -> ForedraftError:
    cause = getattr(error, "strerror", None) or "not a valid name"
    return ForedraftError(f"cannot listen on {shown(host)}, port {port} ({cause}); choose another --host or --port")
