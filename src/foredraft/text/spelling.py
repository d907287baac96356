"""The bytes that a vocabulary entry stands for. A decoder gives only text, and so cannot show part of a character."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Speller:
    """Turns vocabulary entries into the bytes that they add in the middle of a text, under a tokenizer's decoder."""

    def __init__(self, decoder: Any) -> None:
        steps = _step_types(json.loads(decoder.__getstate__())) if decoder is not None else set()
        self._alphabet = _byte_alphabet() if "ByteLevel" in steps else None
        self._byte_fallback = "ByteFallback" in steps
        self._decode: Callable[[list[str]], str] = decoder.decode if decoder is not None else " ".join

    def spell(self, entry: str) -> bytes:
        if self._alphabet is not None:
            try:
                return bytes(self._alphabet[character] for character in entry)
            except KeyError:  # an added token, which is stored as plain text
                return entry.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(entry)):
            return bytes.fromhex(match[1])
        # Decoders treat the ends of a text specially, so see what the entry adds between two neighbours.
        around = self._decode(["a", entry, "a"])
        added = len(around) - len(self._decode(["a", "a"]))
        return around[1 : 1 + added].encode()


def _step_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_step_types, decoder.get("decoders", [])))


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = sorted(set(range(256)).difference(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}
