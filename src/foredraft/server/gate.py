"""Middleware that checks the API key, and turns every error into a response."""

from __future__ import annotations

import hashlib
import hmac
import logging
from email.utils import formatdate

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.server.bodies import encode_json
from foredraft.server.errors import ApiError, api_error
from foredraft.server.metrics import Metrics
from foredraft.server.replies import DISCONNECTED

logger = logging.getLogger(__name__)

_OPEN_PATHS = ("/", "/health")


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responded(message["status"])
                message["headers"] = [*message["headers"], (b"date", formatdate(usegmt=True).encode())]
            await send(message)

        try:
            self._check_key(scope)
            await self._app(scope, receive, counted)
        except ClientDisconnect:
            pass
        except Exception as raised:
            error = api_error(raised)
            if error.status == DISCONNECTED:
                return
            # The message may quote the prompt.
            logger.info("%s %.80s: %d %s", scope["method"], scope["path"], error.status, error.code or "")
            response = Response(encode_json(error.body), error.status, error.headers, "application/json")
            await response(scope, receive, counted)

    def _check_key(self, scope: Scope) -> None:
        if self._key_digest is None or scope["path"] in _OPEN_PATHS:
            return
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(_digest(key.strip()), self._key_digest) and scheme.lower() == b"bearer"):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(message, 401, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """A key's hash. Hashes are all one length, so the time to compare them does not reveal the key's length."""
    return hashlib.sha256(key).digest()
