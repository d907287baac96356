"""Goodness-of-fit tests of thousands of speculative samples against the target's own probabilities."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from foredraft.check.findings import Finding, Progress, Status
from foredraft.check.reference import continuations
from foredraft.check.remembered import Context, EveryPrefix, Remembered
from foredraft.check.statistics import FitTest
from foredraft.check.subject import Subject, guesses_judged, run_jobs
from foredraft.drafters import TargetState
from foredraft.sampling import Verifier

_BATCH = 256


@dataclass(frozen=True)
class Case:
    name: str
    prompt: str
    """Leaves many ways to go on, and repeats itself so that lookup has a guess too."""
    temperature: float
    top_k: int
    tested: int
    """How many tokens of each sample are tested, jointly."""
    length: int
    lookahead: int


CASES = (
    # Few tokens at each step keep the contexts few, and so allow samples that span several rounds.
    Case("sequences", "We saw a dog, then a cat, then a dog and a bird, then a", 1.5, 3, 4, length=4, lookahead=2),
    # The second token is there because the last of a reply is never drafted.
    Case("vocabulary", "The flags were red, blue, green, red, white, blue,", 0.8, 0, 1, length=2, lookahead=1),
)


class Fit:
    """The goodness-of-fit test of one case. All verifiers share it, and the logits that it has computed so far."""

    def __init__(self, subject: Subject, case: Case, samples: int, rng: np.random.Generator) -> None:
        self._subject = subject
        self._case = case
        self._samples = samples
        self._rng = rng
        self._prompt = prompt = subject.prompt(case.prompt, as_message=False)
        self._target = Remembered(subject.target, prompt)
        # Where rounding differs from pass to pass, the samples can only be held to the logits that they came from.
        reference = subject.target if subject.is_invariant else self._target
        law = continuations(reference, prompt, case.tested, case.temperature, case.top_k)
        self._test = FitTest(law, samples, rng)
        self._drafts = [
            dataclasses.replace(draft, model=Remembered(draft.model, draft.vocabulary.to_draft(prompt)))
            for draft in subject.drafts
            if not draft.head  # remembered logits have no hidden rows behind them, so lookup guesses in its place
        ]

    def judge(self, name: str, verifier: Verifier, level: float, progress: Progress) -> Finding:
        """Draw samples with one verifier and test them. An exact one fails with a chance of at most `level`."""
        subject, case = self._subject, self._case
        # A clock that only counts makes the run depend on the seed alone.
        target = TargetState(self._target, itertools.count(0.0, 1e-3).__next__, prefixes=EveryPrefix())
        session = subject.session_with(target, self._drafts, lookup=subject.has_lookup or not self._drafts)
        sampling = {"temperature": case.temperature, "top_k": case.top_k, "ignore_eos": True}
        options = {**sampling, "max_tokens": case.length, "lookahead": case.lookahead}
        jobs = [(self._prompt, seed) for seed in self._rng.integers(2**63, size=self._samples).tolist()]
        outcomes: list[Context] = []
        figures: dict[str, float] = {"samples": len(jobs), "kept": 0, "replaced": 0}
        for start in range(0, len(jobs), _BATCH):
            progress(f"Sampling {case.name}, {name}", start, len(jobs))
            runs = run_jobs(session, verifier, jobs[start : start + _BATCH], options)
            outcomes += [tuple(token for delta in run for token in delta.token_ids)[: case.tested] for run in runs]
            kept, replaced = guesses_judged(runs)
            figures["kept"] += kept
            figures["replaced"] += replaced
        return Finding(case.name, name, *self._verdict(outcomes, figures, level), figures)

    def _verdict(self, outcomes: list[Context], figures: dict[str, float], level: float) -> tuple[Status, str]:
        """Test the samples, and add the test's own figures to `figures`."""
        test, samples, kept, replaced = self._test, len(outcomes), figures["kept"], figures["replaced"]
        if impossible := sum(not test.allows(outcome) for outcome in outcomes):
            return "fail", f"{impossible:,} of {samples:,} samples are texts that the target cannot give"
        p, detectable = test.p_value(outcomes), test.detectable(level)
        figures |= {"p": p, "level": level, "cells": test.cells, "detectable": detectable}
        if p <= level:
            return "fail", f"{samples:,} samples do not fit the target's probabilities (p = {p:.1g})"
        if test.cells == 1:
            return "warn", "the target is too sure of the test prompt for a bias to show"
        if not kept or not replaced:
            untried = "keeping" if not kept else "replacing"
            return "warn", f"{samples:,} samples fit (p = {p:.2g}), but none of them came to {untried} a guess"
        guesses = f"guesses: {kept:,} kept, {replaced:,} replaced"
        return "pass", f"{samples:,} samples fit (p = {p:.2g}; {guesses}); a bias of {detectable:.1%} would show"
