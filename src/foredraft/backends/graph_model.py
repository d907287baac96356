"""The Model protocol over any executor: it turns feeds into a Batch, and keeps the caches' books."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, chain, pairwise
from typing import Generic, TypeVar

import numpy as np

from foredraft.backends.executor import Batch, Executor, rule_out_unlisted
from foredraft.backends.pages import PagePool, pages_for
from foredraft.backends.paging import PagedCache
from foredraft.core import Array, Feed
from foredraft.models import Graph

SomeExecutor = TypeVar("SomeExecutor", bound=Executor, covariant=True)


class GraphModel(Generic[SomeExecutor]):
    """Two models with one `pool` can read each other's caches."""

    def __init__(self, graph: Graph, executor: SomeExecutor, pool: PagePool | None = None) -> None:
        self.graph = graph
        self.executor = executor
        self.pool = pool or PagePool(executor.memory, graph)
        self.vocab_size = graph.vocab_size
        self.max_context = graph.max_context
        self.parameters = graph.parameters
        self.weight_bytes = executor.weight_bytes

    def cache_bytes(self, tokens: int) -> int:
        return self.pool.cache_bytes(tokens)

    def new_cache(self) -> PagedCache:
        return PagedCache(self.pool)

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        caches = [feed.cache for feed in feeds if isinstance(feed.cache, PagedCache) and feed.cache.pool is self.pool]
        if len(caches) != len(feeds):
            raise ValueError("a cache belongs to another model")
        positions = [cache.positions(feed) for cache, feed in zip(caches, feeds, strict=True)]
        batch = self._batch(caches, feeds, positions)
        advances = [
            cache.carried.plan(cache.length, row, len(feed.known), [*cache.tree.parents, *feed.parents])
            for cache, feed, row in zip(caches, feeds, batch.row_starts.tolist(), strict=False)
            if cache.carried and self.graph.recurrent
        ]
        if advances:
            steps = np.array([step for advance in advances for step in advance.steps], np.int64).reshape(-1, 4)
            batch = replace(batch, steps=steps, step_starts=np.cumsum([0, *(len(each.steps) for each in advances)]))
        if all(len(feed.shortlist) for feed in feeds) and feeds:
            batch = replace(batch, shortlist=reduce(np.union1d, (np.asarray(feed.shortlist) for feed in feeds)))
        logits = self.executor.run(batch)
        for cache, feed, advance in zip(caches, feeds, advances, strict=False):
            if cache.carried:
                cache.carried.advance(advance, cache.length + len(feed.known))
        for cache, feed, own in zip(caches, feeds, positions, strict=True):  # only now, as the pass may be refused
            cache.add(feed, own)
            cache.slide()
        bounds = pairwise(accumulate((len(feed.want) for feed in feeds), initial=0))
        shares = [logits[start:stop] for start, stop in bounds]
        for feed, share in zip(feeds, shares, strict=True):
            if len(feed.shortlist) != len(batch.shortlist):  # so that its guesses do not depend on the other feeds
                rule_out_unlisted(share, feed.shortlist)
        return shares

    def _batch(self, caches: Sequence[PagedCache], feeds: Sequence[Feed], positions: Sequence[list[int]]) -> Batch:
        tokens: list[int] = []
        slots: list[int] = []
        want: list[int] = []
        parents: list[int] = []
        tables: list[list[int]] = [[] for _ in self.pool.windows]
        lengths, row_starts, parent_starts, page_starts = [], [0], [0], [0]
        for cache, feed in zip(caches, feeds, strict=True):
            if feed.want and not 0 <= feed.want[0] <= feed.want[-1] < feed.rows:
                raise ValueError("wanted rows must lie within the feed")
            cache.make_room(feed.rows)
            want += [len(tokens) + row for row in feed.want]
            tokens += [*feed.known, *feed.tokens]
            slots += range(cache.slots, cache.slots + feed.rows)
            parents += [*cache.tree.parents, *feed.parents]
            for numbers, pages in zip(tables, cache.tables, strict=True):
                numbers += [page.number for page in pages[: pages_for(cache.slots + feed.rows)]]
            lengths.append(cache.length + len(feed.known))
            row_starts.append(len(tokens))
            parent_starts.append(len(parents))
            page_starts.append(len(tables[0]))
        rows = tokens, [*chain(*positions)], slots, row_starts
        lists = *rows, want, lengths, parents, parent_starts, tables, page_starts
        return Batch(*(np.array(values, np.int64) for values in lists))
