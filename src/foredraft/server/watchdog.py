"""Telling an engine that has stopped from one whose passes are merely slow."""

from __future__ import annotations

from collections import deque

from foredraft.engine.costs import Clock

_LEAST_SECONDS = 60
_SECONDS_A_BILLION = 10
"""For each billion parameters. A first pass may have to fetch them all from a disk."""
_SLOWDOWN = 10
"""How many times as long as the slowest recent pass the next may take."""
_RECENT_PASSES = 100


class Watchdog:
    """The engine's thread reports to it, and any thread may ask."""

    def __init__(self, parameters: int, clock: Clock) -> None:
        self._clock = clock
        self._least = self._patience = max(_LEAST_SECONDS, _SECONDS_A_BILLION * parameters / 1e9)
        self._recent: deque[float] = deque(maxlen=_RECENT_PASSES)
        self._since: float | None = None
        """When the engine last finished a pass or was given work. None while it has none."""
        self._passes = 0

    def report(self, passes: int, *, busy: bool) -> None:
        """The engine has finished this many passes in all, and has work left if it is `busy`."""
        now, since = self._clock(), self._since
        if since is not None and passes > self._passes:
            self._recent.append(now - since)
            self._patience, since = max(self._least, _SLOWDOWN * max(self._recent)), None
        self._passes, self._since = passes, (now if since is None else since) if busy else None

    @property
    def seconds_left(self) -> float:
        """Until the engine counts as stalled. It is negative once it does."""
        since = self._since
        return self._patience if since is None else since + self._patience - self._clock()
