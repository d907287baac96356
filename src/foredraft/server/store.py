"""The responses that the server remembers, so that a later request can continue from one."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORED_BYTES = 64 * 2**20


class Stored(NamedTuple):
    """Kept as JSON text, so that its size is known."""

    history: bytes
    """The items that came before the response, from the conversation's start."""
    response: bytes

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)


class Store:
    """Responses by id, in memory. Past MAX_STORED_BYTES, the least recently used go. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, name: str, entry: Stored) -> None:
        if entry.size > MAX_STORED_BYTES:
            return
        with self._lock:
            self._entries[name] = entry
            self._size += entry.size
            while self._size > MAX_STORED_BYTES:
                self._size -= self._entries.popitem(last=False)[1].size

    def get(self, name: str) -> Stored | None:
        with self._lock:
            if name in self._entries:
                self._entries.move_to_end(name)
            return self._entries.get(name)

    def remove(self, name: str) -> Stored | None:
        with self._lock:
            if entry := self._entries.pop(name, None):
                self._size -= entry.size
            return entry
