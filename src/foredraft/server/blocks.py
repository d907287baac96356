"""A reply as a list of blocks that each start, grow and end, as Anthropic's messages and OpenAI's responses have it."""

from __future__ import annotations

import base64
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from foredraft.engine.request import Request
from foredraft.results import Answer, CallArguments, CallStart, Delta, Markup, Thought
from foredraft.server.bodies import Json, encode_json
from foredraft.server.exchange import Exchange, named_event

Kind: TypeAlias = Literal["thought", "answer", "call"]

_KINDS: dict[type, Kind] = {Thought: "thought", Answer: "answer", CallArguments: "call"}
_PACKED = "foredraft:"


@dataclass
class Block:
    """A thought, a stretch of the answer, or a call, whose text is its arguments."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockExchange(Exchange):
    """An exchange with one choice, whose stream is named events about its blocks."""

    def __init__(self, choices: Sequence[Request], stream: bool) -> None:
        super().__init__(choices, stream)
        self.blocks: list[Block] = []

    @abstractmethod
    def block_started(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def block_ended(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def finished(self) -> Json:
        """The whole answer, once every block has ended."""

    def written(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def progress(self, index: int, deltas: Sequence[Delta]) -> bytes:
        return self.written(self._events(deltas))

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> bytes:
        for _ in self._events(deltas[0]):
            pass
        return encode_json(self.finished())

    def _events(self, deltas: Sequence[Delta]) -> Iterator[Json]:
        """Add the deltas to the blocks, and give the events that say so."""
        for part in (part for delta in deltas for part in delta.parts):
            if isinstance(part, CallStart):
                yield from self._start(Block(len(self.blocks), "call", part.id, part.name))
            elif part.text and not isinstance(part, Markup):
                kind = _KINDS[type(part)]
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._start(Block(len(self.blocks), kind))
                self.blocks[-1].pieces.append(part.text)
                yield from self.block_grew(self.blocks[-1], part.text)
        if deltas[-1].result and self.blocks:
            yield from self.block_ended(self.blocks[-1])

    def _start(self, block: Block) -> Iterator[Json]:
        self.blocks.append(block)
        if block.index:
            yield from self.block_ended(self.blocks[-2])
        yield from self.block_started(block)


def packed(thought: str) -> str:
    """A thought as the opaque token that a client sends back in place of its text. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def unpacked(token: str) -> str:
    """The thought in a token that `packed` made. Another server's token holds nothing that we can read."""
    try:
        return base64.b64decode(token.removeprefix(_PACKED)).decode() if token.startswith(_PACKED) else ""
    except ValueError:
        return ""
