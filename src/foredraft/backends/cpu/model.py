"""The Model protocol over a compiled program."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu.cache import NativeCache, pages_for
from foredraft.backends.cpu.plan import Plan
from foredraft.core import Array, Feed


class NativeModel:
    def __init__(self, program: _kernels.Program, plan: Plan, weight_bytes: int) -> None:
        self._program = program
        self.vocab_size = plan.vocab_size
        self.max_context = plan.max_context
        self.parameters = plan.parameters
        self.weight_bytes = weight_bytes

    def cache_bytes(self, tokens: int) -> int:
        return pages_for(tokens) * self._program.page_bytes

    def new_cache(self) -> NativeCache:
        return NativeCache(self._program)

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        caches = [cast(NativeCache, feed.cache) for feed in feeds]
        bounds = [0, *accumulate(len(feed.want) for feed in feeds)]
        logits = np.empty((bounds[-1], self.vocab_size), np.float32)
        self._program.run([cache.place(feed) for cache, feed in zip(caches, feeds, strict=True)], logits)
        for cache, feed in zip(caches, feeds, strict=True):
            cache.advance(feed)
        return [logits[start:stop] for start, stop in pairwise(bounds)]
