"""Attention models: every sequence of a batch, and every branch of a tree, side by side in one pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft.backends.rows import Rows
from foredraft.backends.transformers.library import Network, Pair, upload
from foredraft.backends.transformers.model import TorchModel
from foredraft.backends.transformers.storage import Storage, room_for
from foredraft.core import Feed


class PackedCache(Rows):
    """Keeps even the rows that a sliding window has left behind, so it can be forked at any length."""

    def __init__(self, committed: Sequence[int] = ()) -> None:
        super().__init__(committed)
        self.storage = Storage(room_for(self.length))

    def make_room(self, rows: int) -> None:
        if self.slots + rows > self.storage.capacity:
            self.storage = Storage(room_for(self.slots + rows)).fill(self.storage, self.slots)

    def commit(self, path: Sequence[int]) -> None:
        if moves := self.keep(path):
            self.storage.move([source for source, _ in moves], moves[0][1])

    def fork(self, length: int) -> PackedCache:
        fork = PackedCache(self.committed[: self.resumable(length)])
        fork.storage.fill(self.storage, length)
        return fork

    def close(self) -> None:
        super().close()
        self.storage = Storage()


class Span:
    """Adds a feed's rows to its cache, and says where they are and what they see."""

    def __init__(self, feed: Feed) -> None:
        self.cache = cache = cast(PackedCache, feed.cache)
        self.start, first_node = cache.slots, len(cache.tree)
        cache.make_room(feed.rows)
        cache.add(feed)
        self.stop = cache.slots
        self.tokens = [*feed.known, *feed.tokens]

        self._slot_positions = np.arange(self.stop)
        self._slot_positions[cache.length :] = np.add(cache.length, cache.depths)
        self.positions = self._slot_positions[self.start :]
        self._ancestors = np.zeros((feed.rows, len(cache.tree)), bool)
        for row, node in enumerate(range(first_node, len(cache.tree)), len(feed.known)):
            self._ancestors[row, cache.tree.path_to(node)] = True

    def first_seen(self, window: int | None) -> int:
        """No row sees a slot before this one."""
        return 0 if window is None else min(max(int(self.positions.min()) - window + 1, 0), self.cache.length)

    def sees(self, window: int | None) -> NDArray[np.bool_]:
        """For each row, which of the slots from `first_seen` on it attends to."""
        first = self.first_seen(window)
        theirs, own = self._slot_positions[first:], self.positions[:, None]
        seen = theirs <= own
        seen[:, self.cache.length - first :] = self._ancestors
        return np.asarray(seen if window is None else seen & (theirs > own - window))


class PackedModel(TorchModel):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._slot_bytes = 0

    def cache_bytes(self, tokens: int) -> int:
        """Known once a pass has run."""
        return room_for(tokens) * self._slot_bytes

    def new_cache(self) -> PackedCache:
        return PackedCache()

    def logits(self, feeds: Sequence[Feed]) -> Tensor:
        network, spans = self.network, [Span(feed) for feed in feeds]
        offsets = list(accumulate((feed.rows for feed in feeds), initial=0))
        firsts = {kind: [span.first_seen(window) for span in spans] for kind, window in network.windows.items()}

        def remember(layer: int, new: Pair) -> Pair:
            seen = []
            for span, offset, first in zip(spans, offsets, firsts[network.kind_of(layer)], strict=False):
                keys, values = (tensor.narrow(-2, offset, len(span.tokens)) for tensor in new)
                span.cache.storage.write(layer, span.start, (keys, values))
                seen.append(span.cache.storage.read(layer, first, span.stop))
            if len(seen) == 1:
                return seen[0]
            return torch.cat([keys for keys, _ in seen], -2), torch.cat([values for _, values in seen], -2)

        tokens = upload(np.concatenate([span.tokens for span in spans]), network.device)
        positions = upload(np.concatenate([span.positions for span in spans]), network.device)
        masks = {
            kind: self.additive(torch.block_diag(*(upload(span.sees(window), network.device) for span in spans)))  # type: ignore[no-untyped-call]
            for kind, window in network.windows.items()
        }
        want = [offset + row for offset, feed in zip(offsets, feeds, strict=False) for row in feed.want]
        logits = network.attend(tokens, positions, masks, remember, want)
        if not self._slot_bytes:
            storage = spans[0].cache.storage
            self._slot_bytes = sum(tensor.nbytes for tensor in storage.tensors()) // storage.capacity
        return logits

    def additive(self, seen: Tensor) -> Tensor:
        mask = torch.full_like(seen, torch.finfo(self.network.dtype).min, dtype=self.network.dtype)
        return mask.masked_fill_(seen, 0)[None, None]
