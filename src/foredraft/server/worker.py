"""The one thread that steps the model, for every request. It sleeps when there is none.

The event loop competes with the kernels for cores, so it is woken at most once a step, and for a reply that is not
streamed, only when that has ended.
"""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from foredraft.engine.request import Request
from foredraft.engine.session import Session
from foredraft.results import Delta
from foredraft.server.errors import ApiError, api_error, report_fault
from foredraft.server.metrics import Metrics
from foredraft.server.watchdog import Watchdog


@dataclass(eq=False)
class Job:
    """The choices of one HTTP request."""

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


class Worker:
    """Runs jobs on the session, in a thread of its own. Call its public methods from the event loop only."""

    def __init__(self, session: Session, metrics: Metrics, max_queue: int) -> None:
        self._session = session
        self._metrics = metrics
        self._max_queue = max_queue
        self._jobs: set[Job] = set()
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._running: list[_Choice] = []
        self._refusal: ApiError | None = None
        self._watchdog = Watchdog(session.engine.target.parameters, time.monotonic)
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

    def check_health(self) -> None:
        if self._refusal:
            raise self._refusal.again()
        if self._watchdog.seconds_left < 0:
            raise ApiError("the engine has stopped making progress; restart the server", 503, code="stalled")

    def check_room(self, count: int) -> None:
        self.check_health()
        if count > self._max_queue:
            raise ApiError(f"the request asks for {count} choices; ask for at most {self._max_queue} at a time")
        if count + sum(len(job.choices) for job in self._jobs) > self._max_queue:
            message = f"the queue is full, as it holds at most {self._max_queue} choices; try again shortly"
            raise ApiError(message, 429, code="queue_full")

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

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self._take_arrivals():
                self._watchdog.report(self._session.engine.passes, busy=True)
                self._drop_cancelled()
                if news := self._collect(self._step()):
                    loop.call_soon_threadsafe(_announce, news)
                self._watchdog.report(self._session.engine.passes, busy=bool(self._running))
        except BaseException as error:  # or every request, now and later, would wait for ever
            report_fault(error)
            loop.call_soon_threadsafe(self.abandon, ApiError("the server has failed; restart it", 503, code="failed"))
        finally:
            self._session.cancel([choice.request for choice in self._running])

    def _step(self) -> BaseException | None:
        try:
            self._session.step()
        except BaseException as error:  # a panic in a Rust extension is not an Exception
            return error
        return None

    def _take_arrivals(self) -> bool:
        """Wait for work if there is none. False means that it is time to stop."""
        while not (self._running and self._arrivals.empty()):
            if (job := self._arrivals.get()) is None:
                return False
            self._session.submit(job.choices)
            self._running += [_Choice(job, index, request) for index, request in enumerate(job.choices)]
        return True

    def _drop_cancelled(self) -> None:
        if dropped := {choice for choice in self._running if choice.job.cancelled}:
            self._running = [choice for choice in self._running if choice not in dropped]
            self._session.cancel([choice.request for choice in dropped])
            for _ in dropped:
                self._metrics.unfinished("abort")

    def _collect(self, fault: BaseException | None) -> dict[Job, ApiError | None]:
        """Read what the step gave, and return the jobs that have something new."""
        news: dict[Job, ApiError | None] = {}
        for choice in list(self._running):
            try:
                if self._read(choice):
                    news.setdefault(choice.job)
            except Exception as error:
                news[choice.job] = self._failed(choice, api_error(error))
        if fault is not None and any(news.values()):
            report_fault(fault)
        elif fault is not None:  # the engine blamed no request, so the next step would only fail again
            failure = api_error(fault)
            news |= {choice.job: self._failed(choice, failure) for choice in list(self._running)}
        return news

    def _read(self, choice: _Choice) -> bool:
        job, delivered = choice.job, False
        while (delta := self._session.poll(choice.request)) is not None:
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
        self._session.cancel([choice.request])
        return error


def _announce(news: dict[Job, ApiError | None]) -> None:
    for job, error in news.items():
        if error:
            job.fail(error)
        else:
            job.changed.set()
