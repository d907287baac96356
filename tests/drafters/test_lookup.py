"""Guessing from the text itself, and from a prediction."""

import math
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft.drafters import LookupSource
from foredraft.drafters.source import Guess
from tests.support.scripted import Rig, ids, random_text, reciting
from tests.support.work import lines_run

TOKENS = [0, 0xD800, 262_143]  # as characters, the second is a surrogate and the third takes four bytes


@dataclass(eq=False)
class Text:
    tokens: list


def brute_force(text, query):
    """What last followed the longest ending of `query` in `text`. Alternatives come from its last 32 places."""
    for length in range(len(query), 0, -1):
        if following := [text[end] for end in range(length, len(text)) if text[end - length : end] == query[-length:]]:
            return Guess(following[-1], (math.log(min(length, 64)), math.log(len(set(following[-32:])))))
    return None


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(TOKENS), min_size=1, max_size=30),
    st.sampled_from([0, 40]),
    st.lists(st.sampled_from([*TOKENS, 7]), max_size=12),
)
def test_lookup_agrees_with_brute_force(tokens, repeats, branch):
    source, text = LookupSource(), Text(tokens[:2] * repeats)
    source.open(text)
    for token in tokens:
        text.tokens.append(token)
        assert source.hint(text, ()) == brute_force(text.tokens, text.tokens)
    for end in range(1, len(branch) + 1):
        assert source.hint(text, tuple(branch[:end])) == brute_force(text.tokens, text.tokens + branch[:end])


def fibonacci_word(length):
    shorter, word = [0], [0, 1]
    while len(word) < length:
        shorter, word = word, word + shorter
    return word[:length]


@pytest.mark.parametrize(
    "make_text",
    [
        lambda n: [0] * n,
        lambda n: [0, 1, 2] * (n // 3),
        lambda n: ([0] * (n // 4) + [1]) * 4,
        fibonacci_word,
        random_text,
    ],
    ids=["one token", "a short period", "long runs", "fibonacci", "random"],
)
def test_a_guess_takes_a_bounded_number_of_searches_however_long_the_text(make_text):
    source, text = LookupSource(), Text(make_text(100_000))
    assert lines_run(lambda: (source.open(text), source.hint(text, ()))) < 500


def test_lookup_continues_the_prompt_and_the_output():
    passage, refrain = random_text(40), random_text(12, 1)
    for prompt, reply in (passage + passage[:3], passage[3:]), ([3], refrain * 6):
        result = Rig(reciting(prompt + reply), "lookup", lookahead=8).greedy(prompt, max_tokens=len(reply))
        assert result.token_ids == reply
        assert result.stats.accepted > 0.65 * len(reply)


LINES = [f"{name.upper()}_{index * 7919 % 1000} = {name}({index})\n" for index, name in enumerate("abcdefghijkl")]
EDITS = {
    "none": LINES,
    "insertion": [*LINES[:4], "# new!\n", *LINES[4:]],
    "deletion": LINES[:3] + LINES[7:],
    "replacement": [*LINES[:5], "pass\n", *LINES[6:]],
    "another start": ["Sure:\n", *LINES],
}


@pytest.mark.parametrize("lookahead", [16, "auto"])
@pytest.mark.parametrize("edited", EDITS.values(), ids=EDITS)
def test_a_prediction_realigns_after_a_difference(edited, lookahead):
    prompt, text = ids("Edit it:\n"), "".join(edited)
    llm = Rig(reciting(prompt + ids(text)), lookahead=lookahead).llm
    deltas = list(llm.stream(prompt, temperature=0, prediction="".join(LINES)))
    unpredicted = len(ids("".join(line for line in edited if line not in LINES)))

    assert deltas[-1].result.text == text
    assert sum(len(delta.token_ids) == 1 for delta in deltas) <= unpredicted + 5
    assert len(deltas) <= unpredicted + len(ids(text)) / 6


def test_a_prediction_serves_its_own_request_only():
    prompt, text = ids("Q:"), "".join(LINES)
    rig = Rig(reciting(prompt + ids(text)), lookahead=8)
    assert rig.greedy(prompt, prediction=text).stats.accepted > 100
    assert rig.greedy(prompt).stats.drafted == rig.greedy(prompt, prediction="").stats.drafted == 0
