"""A seeded request gives the same text, or the same text and then the same error, with and without a draft."""

import math
import zlib
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.special import softmax

from foredraft import LLM, GenerationError
from tests.support.checkpoints import write_checkpoint, write_safetensors
from tests.support.enumeration import enumerate_law, total_variation
from tests.support.scripted import EOS, Proposer, Rig, ScriptedModel, babbling, blurred, favouring, ids, output, small

PROMPT = ids("1;2;7;1")
ONE, TWO, SEVEN, SEMICOLON = LETTERS = ids("127;")
RULE = cache(babbling(among=[*LETTERS, EOS], spread=1.5))

every_verifier = pytest.mark.parametrize("verifier", ["rejection", "block", "coupled"])


def outcome(llm, **options):
    """All that a reader of the stream sees, however it is cut into deltas."""
    text, tokens = "", []
    try:
        for delta in llm.stream(PROMPT, **options):
            text, tokens = text + delta.text, tokens + delta.token_ids
    except GenerationError as error:
        return text, tokens, type(error), str(error)
    return text, tokens, output(delta.result)


def damaged(rule, every, where):
    """The rule, but for NaN at `where` in about one row of `every` after the prompt."""

    def damaged_rule(history):
        logits = rule(history).copy()
        if every and len(history) > len(PROMPT) and zlib.crc32(bytes(history)) % every == 0:
            logits[where] = math.nan
        return logits

    return damaged_rule


class Contagious(ScriptedModel):
    """As in real attention, a guess whose row is NaN spoils the rows before it, and the cache that keeps them."""

    def forward(self, feeds):
        all_logits = super().forward(feeds)
        for feed, logits in zip(feeds, all_logits, strict=True):
            if feed.tokens and np.isnan(logits[-len(feed.tokens) :]).any():
                feed.cache.spoilt = True
            if hasattr(feed.cache, "spoilt"):
                logits[:] = math.nan
        return all_logits


OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 999), "max_tokens": st.integers(4, 16), "temperature": st.sampled_from([0, 1])},
    optional={
        "stop": st.lists(st.text("127;", min_size=1, max_size=2), min_size=1, max_size=2),
        "stop_token_ids": st.lists(st.sampled_from(LETTERS), max_size=1),
        "regex": st.sampled_from([r"12;7\d", "[12]+;7+", "([127];){2,5}", "[12;]{3}7?", "(1|22|;7)*"]),
        "logit_bias": st.dictionaries(st.sampled_from([*LETTERS, EOS]), st.sampled_from([-math.inf, 3]), max_size=2),
        "min_tokens": st.integers(0, 4),
        "ignore_eos": st.booleans(),
        "top_k": st.integers(1, 3),
        "top_p": st.just(0.8),
        "min_p": st.just(0.2),
        "repetition_penalty": st.just(1.5),
        "presence_penalty": st.just(1.0),
        "frequency_penalty": st.just(0.5),
        "logprobs": st.integers(0, 2),
        "prompt_logprobs": st.just(0),
        "prediction": st.text("127;", max_size=8),
    },
)
DRAFTS = {
    "right": lambda rule: [small(RULE)],
    "as damaged": lambda rule: [small(rule)],
    "blurred": lambda rule: [small(blurred(RULE)), "lookup"],
    "blind": lambda rule: [Proposer(lambda token_ids, count: [ONE, TWO, SEMICOLON, SEVEN, EOS, ONE])],
    "none but the grammar": lambda rule: [],
}


@settings(max_examples=300)
@given(
    options=OPTIONS,
    draft=st.sampled_from(list(DRAFTS)),
    lookahead=st.sampled_from([2, 6, "auto"]),
    verifier=st.sampled_from(["coupled", "rejection", "block"]),
    nan_every=st.sampled_from([0, 3, 9]),
    nan_at=st.sampled_from([slice(None), SEVEN]),
    model=st.sampled_from([ScriptedModel, Contagious]),
    room=st.sampled_from([5, 99]),
)
def test_any_options_give_one_outcome(options, draft, lookahead, verifier, nan_every, nan_at, model, room):
    rule = damaged(RULE, nan_every, nan_at)
    verifier = "coupled" if options["temperature"] else verifier  # the others promise a distribution, not a text

    def llm(*drafts):
        return Rig(model(rule, free_rows=24, max_context=len(PROMPT) + room), *drafts, verifier=verifier).llm

    assert outcome(llm(*DRAFTS[draft](rule)), lookahead=lookahead, **options) == outcome(llm(), lookahead=0, **options)


@every_verifier
def test_a_dead_end_past_a_stop_string_is_never_reached(verifier):
    rig = Rig(RULE, Proposer(lambda token_ids, count: ids("12;777")), verifier=verifier, lookahead=6)
    result = rig.llm.generate(PROMPT, regex=r"12;7\d", stop=[";"], logit_bias={SEVEN: -math.inf})
    assert (result.text, result.stats.target_calls) == ("12", 1)


@pytest.mark.parametrize("verifier", ["rejection", "block"])
def test_a_request_fails_just_as_often_as_plain_decoding_would(verifier, monkeypatch):
    """After a 2, the grammar wants a token that is banned. The draft likes the 2 far more than the target does."""
    options = {"regex": "11?|27", "logit_bias": {SEVEN: -math.inf}, "stop": "1", "max_tokens": 3}

    def run(noise):
        monkeypatch.setattr("foredraft.engine.request.Noise", lambda seed, choice: noise)
        rig = Rig(RULE, small(lambda history: favouring(TWO, ONE)), verifier=verifier, lookahead=2)
        return outcome(rig.llm, **options)[0]

    chances = softmax(RULE(tuple(PROMPT))[[ONE, TWO]].astype(float))
    assert total_variation(enumerate_law(run), dict(zip(["", "2"], chances, strict=True))) < 1e-6


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_wrong_guess_of_a_token_whose_embedding_is_nan(tmp_path, backend):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=False)
    tensors, (bad,) = load_file(folder / "model.safetensors"), ids("x")
    tensors["model.embed_tokens.weight"][bad] = math.nan
    write_safetensors(folder / "model.safetensors", tensors)
    drafter = Proposer(lambda token_ids, count: [bad] * count)
    with LLM(folder, draft=drafter, backend=backend, threads=1) as llm:
        options = {"temperature": 0, "max_tokens": 8, "logit_bias": {bad: -math.inf}}
        drafted, plain = (llm.generate(PROMPT, lookahead=count, **options) for count in (4, 0))
    assert drafted.token_ids == plain.token_ids
