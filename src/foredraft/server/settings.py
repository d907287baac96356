"""The server's settings, from the flags of `foredraft serve`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    max_queue: int
    """The most choices that may be running or waiting."""
    drain_seconds: float
    api_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    loopback: bool = True
    """Whether it listens to this machine only."""
    log_prompts: bool = False
    keep_alive_seconds: float = 5.0
    """The longest that a stream stays silent."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `Session.options`, for requests that do not give them."""
