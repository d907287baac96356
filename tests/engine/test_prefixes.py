"""What a request reuses from earlier ones."""

import pytest

from tests.support.scripted import Rig, babbling, ids, output, random_text, reciting, small

RULE = babbling()
PROMPT = random_text(100)


def cached_tokens(rig, prompt, **options):
    return rig.greedy(prompt, **{"max_tokens": 1, **options}).stats.cached_tokens


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [(PROMPT, 99), (PROMPT[:40], 39), ([*PROMPT[:40], 3, 3], 40), ([*PROMPT, 3, 3], 100), ([3, *PROMPT], 0)],
)
def test_target_and_draft_read_only_what_is_new(prompt, expected):
    draft = small(RULE)
    rig = Rig(RULE, draft, lookahead=3)
    assert cached_tokens(rig, PROMPT, max_tokens=8) == 0
    rig.target.passes.clear()
    draft.passes.clear()
    result = rig.greedy(prompt, max_tokens=4)

    assert result.stats.cached_tokens == expected
    assert rig.target.known_rows == len(prompt) - expected
    assert draft.known_rows < len(prompt) - expected
    assert result.stats.accepted == 3
    assert output(result) == output(Rig(RULE).greedy(prompt, max_tokens=4))


def test_a_second_chat_turn_starts_in_a_tenth_of_the_time():
    answer = "It is a list of numbers."
    first = [{"role": "user", "content": " ".join(map(str, range(280)))}]
    second = [*first, {"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}]
    first_ids = Rig(babbling()).llm.tokenize(first)
    rule = reciting(first_ids + ids(answer))
    rig = Rig(rule, small(rule), "lookup")
    assert rig.greedy(first).text == answer
    warm, cold = (rig.greedy(second, max_tokens=4, use_cache=use_cache).stats for use_cache in (True, False))

    assert warm.cached_tokens >= len(first_ids) + len(ids(answer)) > 1000
    assert warm.prefill_seconds < 0.1 * cold.prefill_seconds


def test_use_cache_false_neither_reads_nor_writes():
    draft = small(RULE)
    rig = Rig(RULE, draft, lookahead=2)
    cached_tokens(rig, PROMPT, max_tokens=4, use_cache=False)
    assert cached_tokens(rig, PROMPT, max_tokens=4) == 0
    draft.passes.clear()
    assert cached_tokens(rig, PROMPT, max_tokens=4, use_cache=False) == 0
    assert draft.known_rows >= len(PROMPT) - 1


def test_the_longest_of_several_matches_is_used():
    rig = Rig(RULE)
    for shared in 10, 60, 30:
        cached_tokens(rig, PROMPT[:shared] + [3] * 5)
    assert cached_tokens(rig, PROMPT) == 60


def test_a_growing_conversation_keeps_one_cache():
    rig = Rig(RULE)
    for length in 10, 30, 90, 20:
        cached_tokens(rig, PROMPT[:length])
    assert [cache.length for cache in rig.meter.caches] == [90]


@pytest.mark.parametrize("system", [[], [3, 3, 3]])
def test_the_least_recently_used_prefix_goes_first(system):
    rig = Rig(RULE, cache_bytes=35_000)
    first, second, third, fourth = (system + random_text(100, seed) for seed in range(4))
    for prompt in first, second, third, first, fourth:
        cached_tokens(rig, prompt)
    assert {cache.tokens for cache in rig.meter.caches} == {tuple(first), tuple(third), tuple(fourth)}
    assert rig.meter.peak_bytes <= 35_000


def test_a_scored_prompt_is_read_whole():
    rig = Rig(RULE)
    cached_tokens(rig, PROMPT)
    assert cached_tokens(rig, PROMPT, prompt_logprobs=0) == 0
