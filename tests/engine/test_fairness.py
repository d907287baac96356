"""One job, however large, neither stalls the others nor keeps them out."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft.engine.prefixes import HashedText
from tests.engine.test_batching import PROMPT, RULE, alone, prompt_rows, results, started
from tests.support.scripted import Rig, ScriptedCache, ScriptedModel, favouring, output, random_text, small
from tests.support.work import lines_run

LONG = random_text(20_000)
lengths = st.sampled_from([0, 1, 127, 128, 129, 256, 300, 640])


def roomy(size=1.0):
    """A model with a long context, which is quick to read."""
    return ScriptedModel(lambda history: favouring(9), size=size, free_rows=1000, max_context=2 * len(LONG))


@given(lengths, lengths, lengths, lengths)
def test_hashed_texts_find_where_they_part(shared, one_more, other_more, first_part):
    one, other = LONG[:shared] + [1] * one_more, LONG[:shared] + ([2] + [1] * other_more)[:other_more]
    grown, whole = HashedText().grow_to(one[:first_part]).grow_to(one), HashedText().grow_to(other)
    assert grown.shared_with(whole) == whole.shared_with(grown) == shared


@pytest.mark.parametrize("choices", [1, 32], ids=["many prompts", "many choices"])
def test_matching_prefixes_does_not_compare_every_pair_token_by_token(choices):
    rig = Rig(roomy(), small(lambda history: favouring(9), max_context=2 * len(LONG)), lookahead=1)
    options = rig.session.options({"max_tokens": 2})
    requests = [
        each for last in range(32 // choices) for each in rig.session.choices([*LONG, last, 5], options, choices)
    ]
    assert lines_run(lambda: rig.session.run(requests), within="prefixes.py") < 2 * 32 * len(LONG)
    assert prompt_rows(rig.target) < len(LONG) + 100


def test_choices_start_a_few_to_a_step_and_read_their_prompt_once_even_if_it_is_too_large_to_keep(monkeypatch):
    monkeypatch.setattr("foredraft.loading.assembly._DEFAULT_PREFIX_BYTES", 1)
    rig = Rig(roomy())
    started(rig, LONG, 32, max_tokens=1)
    most = 0
    while rig.session.step():
        most = max(most, len(rig.target.passes[-1]))
    assert (most, prompt_rows(rig.target)) == (5, len(LONG))
    assert not rig.meter.caches


def test_only_running_choices_copy_their_prompt_and_lookup_adds_little():
    rig = Rig(roomy(), "lookup", lookahead=2)
    rig.target.before_pass = rig.target.passes.clear
    rig.greedy(LONG, max_tokens=1)
    tracemalloc.start()
    requests = started(rig, LONG, 256, max_tokens=10)
    waiting, _ = tracemalloc.get_traced_memory()
    results(rig, requests)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert waiting < 256 * len(LONG) and peak < 32 * len(LONG) * 50


@pytest.mark.parametrize("steps", [1, 8], ids=["reading its prompt", "generating"])
@pytest.mark.parametrize("cache_bytes", [None, 130_000], ids=["places", "memory"])
def test_a_job_that_fills_the_batch_lets_a_new_one_in_at_once(steps, cache_bytes):
    prompt, rig, undisturbed = random_text(400, 1), Rig(RULE, cache_bytes=cache_bytes), Rig(RULE)
    many = started(rig, prompt, 40)
    for _ in range(steps):
        rig.session.step()
    (new,) = started(rig, PROMPT[:5])
    rig.session.step()
    assert rig.session.poll(new)
    assert output(*results(rig, [new])) == alone(PROMPT[:5])
    expected = results(undisturbed, started(undisturbed, prompt, 40))
    assert list(map(output, results(rig, many))) == list(map(output, expected))
    assert prompt_rows(rig.target) < 2 * len(prompt) and rig.meter.peak_bytes <= (cache_bytes or float("inf"))


def test_two_large_jobs_come_to_share_the_batch_evenly():
    rig = Rig(RULE)
    first, second = (started(rig, [token], 100) for token in (5, 6))
    for _ in range(20):
        rig.session.step()
    assert [len({*job} & {*rig.engine.scheduler.running}) for job in (first, second)] == [16, 16]


def test_choices_with_long_fixed_drafts_take_turns_and_keep_their_text():
    rig, apart = (Rig(RULE, small(RULE), verifier="rejection") for _ in range(2))
    options = rig.session.options({"max_tokens": 70, "lookahead": 64, "seed": 1, "temperature": 1})
    many, (other,) = rig.session.choices(PROMPT, options, 6), started(rig, PROMPT[:5], max_tokens=2, lookahead=0)
    together = rig.session.run(many)
    assert other.done and max(sum(len(feed.tokens) for feed in feeds) for feeds in rig.target.passes) == 128
    for deltas, choice in zip(together, apart.session.choices(PROMPT, options, 6), strict=True):
        assert output(deltas[-1].result) == output(apart.session.run([choice])[0][-1].result)


def test_small_requests_pass_one_that_waits_for_memory_without_delaying_it():
    rig = Rig(RULE, cache_bytes=100_000)
    (earlier,), (large,) = (started(rig, random_text(700, seed), max_tokens=20) for seed in (1, 2))
    rig.session.step()
    passed = []
    while not earlier.done:
        passed += started(rig, PROMPT[:5], max_tokens=100)
        rig.session.step()
    assert passed[0].generated > 10 and not large.outbox
    rig.session.step()
    assert large.outbox


def test_a_prompt_never_waits_for_a_request_that_is_itself_waiting(monkeypatch):
    monkeypatch.setattr(ScriptedCache, "resumable", lambda cache, length: length if length > cache.length - 64 else 0)
    rig, prompt = Rig(RULE), random_text(1500)
    started(rig, prompt, 2)
    while not rig.engine.scheduler.running or rig.engine.scheduler.running[0].cache.length < 100:
        rig.session.step()
    (short,) = started(rig, [*prompt[:12], 3, 3])
    rig.session.step()
    assert rig.session.poll(short)
