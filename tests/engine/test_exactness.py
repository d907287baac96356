"""The whole engine, planner and sources included, samples the target's distribution."""

from collections import Counter
from functools import cache
from itertools import count

import numpy as np
import pytest
from scipy.special import softmax

from foredraft import LLM
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed
from foredraft.drafters import ModelSource
from foredraft.drafters.chain import ChainBuilder
from foredraft.sampling import probability
from tests.sampling.toys import Task, distribution, fit
from tests.support.enumeration import enumerate_law, total_variation
from tests.support.scripted import EOS, Foreign, Proposer, Rig, ScriptedModel, babbling, ids, small, tokenizer

A, B, HE = ids("Abhe")
PROMPT = [A, B, HE, A, B, A, B, HE, B]
LENGTH = 4
TARGET = cache(babbling(1, [A, B, HE], spread=0.8))
DRAFT = cache(babbling(2, [A, B, HE], spread=0.8))
STOPPING_TARGET = cache(babbling(1, [A, B, EOS], spread=0.8))
STOPPING_DRAFT = cache(babbling(2, [A, HE, EOS], spread=0.8))
# The other tokenizer spells "he" as two tokens, and its "b" and "be" both stand for the target's "b".
FOREIGN_DRAFT = cache(babbling(3, [tokenizer("other").encode(text)[0] for text in ("A", "b", "be")], spread=0.8))
USER = Proposer(lambda token_ids, max_tokens: [HE, A] if token_ids[-1] == A else [])

sampled_verifiers = pytest.mark.parametrize("verifier", ["rejection", "block"])


class Watched(ChainBuilder):
    """Notes in `seen` what kind of drafts were made."""

    seen: Counter

    def _add(self, parent, forecast):
        for source in [*self.budget.hinters, self.budget.ranker]:
            if source and source.calibration(self.generation.mode) is forecast.calibration:
                self.sources = [*getattr(self, "sources", ()), type(source).__name__]
        return super()._add(parent, forecast)

    def draft(self):
        draft, sources = super().draft(), set(getattr(self, "sources", ()))
        self.seen.update([len(draft), *sources])
        self.seen.update(mixed=len(sources) > 1)
        return draft


class DropsAnUnlikelyToken(Watched):
    def hear(self, branch, guesses):
        super().hear(branch, [guess for guess in guesses if probability(guess.proposal, guess.token) > 0.25])


@pytest.fixture
def distance(monkeypatch):
    """The total variation between the engine's exact law and the target's, and what was drafted."""

    def measure(make_rig, rule=TARGET, builder=Watched):
        monkeypatch.setattr(Watched, "seen", Counter(), raising=False)
        monkeypatch.setattr("foredraft.drafters.drafter.ChainBuilder", builder)

        def run(noise):
            monkeypatch.setattr("foredraft.engine.request.Noise", lambda seed, choice: noise)
            llm = make_rig().llm
            llm.generate(PROMPT, max_tokens=0)  # caches the prompt and times a pass, so the first round drafts too
            return tuple(llm.generate(PROMPT, max_tokens=LENGTH).token_ids)

        task = Task(lambda text: distribution(*softmax(rule((*PROMPT, *text)).astype(float))), LENGTH, EOS)
        return total_variation(enumerate_law(run), task.law()), +Watched.seen

    return measure


def cheap_rows():
    return ScriptedModel(TARGET, free_rows=32)


@sampled_verifiers
def test_a_fixed_lookahead_with_eos(distance, verifier):
    error, seen = distance(
        lambda: Rig(STOPPING_TARGET, small(STOPPING_DRAFT), verifier=verifier, lookahead=2), STOPPING_TARGET
    )
    assert error < 1e-6
    assert {1, 2, "ModelSource"} <= seen.keys()


@sampled_verifiers
def test_the_planner_combining_a_model_lookup_and_a_users_drafter(distance, verifier):
    error, seen = distance(lambda: Rig(cheap_rows(), small(DRAFT, size=0.01), "lookup", USER, verifier=verifier))
    assert error < 1e-6
    assert {1, 2, 3, "ModelSource", "LookupSource", "UserSource", "mixed"} <= seen.keys()


@sampled_verifiers
def test_a_translated_vocabulary(distance, verifier):
    error, seen = distance(lambda: Rig(cheap_rows(), Foreign(FOREIGN_DRAFT, size=0.01), "lookup", verifier=verifier))
    assert error < 1e-6
    assert {1, 2, "ModelSource", "LookupSource", "mixed"} <= seen.keys()


@sampled_verifiers
def test_rounds_that_probe_an_idle_draft_and_may_wake_it(distance, verifier, monkeypatch):
    monkeypatch.setattr("foredraft.drafters.planner._PROBE_SHARE", 100.0)
    monkeypatch.setattr("foredraft.drafters.planner._PROBE_SAMPLE", 1)
    probe = ModelSource.probe

    def watched_probe(source, generation):
        probe(source, generation)
        if generation.mode == "sampled":
            Watched.seen["hit" if source.calibration("sampled").acceptance > 0.5 else "miss"] += 1

    def make_rig():
        rig = Rig(cheap_rows(), small(DRAFT), "lookup", verifier=verifier)
        rig.greedy(PROMPT, max_tokens=8)  # saves up for the first probe
        rig.sources[0].calibration("sampled").reconsider(0.0)  # only a probe can bring the model back
        return rig

    monkeypatch.setattr(ModelSource, "probe", watched_probe)
    error, seen = distance(make_rig)
    assert error < 1e-6
    assert {"hit", "miss", "ModelSource", "LookupSource"} <= seen.keys()


@sampled_verifiers
def test_dropping_a_drawn_token_is_caught(distance, verifier):
    error, _ = distance(lambda: Rig(TARGET, small(DRAFT), verifier=verifier, lookahead=1), builder=DropsAnUnlikelyToken)
    assert error > 0.01


BIAS = dict.fromkeys([40, 41, 42, 43, 44], 14.0)
OPTIONS = {"temperature": 2.5, "top_k": 4, "top_p": 0.9, "logit_bias": BIAS}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.8, "frequency_penalty": 0.6}


def reference_law(folder, prompt, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0):
    """The law of three tokens under OPTIONS, worked out without the sampling package."""
    model = CpuBackend(1).load(open_checkpoint(folder))

    def following(text):
        known = [*prompt, *text]
        scores = model.forward([Feed(model.new_cache(), known, want=[len(known) - 1])])[0][0].astype(float)
        scores[list(BIAS)] += list(BIAS.values())
        for token in set(known):
            scores[token] *= 1 / repetition_penalty if scores[token] > 0 else repetition_penalty
            scores[token] -= presence_penalty * (token in text) + frequency_penalty * text.count(token)
        best = np.argsort(-scores)[: OPTIONS["top_k"]]
        probs = softmax(scores[best] / OPTIONS["temperature"])
        dense = np.zeros(len(scores))
        dense[best] = np.where(probs.cumsum() - probs < OPTIONS["top_p"], probs, 0)
        return distribution(*dense)

    return Task(following, 3).law()


@pytest.mark.parametrize("verifier", ["rejection", "block", "coupled"])
def test_samples_from_a_native_model_fit_its_distribution(checkpoint, verifier, monkeypatch):
    monkeypatch.setattr("foredraft.engine.request.fresh_seed", count().__next__)
    prompt = [40, 90, 41]
    llm = LLM(checkpoint(), draft=checkpoint(perturb=0.4), lookahead=2, verifier=verifier, threads=1)
    results = llm.generate_batch([prompt] * 1000, max_tokens=3, use_cache=False, **OPTIONS, **PENALTIES)
    samples = [tuple(result.token_ids) for result in results]
    law = reference_law(checkpoint(), prompt, **PENALTIES)

    assert 0.2 < sum(r.stats.accepted for r in results) / sum(r.stats.drafted for r in results) < 0.9
    assert fit(samples, law) > 0.001
    # The test has the power to tell a law that is a quarter of the way to ignoring the penalties.
    lax = reference_law(checkpoint(), prompt)
    assert fit(samples, {text: 0.75 * law.get(text, 0) + 0.25 * lax.get(text, 0) for text in law | lax}) < 0.001
