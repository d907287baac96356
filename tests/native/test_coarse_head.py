"""A quantised draft scores the vocabulary in int4, and then its likeliest tokens again in int8."""

import numpy as np
import pytest

from foredraft.backends.cpu._kernels import instruction_sets
from tests.native.models import ODD, assert_same_bits, extend, load, random_tokens, read_tensors, score, write_tensors
from tests.support.checkpoints import write_checkpoint

TOKENS = random_tokens(14)
VOCABULARY = 20_011
SIZES = ODD | {"vocab_size": VOCABULARY}
BEST = 4

on_every_set = pytest.mark.parametrize("instruction_set", instruction_sets())


def assert_best_are_exact(logits, exact):
    best = np.argsort(-exact, axis=1)[:, :BEST]
    assert_same_bits(np.take_along_axis(logits, best, 1), np.take_along_axis(exact, best, 1))
    np.testing.assert_array_equal(logits.argmax(axis=1), best[:, 0])


@on_every_set
@pytest.mark.parametrize(("weights", "tied"), [("int8", False), ("int8", True), ("int4", True)])
def test_the_best_logits_are_exact_and_the_others_near(tmp_path, instruction_set, weights, tied):
    write_checkpoint(tmp_path, dtype="bf16", tie_word_embeddings=tied, **SIZES)
    exact = score(load(tmp_path, weights, instruction_set=instruction_set), TOKENS)
    draft = load(tmp_path, weights, instruction_set=instruction_set, draft=True, threads=3)
    cache = draft.new_cache()
    one_by_one = np.concatenate([extend(draft, cache, [token]) for token in TOKENS])
    for logits in one_by_one, score(draft, TOKENS):
        assert_best_are_exact(logits, exact)
        assert np.linalg.norm(logits - exact) < 0.1 * np.linalg.norm(exact)
        assert np.abs(logits - exact).max() < 0.5 * exact.std()
    assert np.mean(one_by_one != exact) > 0.8, "most of the int8 head is never read"


@on_every_set
@pytest.mark.parametrize("vocabulary", [4096, 4097, 4127])
def test_the_last_token_can_be_the_best(tmp_path, instruction_set, vocabulary):
    tensors = read_tensors(write_checkpoint(tmp_path, **SIZES | {"vocab_size": vocabulary}))
    head = tensors["lm_head.weight"]
    head[-1] = 2 * head[score(load(tmp_path), TOKENS[:1]).argmax()]
    write_tensors(tmp_path, tensors)
    exact, logits = (
        score(load(tmp_path, "int8", instruction_set=instruction_set, draft=d), TOKENS[:1]) for d in (False, True)
    )
    assert exact.argmax() == vocabulary - 1
    assert_best_are_exact(logits, exact)


@on_every_set
def test_a_nan_stays_in_its_own_row_or_column(tmp_path, instruction_set):
    tensors = read_tensors(write_checkpoint(tmp_path, **SIZES))
    poison, columns = 300, [0, 1000, VOCABULARY - 1]
    tensors["model.embed_tokens.weight"][poison] = tensors["lm_head.weight"][columns, 5] = np.nan
    write_tensors(tmp_path, tensors)
    exact, logits = (
        score(load(tmp_path, "int8", instruction_set=instruction_set, draft=d), [*TOKENS[:3], poison])
        for d in (False, True)
    )
    assert np.isnan(logits[-1]).all() and np.isnan(logits[:, columns]).all()
    assert_best_are_exact(*(np.delete(rows[:-1], columns, axis=1) for rows in (logits, exact)))


def test_a_draft_with_its_original_weights_keeps_its_head(tmp_path):
    write_checkpoint(tmp_path, dtype="bf16", **SIZES)
    assert_same_bits(score(load(tmp_path, draft=True), TOKENS), score(load(tmp_path), TOKENS))


def test_a_step_is_priced_by_the_coarse_head(tmp_path):
    write_checkpoint(tmp_path, vocab_size=4096, hidden_size=256)
    saved = load(tmp_path, "int8").weight_bytes - load(tmp_path, "int8", draft=True).weight_bytes
    assert saved == 4096 * 256 / 2
