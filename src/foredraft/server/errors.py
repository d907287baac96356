"""The errors that clients are sent. They retry a 5xx, so whatever the request itself got wrong must be a 4xx."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from foredraft.engine.request import DeadEndError
from foredraft.errors import ContextLengthError, ForedraftError, RequestError

logger = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(ForedraftError):
    def __init__(self, message: str, status: int = 400, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def again(self) -> ApiError:
        """A fresh copy to raise. Raising a stored error again would keep every request's stack frames alive."""
        return ApiError(str(self), self.status, code=self.code, param=self.param)

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})


@dataclass(frozen=True)
class Dialect:
    """What the gate needs to know of a protocol."""

    error_body: Callable[[ApiError], dict[str, Any]]
    routes: str
    """The routes to suggest for one that does not exist."""
    key_header: str | None = None
    """A header that may carry the API key, besides Authorization."""


def api_error(error: BaseException) -> ApiError:
    """Convert any exception to the error that the client is sent."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, DeadEndError):
        return ApiError(str(error), code="no_token_allowed")
    if isinstance(error, RequestError):
        return ApiError(str(error), param=error.option)
    if isinstance(error, ForedraftError):
        return ApiError(str(error), 500, code="generation_failed")
    report_fault(error)
    return ApiError(f"the server failed with an unexpected {type(error).__name__}; its log says where", 500)


def report_fault(error: BaseException) -> None:
    """Log where an error came from, but not its message, which may quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", from ".join(f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    logger.error("unexpected %s at %s", type(error).__name__, places)
