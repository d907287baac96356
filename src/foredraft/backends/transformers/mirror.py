"""Tensor parallelism: rank 0 runs the engine, and the other ranks repeat what it does to its model and caches.

They decide nothing, so no difference in timing or rounding can set the ranks apart.
"""

from __future__ import annotations

import atexit
import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from foredraft.backends.transformers.ranks import Ranks
from foredraft.core import Array, Cache, Feed, Model
from foredraft.errors import GenerationError, one_line


class _Orders:
    """What the followers have yet to do. It is sent with the next pass, so that a pass takes one message."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.pending: deque[list[Any]] = deque()
        self.numbers = itertools.count()
        self.in_step = True

    def send(self) -> None:
        self.ranks.share([self.pending.popleft() for _ in range(len(self.pending))])

    def dismiss(self) -> None:
        if self.in_step:
            self.in_step = False
            self.ranks.share(None)
            self.ranks.leave()


class _LeadingCache:
    def __init__(self, own: Cache, orders: _Orders, *origin: int) -> None:
        self.own = own
        self.number = next(orders.numbers)
        self._orders = orders
        orders.pending.append(["fork" if origin else "new", self.number, *origin])
        self._close_theirs = weakref.finalize(self, orders.pending.append, ["close", self.number])

    @property
    def length(self) -> int:
        return self.own.length

    def commit(self, path: Sequence[int]) -> None:
        self.own.commit(path)
        self._orders.pending.append(["commit", self.number, _integers(path)])

    @property
    def spare_bytes(self) -> int:
        return self.own.spare_bytes

    @property
    def states(self) -> dict[int, int]:
        return self.own.states

    def mark(self, length: int, *, turn: bool = False) -> None:
        pass  # no shard's cache has a use for marks

    def resumable(self, length: int) -> int:
        return self.own.resumable(length)

    def fork(self, length: int) -> _LeadingCache:
        return _LeadingCache(self.own.fork(length), self._orders, self.number, length)

    def close(self) -> None:
        self.own.close()
        self._close_theirs()


class Leader:
    """Rank 0's model. The followers end when it is freed, or when the process exits."""

    def __init__(self, shard: Model, ranks: Ranks) -> None:
        self.vocab_size = shard.vocab_size
        self.max_context = shard.max_context
        self.parameters = shard.parameters
        self.weight_bytes = shard.weight_bytes
        self.cache_bytes = shard.cache_bytes
        self._shard = shard
        self._orders = _Orders(ranks)
        atexit.register(weakref.finalize(self, self._orders.dismiss))  # so that it runs before the pulse stops

    def new_cache(self) -> _LeadingCache:
        return _LeadingCache(self._shard.new_cache(), self._orders)

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        orders, caches = self._orders, [cast(_LeadingCache, feed.cache) for feed in feeds]
        if not orders.in_step:
            raise GenerationError("a pass was interrupted, which left the ranks out of step; start the job again")
        described = [
            [cache.number, *map(_integers, (feed.known, feed.tokens, feed.parents, feed.want))]
            for cache, feed in zip(caches, feeds, strict=True)
        ]
        orders.in_step = False
        orders.pending.append(["forward", *described])
        orders.send()
        with _or_abort(orders.ranks):
            logits = self._shard.forward([replace(f, cache=c.own) for c, f in zip(caches, feeds, strict=True)])
        orders.in_step = True
        return logits


def follow(shard: Model, ranks: Ranks) -> None:
    """Return when rank 0 has finished."""
    caches: dict[int, Cache] = {}
    with _or_abort(ranks):
        while (orders := ranks.share()) is not None:
            for order in orders:
                match order:
                    case ["new", number]:
                        caches[number] = shard.new_cache()
                    case ["fork", number, source, length]:
                        caches[number] = caches[source].fork(length)
                    case ["commit", number, path]:
                        caches[number].commit(path)
                    case ["close", number]:
                        caches.pop(number).close()
                    case ["forward", *feeds]:
                        shard.forward([Feed(caches[number], *rows) for number, *rows in feeds])
    ranks.leave()


@contextmanager
def _or_abort(ranks: Ranks) -> Iterator[None]:
    """A rank that drops out of a pass leaves the others waiting in the middle of it."""
    try:
        yield
    except MemoryError:
        ranks.abort("ran out of memory")
    except Exception as error:
        ranks.abort(f"lost another rank, or failed, during a pass ({one_line(error)})")


def _integers(values: Sequence[int]) -> list[int]:
    return [int(value) for value in values]
