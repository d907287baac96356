"""The scheduler: which requests run, within the memory for caches, and how many tokens of each a pass reads."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from foredraft.drafters import MAX_AUTO_ROWS, Drafter, TargetState
from foredraft.engine.request import Request

_MAX_RUNNING = 32
_ADMISSION_ROOM = 256
"""Tokens that every running request must have room to grow by, before another joins them."""
_SETUP_TOKENS = 100_000
"""Starting a request takes time by the length of its text. Past this many tokens, the rest wait for the next step."""

_WORTH_WAITING_FOR = 8
"""The fewest shared tokens for which a request waits for another's prefill, rather than reading them itself."""

_CHUNK_SECONDS = 1.0
"""The longest that a chunk of prefill should take, so that progress shows and Ctrl-C is prompt."""
_PAUSE_SECONDS, _PAUSE_STEPS = 0.3, 2
"""While streams are running, a chunk may stretch a pass to the longer of these."""
_FIRST_CHUNK, _SMALLEST_CHUNK, _LARGEST_CHUNK = 48, 16, 256
_LARGEST_SCORED_CHUNK = 64
"""Each row of a scored prompt holds a whole vocabulary of logits."""
_MOST_FIXED_ROWS = 128
"""The rows that one job's fixed lookaheads may add to a pass. The planner keeps automatic ones to those that pay."""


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


@dataclass(eq=False)
class _Job:
    """Requests that were submitted together, such as the choices of one call. Jobs share the batch evenly."""

    number: int
    waiting: deque[Request]


class Scheduler:
    """A free place in the batch goes to the job that has the fewest, and then to the oldest.

    The job with the most places gives one up when memory runs short, or when another job has none. The request that
    is preempted goes on later from its text, which changes nothing in its output.

    A prefix that several prompts share is read once: the later requests wait for the first, and then fork its cache.
    """

    def __init__(
        self, target: TargetState, drafter: Drafter, *, budget: int, prefix_budget: int, chunk: int = 0
    ) -> None:
        """`chunk` is the rows of prompt that a pass reads when it holds no stream up. 0 is about a second's worth."""
        self._chunk = chunk
        self.running: list[Request] = []
        self.cancellations = False
        """Set by whoever cancels a request, so that a long queue is searched only when there is cause."""
        self._queue: list[_Job] = []
        """The jobs that have requests waiting. Any thread may append."""
        self._job_numbers = count()
        self._jobs: dict[Request, _Job] = {}
        """The job of each running request."""
        self._leaders: dict[Request, tuple[Request, int]] = {}
        """For each follower, the older request that it waits for, and the tokens that the two share."""
        self._target = target.model
        self._drafter = drafter
        self._prefixes = target.prefixes
        self._costs = target.costs
        self._clock = target.clock
        self._budget = budget
        self._prefix_budget = prefix_budget

    @property
    def waiting(self) -> list[Request]:
        return [request for job in list(self._queue) for request in list(job.waiting)]

    @property
    def idle(self) -> bool:
        return not (self._queue or self.running)

    def occupancy(self) -> Occupancy:
        """Safe from any thread, even during a step."""
        running = list(self.running)
        waiting = sum(not request.done and request not in running for request in self.waiting)
        return Occupancy(len(running), waiting, self._bytes(running), self._prefixes.bytes, self._budget)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests as one job. Safe from any thread, even during a step."""
        if requests:
            self._queue.append(_Job(next(self._job_numbers), deque(requests)))

    def schedule(self) -> dict[Request, int]:
        """The requests of the next pass, each with the number of its pending tokens to read."""
        while len(self.running) > 1 and self._bytes(self.running) > self._budget:
            self.suspend(self._first_to_give_way())
        allowance = _SETUP_TOKENS
        for request in [request for request in self.running if self._wait_is_over(request)]:
            if allowance > 0:
                allowance -= _setup_tokens(request)
                self._catch_up(request)
        allowance = _SETUP_TOKENS
        while allowance > 0 and (job := self._make_room()):
            allowance -= _setup_tokens(job.waiting[0])
            self._admit(job.waiting[0], job)
            job.waiting.popleft()  # only now, so that an interrupted admission loses no request
        if self._bytes(self.running) > self._budget:  # the target alone always fits, so it is the drafts that give way
            self._drafter.close(self.running[0], keep=False)
            self.running[0].stop_drafting()
        self._shrink_prefixes()

        active = [request for request in self.running if not (request.done or request in self._leaders)]
        shares = {request: 1 for request in active if request.pending == 1}
        if prefilling := [request for request in active if request not in shares]:
            shares |= _dealt(self._chunk_rows(prefilling, decoding=list(shares)), prefilling)
        return self._within_fixed_rows(shares)

    def retire(self) -> None:
        """Free what finished, failed and cancelled requests hold."""
        if self.cancellations:
            self.cancellations = False
            for job in list(self._queue):
                job.waiting = deque(request for request in job.waiting if not request.done)
        for job in [job for job in self._queue if not job.waiting]:
            self._queue.remove(job)
        for request in [request for request in self.running if request.done]:
            self.release(request, keep=request.use_cache)
            self._shrink_prefixes()
        if self.idle:
            self._shrink_prefixes()

    def suspend(self, request: Request, *, keep: bool = False) -> None:
        """Preempt a request: take it out of the batch, and put it at the head of its job's queue."""
        job = self._jobs[request]
        if job not in self._queue:
            self._queue.append(job)
        if request not in job.waiting:
            job.waiting.appendleft(request)
        self.release(request, keep=keep)

    def release(self, request: Request, *, keep: bool) -> None:
        """Take a request out of the batch. With `keep`, its caches go to the prefix cache."""
        self.running.remove(request)
        del self._jobs[request]
        self._leaders.pop(request, None)
        self._drafter.close(request, keep=keep)
        tokens, generated = request.tokens, request.inherited + request.generated
        cache = request.detach()
        if keep:
            self._prefixes.keep(self._target, tokens, cache, generated)
        else:
            cache.close()

    def forget_prefixes(self) -> None:
        self._prefixes.shrink(-1)

    def _make_room(self) -> _Job | None:
        """The job whose next request can start now, if there is one. That may preempt a request of another job."""
        jobs, places = [job for job in self._queue if job.waiting], self._places()
        if not jobs or len(places) == _MAX_RUNNING:
            return None
        jobs.sort(key=lambda job: (places[job], job.number))
        if not self.running:
            return jobs[0]
        free, victim = self._budget - self._bytes(self.running, _ADMISSION_ROOM), self._first_to_give_way()
        # Later jobs may pass one that waits for memory, as long as it will still fit once the earlier ones have gone.
        first = jobs[0]
        passers = [request for request in self.running if self._jobs[request].number > first.number]
        spare = self._budget - self._bytes([first.waiting[0], *passers], _ADMISSION_ROOM)
        for job in jobs:
            needed = self._bytes([job.waiting[0]], _ADMISSION_ROOM)
            if job is not first and (job.number < first.number or needed > spare):
                continue
            if job.waiting[0].done or (needed <= free and len(self.running) < _MAX_RUNNING):
                return job
            owed = not places[job] and places[self._jobs[victim]] > 1
            if owed and needed <= free + self._bytes([victim], _ADMISSION_ROOM):
                self.suspend(victim, keep=victim.use_cache)
                return job
        return None

    def _places(self) -> Counter[_Job]:
        return Counter(self._jobs[request] for request in self.running)

    def _first_to_give_way(self) -> Request:
        """The newest request of the job that has the most places."""
        places = self._places()
        return max(reversed(self.running), key=lambda request: places[self._jobs[request]])

    def _admit(self, request: Request, job: _Job) -> None:
        if request.done:
            return
        with request.failing_alone():
            request.start(self._clock())
            self._open_cache(request)
            self._jobs[request] = job
            self.running.append(request)
            self._follow_or_begin(request)

    def _catch_up(self, follower: Request) -> None:
        with follower.failing_alone():
            stale = follower.cache
            self._open_cache(follower)
            stale.close()
            self._follow_or_begin(follower)

    def _open_cache(self, request: Request) -> None:
        running = [(other.tokens, other.cache) for other in self.running if other is not request and other.use_cache]
        cache = self._prefixes.open(self._target, request.reusable, running)
        request.attach(cache, self._prefixes.generated_on(self._target, cache))

    def _follow_or_begin(self, request: Request) -> None:
        older = [other for other in self.running[: self.running.index(request)] if other.use_cache and other.prefilling]
        offers = [(other, self._prefixes.shared_by(other.cache, request.cache)) for other in older]
        unread = [(other, shared) for other, shared in offers if self._reads_from(other) < shared]
        leader, shared = max(unread, key=lambda offer: offer[1], default=(None, 0))
        if leader and shared >= request.cache.length + _WORTH_WAITING_FOR:
            self._leaders[request] = leader, shared
        else:
            self._leaders.pop(request, None)
            self._drafter.open(request)

    def _reads_from(self, request: Request) -> int:
        """Where a request will go on reading. A follower skips all that it shares with its leader."""
        return self._leaders[request][1] if request in self._leaders else request.cache.length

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
        free = self._budget - self._bytes(self.running)
        # A request that is waiting may be about to need a prefix which is too large to keep for its own sake.
        self._prefixes.shrink(free if self._leaders or self._queue else min(free, self._prefix_budget))

    def _within_fixed_rows(self, shares: dict[Request, int]) -> dict[Request, int]:
        """Requests with too many drafted rows between them take turns, as shorter drafts could change their text."""
        rows, resting = Counter[_Job](), set()
        for request in sorted(shares, key=lambda request: request.generated):
            if request.lookahead and shares[request] == request.pending:
                job = self._jobs[request]
                rows[job] += min(request.lookahead, request.remaining - 1)
                if rows[job] > _MOST_FIXED_ROWS:
                    resting.add(request)
        return {request: share for request, share in shares.items() if request not in resting}

    def _chunk_rows(self, prefilling: list[Request], decoding: list[Request]) -> int:
        if self._chunk and not decoding and not any(request.scores_prompt for request in prefilling):
            return self._chunk
        if not self._costs.known:
            return _FIRST_CHUNK
        rows = range(_SMALLEST_CHUNK, _LARGEST_CHUNK + 1, 4)
        context = max(each.cache.length for each in prefilling) + sum(each.cache.length for each in decoding)
        limit = _CHUNK_SECONDS
        if decoding:
            limit = max(_PAUSE_SECONDS, _PAUSE_STEPS * float(self._costs.seconds(len(decoding), context)))
        seconds = self._costs.seconds([len(decoding) + chunk for chunk in rows], context)
        fitting = rows[max(int((seconds <= limit).sum()) - 1, 0)]
        return min(fitting, _LARGEST_SCORED_CHUNK) if any(request.scores_prompt for request in prefilling) else fitting


def _setup_tokens(request: Request) -> int:
    return len(request.tokens) + len(request.prediction)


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
