"""Which requests run, within the memory for caches, and how many of their known tokens each pass reads."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from foredraft.drafters import MAX_AUTO_ROWS, Drafter, Target
from foredraft.engine.prefixes import shared_length
from foredraft.engine.request import Request

_MAX_RUNNING = 32
_ADMISSION_ROOM = 256
"""Tokens that every running request must have room to grow by, before another joins them."""

_WORTH_WAITING_FOR = 8
"""Tokens. With fewer to gain from another's prompt, a request reads them itself and starts a pass sooner."""

_CHUNK_SECONDS = 1.0
"""So that progress shows and an interruption is heard."""
_PAUSE_SECONDS, _PAUSE_STEPS = 0.3, 2
"""While streams are running, a chunk may stretch a pass to the longer of these."""
_FIRST_CHUNK, _SMALLEST_CHUNK, _LARGEST_CHUNK = 48, 16, 256
_LARGEST_SCORED_CHUNK = 64
"""Each row of a scored prompt holds a whole vocabulary of logits."""


@dataclass(frozen=True)
class Occupancy:
    """How busy an engine is."""

    running: int = 0
    waiting: int = 0
    cache_bytes: int = 0
    """Set aside for the running requests."""
    prefix_bytes: int = 0
    cache_budget: int = 0
    """For those two together."""
    max_running: int = _MAX_RUNNING


class Scheduler:
    """First come, first served. When memory runs short the newest request gives up its caches and waits; it later
    reads its own text again, which changes nothing in its output.

    A start that several prompts share is read once: the later requests follow the first until it has, and then copy it.
    """

    def __init__(self, target: Target, drafter: Drafter, *, budget: int, prefix_budget: int, chunk: int = 0) -> None:
        """`chunk` is the rows of prompt that a pass reads when it holds no stream up. 0 is about a second's worth."""
        self._chunk = chunk
        self.waiting: deque[Request] = deque()
        """Any thread may append."""
        self.running: list[Request] = []
        self.cancellations = False
        """Set by whoever cancels a request, so that a long queue is searched only when there is cause."""
        self._leaders: dict[Request, tuple[Request, int]] = {}
        """For each follower, the older request that it waits for, and the tokens that the two share."""
        self._target = target.model
        self._drafter = drafter
        self._prefixes = target.prefixes
        self._costs = target.costs
        self._clock = target.clock
        self._budget = budget
        self._prefix_budget = prefix_budget

    def occupancy(self) -> Occupancy:
        """Safe from any thread, even during a step."""
        running = list(self.running)
        waiting = sum(not request.done and request not in running for request in list(self.waiting))
        return Occupancy(len(running), waiting, self._bytes(running), self._prefixes.bytes, self._budget)

    def schedule(self) -> dict[Request, int]:
        """The requests of the next pass, each with the number of its pending tokens to read."""
        while len(self.running) > 1 and self._bytes(self.running) > self._budget:
            self.suspend(self.running[-1])
        for request in [request for request in self.running if self._wait_is_over(request)]:
            self._catch_up(request)
        while self.waiting and len(self.running) < _MAX_RUNNING and self._has_room_for(self.waiting[0]):
            self._admit(self.waiting[0])
            self.waiting.popleft()  # only now, so that an interrupted admission loses no request
        if self._bytes(self.running) > self._budget:  # the target alone always fits, so it is the drafts that give way
            self._drafter.close(self.running[0].generation, keep=False)
            self.running[0].generation.lookahead = 0
        self._shrink_prefixes()

        active = [request for request in self.running if not (request.done or request in self._leaders)]
        shares = {request: 1 for request in active if request.generation.pending == 1}
        if prefilling := [request for request in active if request not in shares]:
            shares |= _dealt(self._chunk_rows(prefilling, decoding=list(shares)), prefilling)
        return shares

    def retire(self) -> None:
        """Free what finished, failed and cancelled requests hold."""
        if self.cancellations:
            self.cancellations = False
            for request in [request for request in list(self.waiting) if request.done]:
                self.waiting.remove(request)
        for request in [request for request in self.running if request.done]:
            self.release(request, keep=request.generation.use_cache)
            self._shrink_prefixes()

    def suspend(self, request: Request) -> None:
        """Take its caches, and put it at the head of the queue."""
        if request not in self.waiting:
            self.waiting.appendleft(request)
        self.release(request, keep=False)

    def release(self, request: Request, *, keep: bool) -> None:
        generation = request.generation
        self.running.remove(request)
        self._leaders.pop(request, None)
        self._drafter.close(generation, keep=keep)
        if keep:
            self._prefixes.keep(
                self._target, generation.tokens, generation.cache, generation.inherited + generation.generated
            )
        else:
            generation.cache.close()
        generation.matcher = None
        del generation.cache, generation.pipeline

    def forget_prefixes(self) -> None:
        self._prefixes.shrink(-1)

    def _has_room_for(self, request: Request) -> bool:
        alone = not self.running or request.done
        return alone or self._bytes([*self.running, request], _ADMISSION_ROOM) <= self._budget

    def _admit(self, request: Request) -> None:
        if request.done:
            return
        with request.failing_alone():
            request.start(self._clock())
            self._open_cache(request)
            self.running.append(request)
            self._follow_or_begin(request)

    def _catch_up(self, follower: Request) -> None:
        with follower.failing_alone():
            stale = follower.generation.cache
            self._open_cache(follower)
            stale.close()
            self._follow_or_begin(follower)

    def _open_cache(self, request: Request) -> None:
        generation, reusable = request.generation, request.reusable
        others = [other.generation for other in self.running if other is not request and other.generation.use_cache]
        running = [(other.tokens, other.cache) for other in others]
        generation.inherited = self._prefixes.generated_on(self._target, reusable)
        generation.cache = self._prefixes.open(self._target, reusable, running)

    def _follow_or_begin(self, request: Request) -> None:
        older = [other for other in self.running[: self.running.index(request)] if other.generation.use_cache]
        reusable = request.reusable
        offers = [(other, shared_length(other.generation.tokens, reusable)) for other in older if other.prefilling]
        unread = [(other, shared) for other, shared in offers if other.generation.cache.length < shared]
        leader, shared = max(unread, key=lambda offer: offer[1], default=(None, 0))
        if leader and shared >= request.generation.cache.length + _WORTH_WAITING_FOR:
            self._leaders[request] = leader, shared
        else:
            self._leaders.pop(request, None)
            self._drafter.open(request.generation)

    def _wait_is_over(self, request: Request) -> bool:
        if request not in self._leaders:
            return False
        leader, shared = self._leaders[request]
        return leader not in self.running or leader.generation.cache.length >= shared

    def _bytes(self, requests: list[Request], growth: int = 0) -> int:
        """What the requests' caches can take once they have grown by `growth` tokens and then drafted."""
        total = 0
        for request in requests:
            generation = request.generation
            draft_rows = MAX_AUTO_ROWS if generation.lookahead is None else generation.lookahead
            tokens = min(len(generation.tokens) + growth + draft_rows, generation.max_length)
            total += self._target.cache_bytes(tokens) + (self._drafter.cache_bytes(tokens) if draft_rows else 0)
        return total

    def _shrink_prefixes(self) -> None:
        self._prefixes.shrink(min(self._prefix_budget, self._budget - self._bytes(self.running)))

    def _chunk_rows(self, prefilling: list[Request], decoding: list[Request]) -> int:
        if self._chunk and not decoding and not any(request.scores_prompt for request in prefilling):
            return self._chunk
        if not self._costs.known:
            return _FIRST_CHUNK
        rows = range(_SMALLEST_CHUNK, _LARGEST_CHUNK + 1, 4)
        context = sum(request.generation.cache.length for request in [prefilling[0], *decoding])
        limit = _CHUNK_SECONDS
        if decoding:
            limit = max(_PAUSE_SECONDS, _PAUSE_STEPS * float(self._costs.seconds(len(decoding), context)))
        seconds = self._costs.seconds([len(decoding) + count for count in rows], context)
        fitting = rows[max(int((seconds <= limit).sum()) - 1, 0)]
        return min(fitting, _LARGEST_SCORED_CHUNK) if any(request.scores_prompt for request in prefilling) else fitting


def _dealt(rows: int, prefilling: list[Request]) -> dict[Request, int]:
    """Half for the oldest, so that it always moves, and half for the shortest, so that no long prompt holds them up."""
    oldest = prefilling[0]
    shares = {oldest: min(oldest.generation.pending, rows // 2)}
    left = rows - shares[oldest]
    for request in sorted(prefilling, key=lambda request: request.generation.pending):
        if more := min(request.generation.pending - shares.get(request, 0), left):
            shares[request] = shares.get(request, 0) + more
            left -= more
    return shares
