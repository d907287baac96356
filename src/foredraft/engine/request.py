"""One request: its state, and turning verified tokens into output."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from foredraft.core import NO_TOKEN, ROOT, Array, Cache, Distribution, Draft
from foredraft.drafters.generation import Mode
from foredraft.drafters.source import Branch
from foredraft.engine.options import RequestOptions
from foredraft.errors import ForedraftError, GenerationError, shown
from foredraft.grammar import MaskAllowance, Matcher
from foredraft.results import Delta, FinishReason, Origin, Result, Stats, TokenLogprob
from foredraft.sampling import LogitsPipeline, Noise, fresh_seed, probability, token_logprob
from foredraft.sampling.distributions import point_mass
from foredraft.sampling.selection import highest
from foredraft.text.reading import ReplyReader


class DeadEndError(GenerationError):
    """A request's own options or grammar left it no token, so sending it again would not help."""


@dataclass(frozen=True)
class PrefillProgress:
    done: int
    total: int


class Request:
    """One reply being generated. It owns all of its state: the scheduler, the loop and the session call its methods.

    Drafters see it as a `Generation`, which describes the attributes that they share.
    """

    cache: Cache
    pipeline: LogitsPipeline
    """This and the cache exist only while the request is running."""

    def __init__(
        self,
        prompt: list[int],
        options: RequestOptions,
        choice: int,
        reader: ReplyReader,
        new_matcher: Callable[[frozenset[int]], Matcher] | None,
        vocab_size: int,
        max_context: int,
    ) -> None:
        """`choice` tells apart several replies with one seed. `new_matcher` is given the stop tokens."""
        params = self._params = options.sampling
        self.tokens = self._prompt = prompt
        """The text so far. Before they start and once they end, the choices of a prompt share one list."""
        self.prompt_length = len(prompt)
        self.max_length = min(
            max_context, len(prompt) + (max_context if params.max_tokens is None else params.max_tokens)
        )
        self.verifier = options.verifier
        self.mode: Mode = "greedy" if params.temperature == 0 else "coupled" if self.verifier.coupled else "sampled"
        self.noise = Noise(fresh_seed() if params.seed is None else params.seed, choice)
        self.lookahead = options.lookahead
        self.prediction = options.prediction
        self.use_cache = options.use_cache
        self.matcher: Matcher | None = None
        self.inherited = 0.0
        self.probabilities: list[float] = []
        self.outbox: deque[Delta | PrefillProgress | ForedraftError] = deque()
        self.done = False
        """Whether it has finished, failed or been cancelled."""
        self.resumable = True
        """False while a round is half recorded."""
        self.spoilt = False
        """Whether a draft may have left NaN in its cache, so that it has to read its text again."""
        self._stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else options.eos_ids)
        self._new_matcher = new_matcher
        self._vocab_size = vocab_size
        self._stats = Stats(prompt_tokens=len(prompt))
        self._reader = reader
        self._text: list[str] = []
        self._logprobs: list[TokenLogprob] | None = None if params.logprobs is None else []
        self._prompt_logprobs: list[TokenLogprob | None] | None = None if params.prompt_logprobs is None else [None]
        self._started: float | None = None
        self._prompt_begun = False
        self._held: tuple[Delta, float, float] | None = None
        """The arguments of an `emit` that waits for a mask, to tell whether its delta is the last."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cache.length

    @property
    def prefilling(self) -> bool:
        return self.pending > 1 or not self.generated

    @property
    def scores_prompt(self) -> bool:
        """Whether some prompt tokens still need their log-probabilities."""
        return self._prompt_logprobs is not None and len(self._prompt_logprobs) < self.prompt_length

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from the prefix cache. The last token, and a scored prompt, need logits instead."""
        return self.tokens[:-1] if self.use_cache and not self.scores_prompt else []

    def stops_after(self, branch: Sequence[int]) -> bool:
        if branch and branch[-1] in self._stop_ids:
            return True
        return self.matcher is not None and (not self.matcher.can_afford(branch) or self.matcher.finished(branch))

    def join_round(self, allowance: MaskAllowance) -> bool:
        """Take a share in a round's time for masks, and say whether the request can run in that round."""
        if self.matcher:
            self.matcher.allowance = allowance
        if self._held and not self.done:
            with self.recording(None):
                held, self._held = self._held, None
                self.emit(*held)
        return not (self._held or self.done)

    def start(self, now: float) -> None:
        """Prepare to run: at first, and again after each preemption."""
        # Penalties take memory by the vocabulary, which a request that is only waiting should not hold.
        prompt, output = self._prompt, self.tokens[self.prompt_length :]
        self.tokens = prompt + output
        if self._new_matcher and not self.matcher:  # it outlasts a preemption, as following a long text again is slow
            self.matcher = self._new_matcher(self._stop_ids)
        self.pipeline = LogitsPipeline(self._params, prompt, self._stop_ids, self._vocab_size, self.matcher)
        self.pipeline.extend(output)
        self.spoilt = False
        if self._started is None:
            self._started = now

    def attach(self, cache: Cache, inherited: float) -> None:
        """Take a target's cache, which may hold the start of the text already."""
        self.cache, self.inherited = cache, inherited

    def detach(self) -> Cache:
        """Stop running, and hand the cache back."""
        cache, self.matcher = self.cache, None if self.done else self.matcher
        del self.cache, self.pipeline
        if self.done:
            self.tokens = self._prompt
        return cache

    def stop_drafting(self) -> None:
        self.lookahead = 0

    def note_prompt(self, logits: Array, first_position: int) -> None:
        """Record a chunk of prefill. `logits` starts at `first_position` if the prompt is being scored."""
        if not self._prompt_begun:
            self._prompt_begun, self._stats.cached_tokens = True, first_position
        if self._prompt_logprobs is not None and self.scores_prompt:
            for position in range(len(self._prompt_logprobs), min(self.cache.length + 1, self.prompt_length)):
                row, top = logits[position - 1 - first_position], self._params.prompt_logprobs or 0
                self._prompt_logprobs.append(token_logprob(row, self.tokens[position], top))
        if not self.generated:
            self.outbox.append(PrefillProgress(self.cache.length, self.prompt_length))

    def advance(
        self, draft: Draft, logits: Array, predicted: Collection[Branch], picks: Sequence[int] | None = None
    ) -> Delta:
        """Verify a draft, cut at the first stop, and commit. `logits` has a row for ROOT, then one for each node.

        A row that gives no distribution may lie past a stop string, or after a guess that is then rejected. So the
        verifier sees it as certain of a token that does not exist. If that token is drawn, the round ends before it,
        and the request fails in the next, just where plain decoding would.

        An accelerator's `picks` have an entry for each row, which is the token that the verifier would draw from it.
        """
        distributions: dict[int, Distribution] = {}
        impossible = self._vocab_size

        def target(node: int) -> Distribution | None:
            branch = draft.branch(node)
            if len(branch) == self.remaining or self.stops_after(branch):
                return None
            if picks and picks[node - ROOT] != NO_TOKEN:
                return point_mass(picks[node - ROOT])
            try:
                distributions[node] = self._distribution(logits[node - ROOT], branch)
            except GenerationError:
                if node == ROOT:
                    raise
                return point_mass(impossible)
            return distributions[node]

        verdict = self.verifier.verify(draft, target, self.noise.at(len(self.tokens)))
        nodes = [ROOT, *verdict.path]
        tokens = [draft.tokens[node] for node in verdict.path]
        origins: list[Origin] = ["accepted"] * len(tokens)
        if verdict.token is not None and verdict.token != impossible:
            tokens.append(verdict.token)
            origins.append("corrected" if nodes[-1] in draft.parents else "bonus")

        text, count = self._spell(tokens)
        tokens, path = tokens[:count], verdict.path[:count]
        self.cache.commit(path[: count - 1])  # the last token stays pending, as the next round needs its logits
        self.tokens += tokens
        self.pipeline.extend(tokens)
        if self.matcher:
            self.matcher.extend(tokens)
        if self.mode == "sampled":
            self.probabilities += [probability(distributions[n], x) for n, x in zip(nodes, tokens, strict=False)]
        self._stats.target_calls += bool(tokens)
        if draft:
            self._count(draft, path, predicted)
        logprobs = None
        if self._logprobs is not None:
            top = self._params.logprobs or 0
            logprobs = [token_logprob(logits[n - ROOT], token, top) for n, token in zip(nodes, tokens, strict=False)]
            self._logprobs += logprobs
        return Delta(text, tokens, origins[:count], logprobs)

    def emit(self, delta: Delta, round_start: float, now: float) -> None:
        """Hand a round's delta to the reader, with the result if it was the last."""
        assert self._started is not None
        if self.matcher and not self.matcher.can_afford():
            self._held = delta, round_start, now
            return
        if self._text:
            self._stats.decode_seconds += now - round_start
        else:
            self._stats.prefill_seconds = now - self._started
        reason = self._finish_reason()
        if reason is None:
            self._text.append(delta.text)
            self.outbox.append(self._reader.parsed(delta))
            return
        text, output = "".join(self._text) + delta.text, self.tokens[self.prompt_length :]
        self._stats.new_tokens = len(output)
        result = Result(text, output, reason, self._logprobs, self._prompt_logprobs, self._stats)
        self.outbox.append(self._reader.finish(delta, result))
        self.done = True

    def cancel(self) -> None:
        self.done = True

    def fail(self, error: ForedraftError) -> None:
        if not self.done:
            self.outbox.append(error)
            self.done = True

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """For work that touches no other request: a fault in it fails this one, and the step goes on."""
        try:
            yield
        except GenerationError as error:
            self.fail(error)
        except MemoryError:  # which is everyone's concern
            raise
        except Exception as error:
            self.use_cache = False  # its caches may be half written
            failure = GenerationError(f"this request was cut short by {type(error).__name__}: {shown(str(error))}")
            failure.__cause__ = error
            self.fail(failure)

    @contextmanager
    def recording(self, draft: Draft | None) -> Iterator[None]:
        """As `failing_alone`, for recording a round. A request that is interrupted in here cannot be resumed.

        Attention gives a hidden row a weight of zero, and zero times NaN is NaN, so one bad guess can spoil every row
        of its pass. Logits that are not numbers therefore count only once they have come without a draft.
        """
        self.resumable = False
        with self.failing_alone():
            try:
                yield
            except GenerationError as error:
                if not draft or isinstance(error, DeadEndError):
                    raise
                self.stop_drafting()
                self.spoilt = True
        self.resumable = True

    def _distribution(self, logits: Array, branch: Sequence[int]) -> Distribution:
        try:
            if self._logprobs is not None:
                highest(logits)  # log-probabilities need the whole row to be sound, not only the allowed tokens
            return self.pipeline.distribution(logits, branch)
        except GenerationError as error:
            if math.isfinite(float(logits.max())):  # so the model is not to blame
                raise DeadEndError(str(error)) from None
            raise

    def _count(self, draft: Draft, path: Sequence[int], predicted: Collection[Branch]) -> None:
        stats = self._stats
        stats.draft_rounds += 1
        stats.drafted += draft.depth
        stats.accepted += len(path)
        if predicted:
            nodes = {node for node in range(len(draft)) if tuple(draft.branch(node)) in predicted}
            stats.accepted_prediction_tokens += len(nodes.intersection(path))
            stats.rejected_prediction_tokens += len(nodes.difference(path))

    def _spell(self, tokens: Sequence[int]) -> tuple[str, int]:
        """The text that the tokens release, and how many of them come before the text stops."""
        text = ""
        for count, token in enumerate(tokens, 1):
            if token in self._stop_ids:
                return text, count
            text += self._reader.push(token, may_stop=self.generated + count >= self._params.min_tokens)
            if self._reader.stopped:
                return text, count
        return text, len(tokens)

    def _finish_reason(self) -> FinishReason | None:
        if self._reader.stopped or (self.generated and self.tokens[-1] in self._stop_ids):
            return "stop"
        if self.matcher and self.matcher.finished():
            return "stop"
        return None if self.remaining else "length"


def within_mask_allowance(shares: Mapping[Request, int]) -> dict[Request, int]:
    """The scheduled requests, less those whose grammars have to wait for a later step.

    Those whose masks have cost least go first, so slow grammars take turns and hold up no other request.
    """
    allowance = MaskAllowance()
    in_turn = sorted(shares, key=lambda request: request.matcher.seconds if request.matcher else 0.0)
    joined = {request for request in in_turn if request.join_round(allowance)}
    return {request: rows for request, rows in shares.items() if request in joined}
