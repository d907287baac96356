"""Whole replies from the real models, which must match plain decoding's token for token and bit for bit.

That is on an invariant backend. On another, rounding can tip a close choice, so a difference proves no fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from foredraft.check.findings import Finding, Progress
from foredraft.check.subject import DraftModel, Subject, guesses_judged, run_jobs
from foredraft.drafters import TargetState
from foredraft.engine.session import Session
from foredraft.results import Delta, TokenLogprob
from foredraft.sampling import VERIFIERS, Verifier

_PROMPTS = (
    "Explain to a child why the sea is salty and rivers are not.",
    "Write a Python function that counts how often each word occurs in a text file.",
    "Copy this and fix the spelling: The ferry leeves at nine. The ferry returns at noon, if the wether holds.",
)
_TOKENS = 32
_MODES: Mapping[str, Mapping[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.05},
}
_LOOKAHEAD = 4
_ENOUGH_GUESSES = 5
"""A comparison proves little unless this many guesses were kept, and this many replaced."""
_LEAST_USEFUL_ACCEPTANCE = 0.3


class Replies:
    """Compares speculative replies with plain decoding's.

    The two differ as much as they can: plain decoding runs as a batch from cold caches, while speculative runs go one
    at a time and reuse prefixes.
    """

    def __init__(self, subject: Subject, seed: int, progress: Progress) -> None:
        self._subject = subject
        self._progress = progress
        self._jobs = [(subject.prompt(text, as_message=True), seed + n) for n, text in enumerate(_PROMPTS)]
        self._target = TargetState(subject.target)
        self._plain = {}
        for done, mode in enumerate(_MODES):
            progress("Plain decoding", done, len(_MODES))
            options = self._options(mode, lookahead=0, use_cache=False)
            self._plain[mode] = run_jobs(subject.session, VERIFIERS["coupled"], self._jobs, options)

    def acceptance(self, draft: DraftModel | None) -> Finding:
        """How often one draft is right when it has to guess at every position. None stands for lookup."""
        name = draft.name if draft else "lookup"
        session = self._subject.session_with(self._target, [draft] if draft else [], lookup=draft is None)
        rates = {}
        for mode in _MODES:
            runs = self._run(f"Trying {name}", session, VERIFIERS["coupled"], mode, lookahead=_LOOKAHEAD)
            if self._subject.is_invariant and (difference := self._difference(mode, runs)):
                return Finding("acceptance", name, "fail", f"its {mode} text is not plain decoding's: {difference}")
            kept, replaced = guesses_judged(runs)
            if not kept + replaced:
                cause = "its context is too short, or its logits are not numbers" if draft else "no text was repeated"
                return Finding("acceptance", name, "fail" if draft else "warn", f"it made no guess; {cause}")
            rates[mode] = kept / (kept + replaced)
        detail = f"{rates['greedy']:.0%} of guesses are kept when greedy, and {rates['seeded']:.0%} when sampling"
        if draft and max(rates.values()) < _LEAST_USEFUL_ACCEPTANCE:
            return Finding("acceptance", name, "warn", f"{detail}; choose a closer relative to gain speed", rates)
        return Finding("acceptance", name, "pass", detail, rates)

    def equality(self, name: str, verifier: Verifier) -> Iterator[Finding]:
        """Compare one verifier's replies, with the session as loaded, or a fixed lookahead if that guesses little."""
        for mode in _MODES if verifier.coupled else ["greedy"]:
            title, session = f"Comparing {mode} text, {name}", self._subject.session
            runs = self._run(title, session, verifier, mode)
            difference = self._difference(mode, runs)
            if not difference and min(guesses_judged(runs)) < _ENOUGH_GUESSES:
                runs = self._run(title, session, verifier, mode, lookahead=_LOOKAHEAD)
                difference = self._difference(mode, runs)
            tokens, (kept, replaced) = sum(len(_tokens(rounds)) for rounds in runs), guesses_judged(runs)
            figures: dict[str, float] = {"tokens": tokens, "kept": kept, "replaced": replaced}
            if difference and not self._subject.is_invariant:
                detail = f"{difference}; this backend's rounding can do that, and does so less with --dtype float32"
                yield Finding(mode, name, "warn", detail, figures)
            elif difference:
                yield Finding(mode, name, "fail", f"not plain decoding's text: {difference}", figures)
            else:
                detail = f"{tokens} tokens equal plain decoding's (guesses: {kept} kept, {replaced} replaced)"
                yield Finding(mode, name, "pass" if kept + replaced else "warn", detail, figures)

    def _run(self, title: str, session: Session, verifier: Verifier, mode: str, **more: Any) -> list[list[Delta]]:
        runs = []
        for done, job in enumerate(self._jobs):
            self._progress(title, done, len(self._jobs))
            runs += run_jobs(session, verifier, [job], self._options(mode, **more))
        return runs

    def _options(self, mode: str, **more: Any) -> dict[str, Any]:
        return {**_MODES[mode], "max_tokens": _TOKENS, "logprobs": 0, **more}

    def _difference(self, mode: str, runs: Sequence[Sequence[Delta]]) -> str | None:
        for number, (plain, rounds) in enumerate(zip(self._plain[mode], runs, strict=True), 1):
            for position, (wanted, found) in enumerate(zip_longest(_tokens(plain), _tokens(rounds)), 1):
                where = f"token {position} of reply {number}"
                if wanted is None or found is None:
                    return f"{where} is {'missing' if found is None else 'past the end'}"
                if found.token_id != wanted.token_id:
                    return f"{where} is {found.token_id}, not {wanted.token_id}"
                if found.logprob != wanted.logprob and self._subject.is_invariant:
                    return f"{where} has log-probability {found.logprob}, not {wanted.logprob}"
        return None


def _tokens(rounds: Sequence[Delta]) -> list[TokenLogprob]:
    return [token for delta in rounds for token in delta.logprobs or ()]
