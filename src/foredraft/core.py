"""The types and protocols that the engine, drafters, verifiers and backends share. All of them are private."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
"""An array of the backend that made it. Only `foredraft.sampling` looks inside."""

ROOT = -1
"""The parent of a tentative token that directly follows the committed ones."""

SHORTLIST_RUN = 32

NO_TOKEN = -1
"""What an accelerator draws from a row that has no token to give."""


def drawn_token(index: int) -> int:
    """A stand-in for a token that an accelerator has drawn and the host has yet to see. Its models can read it."""
    return -2 - index


def revealed(tokens: Iterable[int], drawn: Sequence[int]) -> list[int]:
    return [drawn[-2 - token] if token < NO_TOKEN else token for token in tokens]


class Cache(Protocol):
    """One sequence's attention state: committed rows, then a tree of tentative rows numbered in the order fed."""

    @property
    def length(self) -> int:
        """The number of committed rows."""

    @property
    def spare_bytes(self) -> int:
        """How much less it holds than the model's `cache_bytes` allows for, as it has fewer snapshots."""

    @property
    def states(self) -> dict[int, int]:
        """The bytes of each recurrent state that it holds, by a number that the model's other caches use too."""

    def commit(self, path: Sequence[int]) -> None:
        """Keep the tentative rows on `path`, which runs down from the root, and drop all the others."""

    def mark(self, length: int, *, turn: bool = False) -> None:
        """Say in advance that a fork of about this length is likely, so that the cache keeps what one would need.

        The end of a `turn` is less likely, and only a recurrent state, which could not go back at all, heeds it.
        """

    def resumable(self, length: int) -> int:
        """The most rows, up to `length`, that a fork can hold. A sliding window or a recurrent state forgets some."""

    def fork(self, length: int) -> Cache:
        """An independent cache that holds the first `resumable(length)` committed rows."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Feed:
    """One sequence's share of a forward pass.

    `known` tokens are committed at once, which needs a cache with no tentative rows. `tokens` join the tentative rows,
    and `parents` names, for each, an earlier tentative row (of this pass or a previous one) or ROOT. `want` lists, in
    rising order, the indices into `known + tokens` whose logits are returned.
    """

    cache: Cache
    known: Sequence[int] = ()
    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    want: Sequence[int] = ()
    shortlist: Sequence[int] = ()
    """For a draft head: the runs of SHORTLIST_RUN tokens to score, rising. Other tokens get minus infinity."""

    @property
    def rows(self) -> int:
        return len(self.known) + len(self.tokens)


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    @property
    def parameters(self) -> int:
        """The number of weights that a token is multiplied by, which is what prefill time follows."""

    @property
    def weight_bytes(self) -> int:
        """The bytes that one pass reads, which is what a decoding step's time follows."""

    def cache_bytes(self, tokens: int) -> int:
        """The memory that a cache of this many rows takes."""

    def new_cache(self) -> Cache: ...

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        """Run one pass, and return each feed's float32 logits, shaped (len(want), vocab_size)."""


@dataclass(frozen=True)
class PickRule:
    """Sampling options that need nothing but a row's own logits. A `top_k` of 0 keeps all."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Accelerator(Protocol):
    """A device that works through a queue. Its models' passes return before they have run, and so do its picks."""

    def place(self, ids: Array) -> Array:
        """A copy on the device."""

    def pick(
        self, rows: Sequence[Array], rules: Sequence[tuple[PickRule, int]], count: int, ids: Array | None = None
    ) -> list[list[int]]:
        """Stand-ins for each row's `count` best tokens, by its rule and its noise's key. `ids` name the columns."""

    def timed(self, report: Callable[[float], None]) -> AbstractContextManager[None]:
        """Reports the seconds that the device spends on the block's work, by the second `wait` from now."""

    def wait(self) -> list[int]:
        """Finish the queue, and return the tokens that were drawn since the last wait."""


@dataclass(frozen=True)
class Growth:
    """How a backend's pass is expected to grow with its rows, until passes have shown otherwise."""

    free_rows: float = 8
    """Up to about this many, memory is the limit. Beyond them, time is proportional to the rows."""
    surcharge: float = 0
    """What the first few rows add even so, in passes of one row. The second row adds half of it."""
    expert_bytes: float = 0
    """The share of one row's bytes that are experts'. Further rows read more of those, until all have been read."""
    chosen_share: float = 1
    """The share of the experts that each row chooses."""

    @classmethod
    def of(cls, read: Mapping[Any, float], free_rows: float = free_rows) -> Growth:
        """From the bytes that one row reads of each of a graph's matrices."""
        sparse = [matrix for matrix in read if matrix.experts]
        expert_bytes = sum(read[matrix] for matrix in sparse) / sum(read.values())
        return cls(free_rows, 0, expert_bytes, max((matrix.share for matrix in sparse), default=1))

    def bytes_read(self, rows: Any) -> Any:
        """By a pass of so many rows, over what one row reads, if they choose their experts independently."""
        return 1 + self.expert_bytes * ((1 - (1 - self.chosen_share) ** rows) / self.chosen_share - 1)


TYPICAL_GROWTH = Growth()


@dataclass(frozen=True)
class Distribution:
    """The tokens that can be drawn, by rising id, and their probabilities, which sum to one."""

    ids: Array
    probs: Array
    fetched: dict[int, float] = field(default_factory=dict, compare=False)
    """If the arrays are on a device: the probabilities that have come to the host already, by token."""


@dataclass
class Draft:
    """A tree of guesses, parents before children. A chain is a tree without branches; plain decoding's is empty.

    A token's proposal is the distribution that it was really drawn from, or None if it was chosen deterministically.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    proposals: list[Distribution | None] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depth(self) -> int:
        """The length of the longest branch."""
        depths = {ROOT: 0}
        for node, parent in enumerate(self.parents):
            depths[node] = depths[parent] + 1
        return max(depths.values())

    def add(self, token: int, parent: int, proposal: Distribution | None = None) -> int:
        """Append a node and return its index."""
        self.tokens.append(token)
        self.parents.append(parent)
        self.proposals.append(proposal)
        return len(self.tokens) - 1

    def child(self, parent: int, token: int) -> int | None:
        """The node under `parent` that guesses `token`, if there is one."""
        for node in range(parent + 1, len(self.tokens)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    def path_to(self, node: int) -> list[int]:
        """The nodes from the root down to and including `node`."""
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def branch(self, node: int) -> list[int]:
        """The tokens on that path."""
        return [self.tokens[step] for step in self.path_to(node)]


@dataclass(frozen=True)
class Verdict:
    """The accepted nodes from the root down, then the target's own token: None if the text ends on the last node."""

    path: Sequence[int]
    token: int | None
