"""A call's arguments as JSON text, written while the model's own text is read."""

from __future__ import annotations

import json

HELD_CHARS = 64
"""Arguments are held back until they are this long, so that a short call that goes wrong is never announced."""

_CLOSERS = {"{": "}", "[": "]", '"': '"'}


class JsonOutput:
    """JSON text, which is valid once every bracket is closed and not before."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._open: list[str] = []
        self._lead = ""
        """The comma and key of the next value, which are written only if the value comes."""
        self._first = True
        self.length = 0
        self.doubtful = False
        """Set by a reader that has had to guess. Text that is still held back then stays so until the end."""
        self.flowing = False
        """Whether the text is passed on as it comes."""

    @property
    def depth(self) -> int:
        return len(self._open)

    def member(self, key: str | None = None) -> None:
        """Announce an object's next member, or an array's next item."""
        self._lead = ("" if self._first else ", ") + ("" if key is None else f"{as_json(key)}: ")

    def value(self, text: str) -> None:
        self._write(self._lead + text)
        self._lead, self._first = "", False

    def open(self, bracket: str) -> None:
        """Begin an object, an array or a string."""
        self.value(bracket)
        self._open.append(_CLOSERS[bracket])
        self._first = True

    def characters(self, text: str) -> None:
        self._write(as_json(text)[1:-1])

    def close(self) -> None:
        self._write(self._open.pop())
        self._lead, self._first = "", False

    def drain(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text

    def _write(self, text: str) -> None:
        self._pieces.append(text)
        self.length += len(text)
        self.flowing = self.flowing or (self.length > HELD_CHARS and not self.doubtful)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
