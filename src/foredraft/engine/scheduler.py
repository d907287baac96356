"""The scheduler: which requests run, within the memory for caches, and how many tokens of each a pass reads."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from foredraft.drafters import MAX_AUTO_ROWS, Drafter, TargetState
from foredraft.engine.prefixes import shared_length
from foredraft.engine.request import Request

_MAX_RUNNING = 32
_ADMISSION_ROOM = 256
"""Tokens that every running request must have room to grow by, before another joins them."""

_WORTH_WAITING_FOR = 8
"""The fewest shared tokens for which a request waits for another's prefill, rather than reading them itself."""

_CHUNK_SECONDS = 1.0
"""The longest that a chunk of prefill should take, so that progress shows and Ctrl-C is prompt."""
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
    """First come, first served. When memory runs short the newest request is preempted: it gives up its caches, and
    later reads its text again, which changes nothing in its output.

    A prefix that several prompts share is read once: the later requests wait for the first, and then fork its cache.
    """

    def __init__(
        self, target: TargetState, drafter: Drafter, *, budget: int, prefix_budget: int, chunk: int = 0
    ) -> None:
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
            self._drafter.close(self.running[0], keep=False)
            self.running[0].stop_drafting()
        self._shrink_prefixes()

        active = [request for request in self.running if not (request.done or request in self._leaders)]
        shares = {request: 1 for request in active if request.pending == 1}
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
            self.release(request, keep=request.use_cache)
            self._shrink_prefixes()

    def suspend(self, request: Request) -> None:
        """Preempt a request: drop its caches, and put it at the head of the queue."""
        if request not in self.waiting:
            self.waiting.appendleft(request)
        self.release(request, keep=False)

    def release(self, request: Request, *, keep: bool) -> None:
        """Take a request out of the batch. With `keep`, its caches go to the prefix cache."""
        self.running.remove(request)
        self._leaders.pop(request, None)
        self._drafter.close(request, keep=keep)
        cache = request.detach()
        if keep:
            self._prefixes.keep(self._target, request.tokens, cache, request.inherited + request.generated)
        else:
            cache.close()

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
            stale = follower.cache
            self._open_cache(follower)
            stale.close()
            self._follow_or_begin(follower)

    def _open_cache(self, request: Request) -> None:
        reusable = request.reusable
        running = [(other.tokens, other.cache) for other in self.running if other is not request and other.use_cache]
        inherited = self._prefixes.generated_on(self._target, reusable)
        request.attach(self._prefixes.open(self._target, reusable, running), inherited)

    def _follow_or_begin(self, request: Request) -> None:
        older = [other for other in self.running[: self.running.index(request)] if other.use_cache]
        reusable = request.reusable
        offers = [(other, shared_length(other.tokens, reusable)) for other in older if other.prefilling]
        unread = [(other, shared) for other, shared in offers if other.cache.length < shared]
        leader, shared = max(unread, key=lambda offer: offer[1], default=(None, 0))
        if leader and shared >= request.cache.length + _WORTH_WAITING_FOR:
            self._leaders[request] = leader, shared
        else:
            self._leaders.pop(request, None)
            self._drafter.open(request)

    def _wait_is_over(self, request: Request) -> bool:
        if request not in self._leaders:
            return False
        leader, shared = self._leaders[request]
        return leader not in self.running or leader.cache.length >= shared

    def _bytes(self, requests: list[Request], growth: int = 0) -> int:
        """What the requests' caches can take once they have grown by `growth` tokens and then drafted."""
        total = 0
        for request in requests:
            draft_rows = MAX_AUTO_ROWS if request.lookahead is None else request.lookahead
            tokens = min(len(request.tokens) + growth + draft_rows, request.max_length)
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
        context = sum(request.cache.length for request in [prefilling[0], *decoding])
        limit = _CHUNK_SECONDS
        if decoding:
            limit = max(_PAUSE_SECONDS, _PAUSE_STEPS * float(self._costs.seconds(len(decoding), context)))
        seconds = self._costs.seconds([len(decoding) + count for count in rows], context)
        fitting = rows[max(int((seconds <= limit).sum()) - 1, 0)]
        return min(fitting, _LARGEST_SCORED_CHUNK) if any(request.scores_prompt for request in prefilling) else fitting


def _dealt(rows: int, prefilling: list[Request]) -> dict[Request, int]:
    """Share out a chunk: half for the oldest prompt, so that it never starves, and the rest shortest first."""
    oldest = prefilling[0]
    shares = {oldest: min(oldest.pending, rows // 2)}
    left = rows - shares[oldest]
    for request in sorted(prefilling, key=lambda request: request.pending):
        if more := min(request.pending - shares.get(request, 0), left):
            shares[request] = shares.get(request, 0) + more
            left -= more
    return shares
