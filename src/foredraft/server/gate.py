"""Middleware that checks the API key or the origin, and turns every error into a response in the route's protocol."""

from __future__ import annotations

import hashlib
import hmac
import logging
import re
from email.utils import formatdate

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.errors import shown
from foredraft.server import playground
from foredraft.server.bodies import encode_json
from foredraft.server.errors import ApiError, Dialect, api_error
from foredraft.server.metrics import Metrics
from foredraft.server.protocols import dialect_of
from foredraft.server.replies import DISCONNECTED
from foredraft.server.settings import Settings

logger = logging.getLogger(__name__)

_LOCAL_ORIGIN = re.compile(
    r"https?://(([\w-]+\.)*localhost|127(\.\d+){3}|\[::1\])(:\d+)?|(?!https?:)[a-z][\w+.-]*://.*"
)
"""A page that this machine serves, or an app or browser extension, which has a scheme of its own."""


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._key_digest = None if settings.api_key is None else _digest(settings.api_key.encode())
        self._checks_origin = settings.loopback and settings.api_key is None and "*" not in settings.cors_origins
        self._cors_origins = settings.cors_origins
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responded(message["status"])
                message["headers"] = [*message["headers"], (b"date", formatdate(usegmt=True).encode())]
            await send(message)

        dialect = dialect_of(scope)
        try:
            if scope["path"] not in playground.PATHS:
                self._check_key(scope, dialect)
                self._check_origin(scope)
            await self._app(scope, receive, counted)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = api_error(raised)
            if error.status == DISCONNECTED:
                return
            # The message may quote the prompt.
            logger.info("%s %.80s: %d %s", scope["method"], scope["path"], error.status, error.code or "")
            response = Response(encode_json(dialect.error_body(error)), error.status, error.headers, "application/json")
            await response(scope, receive, counted)

    def _check_key(self, scope: Scope, dialect: Dialect) -> None:
        if self._key_digest is None or scope["path"] == "/health":
            return
        headers, ways = dict(scope["headers"]), "Authorization: Bearer KEY"
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = [bearer] if scheme.lower() == b"bearer" else []
        if dialect.key_header:
            keys.append(headers.get(dialect.key_header.encode(), b""))
            ways = f"{dialect.key_header}: KEY or {ways}"
        if not any(hmac.compare_digest(_digest(key.strip()), self._key_digest) for key in keys):
            raise ApiError(f"the API key is missing or wrong; send it as {ways}", 401, code="invalid_api_key")

    def _check_origin(self, scope: Scope) -> None:
        """A site can point its own name at 127.0.0.1 (DNS rebinding), so an Origin that matches Host proves nothing."""
        if not self._checks_origin or (header := dict(scope["headers"]).get(b"origin")) is None:
            return
        origin = header.decode("latin-1")
        if origin not in self._cors_origins and not _LOCAL_ORIGIN.fullmatch(origin.lower()):
            message = f"pages from {shown(origin)} may not use this server; allow them with --cors-origin"
            raise ApiError(message, 403, code="origin_not_allowed")


def _digest(key: bytes) -> bytes:
    """A key's hash. Hashes are all one length, so the time to compare them does not reveal the key's length."""
    return hashlib.sha256(key).digest()
