"""The decoding loop.

There is only one: plain decoding is an empty draft, prefill is a longer run of known tokens, and a batch is a list.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from foredraft.core import Draft, Feed
from foredraft.drafters import Drafter, Generation, TargetState
from foredraft.drafters.target import timed
from foredraft.engine.picks import picks_of, without_twins
from foredraft.engine.request import Request, within_mask_allowance
from foredraft.engine.scheduler import Scheduler
from foredraft.errors import GenerationError


class Engine:
    """Runs the scheduled requests a round at a time, into their outboxes. Only one thread at a time may step it."""

    def __init__(self, target: TargetState, drafter: Drafter, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.target = target.model
        self.drafter = drafter
        self.passes = 0
        """How many the target has finished."""
        self._costs = target.costs
        self._clock = target.clock
        self._accelerator = target.accelerator

    def step(self) -> None:
        """Schedule, propose, run the target once, verify, commit and emit."""
        try:
            if shares := within_mask_allowance(self.scheduler.schedule()):
                self._round(shares)
            self.scheduler.retire()
        except MemoryError:
            self.scheduler.forget_prefixes()
            self.abort(GenerationError("ran out of memory while generating; lower cache_bytes or max_context"))
        except BaseException as error:
            if not isinstance(error, Exception):  # a Ctrl-C is meant for one caller, not for the others' requests
                for request in reversed([request for request in self.scheduler.running if request.resumable]):
                    self.scheduler.suspend(request)
            self.abort(GenerationError(f"the step that served this request was cut short by {error!r}; send it again"))
            raise

    def abort(self, error: GenerationError) -> None:
        """Fail the running requests. Their caches may be half written, so none is kept."""
        for request in list(self.scheduler.running):
            request.fail(error)
            self.scheduler.release(request, keep=False)

    def _round(self, shares: dict[Request, int]) -> None:
        start = self._clock()
        context = sum(request.cache.length for request in shares)
        prefilling = {request: rows for request, rows in shares.items() if request.prefilling}
        for request, rows in prefilling.items():
            self.drafter.read_prompt(request, rows, len(self.scheduler.running))
        ready = [request for request, rows in shares.items() if rows == request.pending]
        proposed = self.drafter.propose(ready, sum(shares.values()), context)

        work: list[tuple[Request, Draft | None, Feed]] = []
        for request, rows in shares.items():
            draft = proposed.get(request, Draft()) if rows == request.pending else None
            if isinstance(draft, GenerationError):
                request.fail(draft)
            else:
                work.append((request, draft, _feed(request, rows, draft)))
        if not work:
            return

        feeds, picks = [feed for _, _, feed in work], {}
        with timed(self._clock, self._accelerator, partial(self._costs.observe, sum(f.rows for f in feeds), context)):
            all_logits = self.target.forward(feeds)
        if self._accelerator:
            drafts = [
                (r, draft, logits) for (r, draft, _), logits in zip(work, all_logits, strict=True) if draft is not None
            ]
            picks = picks_of(self._accelerator, self.drafter, drafts)
        self.passes += 1

        new_tokens: dict[Generation, Sequence[int]] = {}
        for (request, draft, feed), logits in zip(work, all_logits, strict=True):
            with request.recording(draft):
                if request in prefilling:
                    request.note_prompt(logits, feed.cache.length - len(feed.known))
                if draft is not None:
                    scored = logits[-1 - len(draft) :]
                    self.drafter.study(request, draft, scored)
                    verified = without_twins(draft, picks[request]) if request in picks else draft
                    delta = request.advance(verified, scored, self.drafter.predicted(request), picks.get(request))
                    new_tokens[request] = delta.token_ids
                    request.emit(delta, start, self._clock())
            if request.spoilt:
                self.scheduler.suspend(request)
        self.drafter.observe(new_tokens, None if prefilling else self._clock() - start)


def _feed(request: Request, rows: int, draft: Draft | None) -> Feed:
    """A request's share of the target's pass. `draft` is None for a chunk of prefill that is not the last."""
    cache = request.cache
    known = request.tokens[cache.length : cache.length + rows]
    if draft is None:
        return Feed(cache, known, want=range(rows) if request.scores_prompt else ())
    first_wanted = 0 if request.scores_prompt else rows - 1
    return Feed(cache, known, draft.tokens, draft.parents, range(first_wanted, rows + len(draft)))
