"""Greedy and seeded output depend on the model, the prompt and the sampling options, and on nothing else."""

from collections import Counter
from functools import cache
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import LLM
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.drafters import TargetState
from tests.support.scripted import Meter, Proposer, other_than, output, random_text, tokenizer

TARGETS = [("llama", {}), ("gpt2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 7})]
MODEL_DRAFTS = {
    "perfect": {},
    "perturbed": {"perturb": 0.1},
    "random": {"seed": 1},
    "other tokenizer": {"tokenizer": "other"},
}
DRAFTS = [*MODEL_DRAFTS, "self", "lookup", "always wrong", "user", "prediction"]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.2, "min_tokens": 9, "stop": ["e", "in"]},
    {"temperature": 0.6, "seed": 1, "ignore_eos": True},
    {"temperature": 1, "seed": 2, "top_k": 20, "top_p": 0.9, "frequency_penalty": 0.3, "prompt_logprobs": 1},
    {"temperature": 0.8, "seed": 3, "min_p": 0.05, "logit_bias": {50: 7, 51: 7}},
]
PROMPTS = [random_text(1), random_text(9, 1) * 3, random_text(31, 2), random_text(31, 2) + random_text(58, 3)]
MAX_TOKENS, CONTEXT = 40, 130


class Timed:
    """A native target on a fake clock. Its drafts take no time, so the planner uses them, and uses them repeatably."""

    def __init__(self, model, step_seconds, seen):
        self._model, self._step_seconds, self._seen = model, step_seconds, seen
        self.clock = Meter()

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, feeds):
        for feed in feeds:
            self._seen.update(
                trees=len(set(feed.parents)) < len(feed.parents),
                chunks=not feed.want,
                drafts_in_batches=len(feeds) > 1 and len(feed.tokens) > 0,
            )
        self.clock.now += self._step_seconds * (1 + sum(feed.rows for feed in feeds) / 24)
        return self._model.forward(feeds)


def knowing(prompt, reply, wrong_every):
    guesses = [other_than(token) if index % wrong_every == 0 else token for index, token in enumerate(reply)]
    return Proposer(lambda token_ids, max_tokens: guesses[max(len(token_ids) - len(prompt), 0) :])


def test_output_never_changes(checkpoint, monkeypatch):
    monkeypatch.setattr("foredraft.engine.scheduler._ADMISSION_ROOM", 0)  # so that short replies can outgrow memory
    seen = Counter()

    def folder(target, **changes):
        family, config = TARGETS[target]
        return checkpoint(family, **config, **changes)

    def options(sampling):
        return {"max_tokens": MAX_TOKENS, "logprobs": 2, **SAMPLING[sampling]}

    @cache
    def plain(target, prompt, sampling):
        llm = LLM(folder(target), draft="none", lookahead=0, threads=1)
        return llm.generate(PROMPTS[prompt], **options(sampling))

    @settings(max_examples=120)
    @given(
        target=st.integers(0, len(TARGETS) - 1),
        prompts=st.lists(st.integers(0, len(PROMPTS) - 1), min_size=1, max_size=4),
        sampling=st.integers(0, len(SAMPLING) - 1),
        drafts=st.lists(st.sampled_from(DRAFTS), max_size=3, unique=True),
        lookahead=st.one_of(st.just("auto"), st.sampled_from(["auto", 1, 3, 8, 20])),
        cached_tokens=st.sampled_from([0, 5, 33, 200]),
        step_seconds=st.sampled_from([0.001, 0.3, 5.0]),
        threads=st.sampled_from([1, 1, 1, 2, 3]),
        tight=st.booleans(),
    )
    def check(target, prompts, sampling, drafts, lookahead, cached_tokens, step_seconds, threads, tight):
        expected = [plain(target, prompt, sampling) for prompt in prompts]
        prompt, reply = PROMPTS[prompts[0]], expected[0].token_ids
        choices = {name: folder(target, **changes) for name, changes in MODEL_DRAFTS.items()}
        choices |= {"always wrong": knowing(prompt, reply, 1), "user": knowing(prompt, reply, 5)}
        one_cache = CpuBackend(1).load(open_checkpoint(folder(target))).cache_bytes(CONTEXT) if tight else 0

        def timed_target(model):
            timed = Timed(model, step_seconds, seen)
            return TargetState(timed, timed.clock)

        with mock.patch("foredraft.loading.assembly.TargetState", timed_target):
            llm = LLM(
                folder(target),
                draft=[choices.get(name, name) for name in drafts if name != "prediction"] or "none",
                draft_weights="original" if "perfect" in drafts else "auto",
                lookahead=lookahead,
                threads=threads,
                max_context=CONTEXT,
                cache_bytes=one_cache * (1 + len(MODEL_DRAFTS.keys() & drafts)) or None,
            )
        scheduler = llm._session.engine.scheduler
        release = scheduler.release

        def watched_release(request, *, keep):
            seen.update(preempted=not request.done, waited=len(scheduler.waiting) > 0)
            release(request, keep=keep)

        scheduler.release = watched_release
        if cached_tokens:
            llm.generate((prompt + reply)[: min(cached_tokens, CONTEXT - 3)], max_tokens=3, seed=9)
        prediction = tokenizer().decode(reply) if "prediction" in drafts else None
        results = llm.generate_batch([PROMPTS[p] for p in prompts], prediction=prediction, **options(sampling))

        assert list(map(output, results)) == list(map(output, expected))
        stats = results[0].stats
        seen.update(cache_hits=stats.cached_tokens > 0, rejections=stats.accepted < stats.drafted)
        seen.update(drafts if stats.drafted else ["undrafted"])

    check()
    wanted = {"trees", "chunks", "drafts_in_batches", "preempted", "waited", "cache_hits", "rejections", "undrafted"}
    assert {case for case in wanted | set(DRAFTS) if seen[case] < 2} == set()
