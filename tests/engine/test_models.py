"""Drafts and targets that do not quite match, on the native backend."""

import pytest

from foredraft import LLM, ModelError
from tests.native.models import edit_config
from tests.support.checkpoints import FAMILIES, TOKENIZER_SIZE, write_checkpoint
from tests.support.scripted import output, random_text

PROMPT = "Hello world, and the rest of the world"
GREEDY = {"temperature": 0, "max_tokens": 48, "ignore_eos": True, "logprobs": 2}
SEEDED = GREEDY | {"temperature": 1, "seed": 3}


def drafted(target, draft, **arguments):
    return LLM(target, draft=draft, **{"draft_weights": "original", "lookahead": 4, "threads": 1, **arguments})


def same_as_plain(llm, prompt=PROMPT, **options):
    result = llm.generate(prompt, use_cache=False, **options)
    assert output(result) == output(llm.generate(prompt, use_cache=False, **options | {"lookahead": 0}))
    return result


@pytest.mark.parametrize(("target_size", "draft_size"), [(300, 364), (364, 300), (320, 364)])
def test_embeddings_padded_to_different_sizes(checkpoint, target_size, draft_size):
    target, draft = checkpoint(vocab_size=target_size), checkpoint(vocab_size=draft_size)
    assert same_as_plain(drafted(target, draft), **SEEDED).stats.accepted > 0
    last = target_size - 1
    for verifier in "rejection", "block", "coupled":
        result = drafted(target, draft, verifier=verifier).generate([5, last], logit_bias={last: 9}, **SEEDED)
        assert last in result.token_ids
        assert max(result.token_ids) < target_size


def test_padding_ids_have_no_text(checkpoint):
    llm = drafted(checkpoint(vocab_size=364), checkpoint(tokenizer="other"))
    result = llm.generate(PROMPT, logit_bias={TOKENIZER_SIZE + 7: 100}, max_tokens=6)
    assert (result.token_ids, result.text) == ([TOKENIZER_SIZE + 7] * 6, "")


def test_another_tokenizer_is_translated_and_named(checkpoint, caplog):
    other = checkpoint(tokenizer="other")
    with caplog.at_level("INFO", "foredraft"):
        llm = drafted(checkpoint(), other)
    assert f"{other} has another tokenizer" in caplog.text
    assert same_as_plain(llm, **SEEDED).stats.drafted > 0


@pytest.mark.parametrize("tokenizer", ["bytes", "other"])
@pytest.mark.parametrize("prompt_length", [5, 23, 24, 25, 60])
def test_a_draft_with_a_shorter_context_drops_out(checkpoint, tokenizer, prompt_length):
    llm = drafted(checkpoint("gpt2"), checkpoint("gpt2", n_positions=24, tokenizer=tokenizer))
    result = same_as_plain(llm, random_text(prompt_length), **GREEDY)
    assert result.stats.new_tokens == 48
    assert result.stats.drafted <= 4 * max(25 - prompt_length, 0)
    assert output(llm.generate(random_text(prompt_length), **GREEDY)) == output(result)


def test_rejection_after_a_sliding_window_has_filled(checkpoint):
    llm = drafted(checkpoint("mistral", sliding_window=6), checkpoint("mistral", sliding_window=6, perturb=0.1))
    stats = same_as_plain(llm, **GREEDY).stats
    assert 0 < stats.accepted < stats.drafted


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("verifier", ["rejection", "block", "coupled"])
def test_the_target_as_its_own_draft_is_always_accepted(checkpoint, family, verifier):
    llm = drafted(checkpoint(family), checkpoint(family), verifier=verifier)
    for options in GREEDY, SEEDED | {"top_p": 0.9, "repetition_penalty": 1.3}:
        stats = llm.generate(PROMPT, **options).stats
        assert (stats.accepted, stats.target_calls) == (stats.drafted, 10)


def test_the_fiftieth_request_is_drafted_as_well_as_the_first(checkpoint):
    llm = drafted(checkpoint(), checkpoint(perturb=0.05))
    first = llm.generate(PROMPT, **GREEDY).stats
    for index in range(48):
        llm.generate(PROMPT[: 10 + index % 20] + str(index), max_tokens=6, seed=index)
    last = llm.generate(PROMPT, **GREEDY).stats
    assert (last.accepted, last.drafted) == (first.accepted, first.drafted)
    assert first.accepted > 0 and last.cached_tokens > 0


def test_short_and_long_prompts_in_one_batch_equal_their_solo_runs(checkpoint):
    llm = drafted(checkpoint(), checkpoint(perturb=0.1))
    prompts = [random_text(length, length) for length in (1, 200, 3, 250, 47, 48, 49)]
    options = SEEDED | {"use_cache": False, "max_tokens": 12, "prompt_logprobs": 1}
    solo = [output(llm.generate(prompt, lookahead=0, **options)) for prompt in prompts]
    assert list(map(output, llm.generate_batch(prompts, **options))) == solo


def test_a_feature_that_the_backend_lacks_is_an_error_in_target_or_draft(checkpoint, tmp_path):
    odd = edit_config(write_checkpoint(tmp_path), rope_parameters={"rope_type": "spiral", "factor": 2.0})
    for target, draft in (odd, "none"), (checkpoint(), odd):
        with pytest.raises(ModelError, match="spiral"):
            LLM(target, draft=draft, threads=1)
