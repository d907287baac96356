"""The one thread that steps the models, for every request. It sleeps when there is none.

Each model has threads for all the cores, which spin between passes, so models take turns and never run at once.

The event loop competes with the kernels for cores, so it is woken at most once a step, and for a reply that is not
streamed, only when that has ended.
"""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from foredraft.engine.request import Request
from foredraft.engine.scheduler import Occupancy
from foredraft.engine.session import Session
from foredraft.results import Delta
from foredraft.server.errors import ApiError, api_error, report_fault
from foredraft.server.metrics import Metrics
from foredraft.server.watchdog import Watchdog

_LEAD_SECONDS = 0.05
"""How far one model's time may run ahead of another's. Its threads spin for 3 ms into the next turn."""


@dataclass(eq=False)
class Job:
    """The choices of one HTTP request."""

    session: Session
    choices: Sequence[Request]
    live: bool
    """Whether each delta is wanted at once, rather than with the last of its choice."""
    output: deque[tuple[int, list[Delta]]] = field(default_factory=deque)
    """Deltas that have yet to be sent, each group with the index of its choice."""
    error: ApiError | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    cancelled: bool = False
    since: float = field(default_factory=time.monotonic)

    def fail(self, error: ApiError) -> None:
        """Cancel the job and report an error to its client. Call it from the event loop only."""
        self.error, self.cancelled = self.error or error, True
        self.changed.set()


@dataclass(eq=False)
class _Choice:
    """One choice of a job, while it runs."""

    job: Job
    index: int
    request: Request
    deltas: list[Delta] = field(default_factory=list)


@dataclass(frozen=True)
class _Release:
    """Asks the thread to let go of a session."""

    session: Session
    done: Future[None] = field(default_factory=Future)


class Worker:
    """Runs jobs on their sessions, in a thread of its own. Call its public methods from the event loop only."""

    def __init__(self, metrics: Metrics, max_queue: int, parameters: int) -> None:
        """`parameters` are those of the largest model."""
        self._sessions: list[Session] = []
        self._metrics = metrics
        self._max_queue = max_queue
        self._jobs: set[Job] = set()
        self._arrivals: queue.SimpleQueue[Job | _Release | None] = queue.SimpleQueue()
        self._running: list[_Choice] = []
        self._lobby: set[asyncio.Future[ApiError]] = set()
        """An entry for each request that is waiting for its model, by which it is told to give up."""
        self._seconds: dict[Session, float] = {}
        """The time that each busy session has had."""
        self._turn: Session | None = None
        self._passes = 0
        self._refusal: ApiError | None = None
        self._watchdog = Watchdog(parameters, time.monotonic)
        self.stuck = False
        """Whether the thread had to be left behind, in a step that did not end."""

    @contextmanager
    def working(self) -> Iterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], name="foredraft", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._arrivals.put(None)
            thread.join(max(self._watchdog.seconds_left, 1))
            self.stuck = thread.is_alive()

    def adopt(self, session: Session) -> None:
        self._sessions.append(session)

    async def release(self, session: Session) -> None:
        """Return once the thread has finished with a session that has no jobs left, so that it can be closed."""
        self._arrivals.put(release := _Release(session))
        await asyncio.shield(asyncio.wrap_future(release.done))
        self._sessions.remove(session)

    def occupancy(self) -> list[Occupancy]:
        return [Occupancy(waiting=len(self._lobby)), *(session.occupancy() for session in self._sessions)]

    def check_health(self) -> None:
        if self._refusal:
            raise self._refusal.again()
        if self._watchdog.seconds_left < 0:
            raise ApiError("the engine has stopped making progress; restart the server", 503, code="stalled")

    def check_room(self, count: int) -> None:
        self.check_health()
        if count > self._max_queue:
            raise ApiError(f"the request asks for {count} choices; ask for at most {self._max_queue} at a time")
        if count + len(self._lobby) + sum(len(job.choices) for job in self._jobs) > self._max_queue:
            message = f"the queue is full, as it holds at most {self._max_queue} choices; try again shortly"
            raise ApiError(message, 429, code="queue_full")

    async def wait_for(self, loading: asyncio.Future[Any]) -> None:
        """Hold a place in the queue until a model has loaded or failed to."""
        self.check_room(1)
        self._lobby.add(refusal := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([loading, refusal], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._lobby.remove(refusal)
        if refusal.done():
            raise refusal.result().again()

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Run a job while the block lasts. On exit, its unfinished choices stop after the step in progress."""
        self.check_room(len(job.choices))
        self._jobs.add(job)
        self._arrivals.put(job)
        try:
            yield
        finally:
            job.cancelled = True
            self._jobs.remove(job)

    def abandon(self, error: ApiError) -> None:
        """Fail every job, and any that comes later."""
        self._refusal = error
        for job in self._jobs:
            job.fail(error)
        for refusal in self._lobby:
            if not refusal.done():
                refusal.set_result(error)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self._take_arrivals():
                self._watchdog.report(self._passes, busy=True)
                self._drop_cancelled()
                if news := self._take_turn():
                    loop.call_soon_threadsafe(_announce, news)
                self._watchdog.report(self._passes, busy=bool(self._running))
                del news  # or the latest jobs would keep their session alive while the thread sleeps
        except BaseException as error:  # or every request, now and later, would wait for ever
            report_fault(error)
            loop.call_soon_threadsafe(self.abandon, ApiError("the server has failed; restart it", 503, code="failed"))
        finally:
            _cancel(self._running)

    def _take_turn(self) -> dict[Job, ApiError | None]:
        """Step one session. The busy ones get equal time, so a small model is not held to a large one's pace."""
        busy = dict.fromkeys(choice.job.session for choice in self._running)
        least = min((self._seconds[session] for session in busy if session in self._seconds), default=0.0)
        self._seconds = seconds = {session: self._seconds.get(session, least) for session in busy}
        if self._turn not in seconds or seconds[self._turn] > least + _LEAD_SECONDS:
            self._turn = min(seconds, key=seconds.__getitem__, default=None)
        if (session := self._turn) is None:
            return {}
        start, fault = time.monotonic(), self._step(session)
        seconds[session] += time.monotonic() - start
        return self._collect(session, fault)

    def _step(self, session: Session) -> BaseException | None:
        passes = session.engine.passes
        try:
            session.step()
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            return error
        finally:
            self._passes += session.engine.passes - passes
        return None

    def _take_arrivals(self) -> bool:
        """Wait for work if there is none. False means that it is time to stop."""
        while not (self._running and self._arrivals.empty()):
            if not self._take_arrival():
                return False
        return True

    def _take_arrival(self) -> bool:
        match arrival := self._arrivals.get():
            case Job():
                arrival.session.submit(arrival.choices)
                self._running += [_Choice(arrival, index, request) for index, request in enumerate(arrival.choices)]
            case _Release():
                self._drop_cancelled()
                self._seconds.pop(arrival.session, None)
                self._turn = None
                self._watchdog.report(self._passes, busy=bool(self._running))
                arrival.done.set_result(None)
        return arrival is not None

    def _drop_cancelled(self) -> None:
        if dropped := {choice for choice in self._running if choice.job.cancelled}:
            self._running = [choice for choice in self._running if choice not in dropped]
            _cancel(dropped)
            for _ in dropped:
                self._metrics.unfinished("abort")

    def _collect(self, session: Session, fault: BaseException | None) -> dict[Job, ApiError | None]:
        """Read what the step gave, and return the jobs that have something new."""
        news: dict[Job, ApiError | None] = {}
        for choice in self._choices_of(session):
            try:
                if self._read(choice):
                    news.setdefault(choice.job)
            except Exception as error:
                news[choice.job] = self._failed(choice, api_error(error))
        if fault is not None and any(news.values()):
            report_fault(fault)
        elif fault is not None:  # the engine blamed no request, so the next step would only fail again
            failure = api_error(fault)
            news |= {choice.job: self._failed(choice, failure) for choice in self._choices_of(session)}
        return news

    def _choices_of(self, session: Session) -> list[_Choice]:
        return [choice for choice in self._running if choice.job.session is session]

    def _read(self, choice: _Choice) -> bool:
        job, delivered = choice.job, False
        while (delta := job.session.poll(choice.request)) is not None:
            choice.deltas.append(delta)
            self._metrics.progressed(choice.deltas, time.monotonic() - job.since)
            if job.live or delta.result:
                job.output.append((choice.index, [delta] if job.live else choice.deltas))
                delivered = True
            if delta.result:
                self._running.remove(choice)
                break
        return delivered

    def _failed(self, choice: _Choice, error: ApiError) -> ApiError:
        self._running.remove(choice)
        self._metrics.unfinished("error")
        _cancel([choice])
        return error


def _cancel(choices: Collection[_Choice]) -> None:
    for session in {choice.job.session for choice in choices}:
        session.cancel([choice.request for choice in choices if choice.job.session is session])


def _announce(news: dict[Job, ApiError | None]) -> None:
    for job, error in news.items():
        if error:
            job.fail(error)
        else:
            job.changed.set()
