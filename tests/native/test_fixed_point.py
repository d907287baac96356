"""Wide 16-bit matrices run in fixed point: close to float32, and never overflowing."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from foredraft import LLM
from foredraft.backends.cpu import CpuBackend
from foredraft.backends.cpu._kernels import FIXED16_GROUP as GROUP
from foredraft.backends.cpu._kernels import Format, Runtime, instruction_sets
from foredraft.checkpoint import open_checkpoint
from tests.native.conformance import CacheWalk
from tests.native.models import assert_same_bits, extend, load, mean_kl, product, random_tokens, score
from tests.native.oracle import oracle_logits
from tests.support.checkpoints import write_checkpoint

TOKENS = random_tokens(40)
FIXED_POINT_SETS = [name for name in instruction_sets() if Runtime(name, 1).fixed16_is_faster]
HEADS = {"num_hidden_layers": 1, "num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 62}
WIDE = {"vocab_size": 307, "hidden_size": 1000, "intermediate_size": 635, **HEADS}
MODELS = {
    "bf16": ("llama", {"dtype": "bf16", **WIDE}),
    "f16 tied": ("qwen2", {"dtype": "f16", "tie_word_embeddings": True, **WIDE}),
    "gpt2": ("gpt2", {"dtype": "bf16", "vocab_size": 307, "n_embd": 635, "n_head": 5, "n_inner": 1000, "n_layer": 1}),
}

on_every_set = pytest.mark.parametrize("instruction_set", instruction_sets())
where_it_is_used = pytest.mark.parametrize("instruction_set", FIXED_POINT_SETS)


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def folder(request, tmp_path_factory):
    family, options = request.param
    return write_checkpoint(tmp_path_factory.mktemp("model"), family, **options)


@pytest.fixture(scope="module")
def references(folder):
    return oracle_logits(folder, TOKENS), oracle_logits(folder, TOKENS, torch.bfloat16)


@where_it_is_used
def test_logits_are_near_float32_and_floating_point_is_nearer(folder, references, instruction_set):
    reference, in_bf16 = references
    fixed, floating = (score(load(folder, instruction_set=instruction_set, float32=f), TOKENS) for f in (False, True))
    assert np.abs(fixed - reference).max() < np.abs(in_bf16 - reference).max() / 10
    assert 2 * mean_kl(reference, floating) < mean_kl(reference, fixed) < 1e-6


@where_it_is_used
def test_logits_are_the_same_bits_however_they_are_scored(folder, instruction_set):
    model = load(folder, instruction_set=instruction_set)
    cache = model.new_cache()
    expected = np.concatenate([extend(model, cache, [token]) for token in TOKENS])
    threaded = load(folder, instruction_set=instruction_set, threads=3)
    for rows in [*range(2, 15), 25, len(TOKENS)]:
        assert_same_bits(score(threaded, TOKENS[:rows]), expected[:rows])
    walks = settings(max_examples=2, stateful_step_count=12)
    run_state_machine_as_test(partial(CacheWalk, model, assert_same_bits), settings=walks)


@on_every_set
def test_the_dtype_argument_keeps_floating_point(folder, instruction_set, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", instruction_set)

    def logprobs(**arguments):
        with LLM(folder, draft="none", threads=1, **arguments) as llm:
            scored = llm.generate(TOKENS[:12], max_tokens=0, prompt_logprobs=0).prompt_logprobs
        return [entry.logprob for entry in scored[1:]]

    logits = score(load(folder, float32=True), TOKENS[:11]).astype(float)
    expected = logits[range(11), TOKENS[1:12]] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(logprobs(dtype="float32"), expected, rtol=0, atol=1e-5)
    assert np.allclose(logprobs(), expected, rtol=0, atol=1e-5) == (instruction_set not in FIXED_POINT_SETS)


@where_it_is_used
@pytest.mark.parametrize(
    ("dtype", "width"), [("bf16", 128), ("bf16", 516), ("f32", 512)], ids=["narrow", "much padding", "32 bits"]
)
def test_other_matrices_stay_in_floating_point(tmp_path, instruction_set, dtype, width):
    write_checkpoint(tmp_path, dtype=dtype, hidden_size=width, num_hidden_layers=1, head_dim=16)
    default, floating = (load(tmp_path, instruction_set=instruction_set, float32=f) for f in (False, True))
    assert_same_bits(score(default, TOKENS), score(floating, TOKENS))


@where_it_is_used
def test_it_takes_little_more_memory_than_floating_point(folder, instruction_set):
    fixed, floating = (load(folder, instruction_set=instruction_set, float32=f).weight_bytes for f in (False, True))
    assert floating < fixed < 1.04 * floating
    assert fixed < 1.15 * CpuBackend(1, instruction_set).memory_needed(open_checkpoint(folder), "original")


@on_every_set
def test_most_weights_are_kept_exactly_and_the_rest_nearly(instruction_set):
    gaussian = np.random.default_rng(0).standard_normal((64, 8 * GROUP), np.float32)
    gaussian *= np.geomspace(1e-4, 10, 64, dtype=np.float32)[:, None]
    weights = (gaussian.view(np.uint32) & 0xFFFF0000).view(np.float32)  # as bf16 holds them
    stored = product(instruction_set, weights, np.eye(8 * GROUP), table=Format.fixed16)
    errors, groups = np.abs(stored - weights).reshape(-1, GROUP), weights.reshape(-1, GROUP)
    assert 0.9 < np.mean(errors == 0) < 1
    assert (errors <= 2**-15 * np.linalg.norm(groups, axis=1, keepdims=True)).all()


def extreme_rows(width):
    """A row's product with itself, or with its negative, is the largest that its norm allows."""
    index = np.arange(width)
    few_large = [np.where(index % GROUP < count, 1, 1e-5) for count in (1, 2, 3, 4, 5)]
    rows = np.array([np.ones(width), (-1.0) ** index, np.where(index == 7, 1e4, 1), *few_large])
    return np.concatenate([rows, -rows])


@on_every_set
@pytest.mark.parametrize("width", [GROUP, 1000])
@pytest.mark.parametrize(
    ("input_size", "weight_size"), [(1, 1), (1e-25, 1), (1, 1e-20), (1e-12, 1e-12), (1e29, 1), (1, 1e29), (1e33, 1e-20)]
)
def test_the_largest_sums_do_not_overflow(instruction_set, width, input_size, weight_size):
    # Weights are scaled by a power of two. Some of these sizes leave that scale no slack.
    rows = extreme_rows(width)
    tight = rows / np.linalg.norm(rows[:, :GROUP], axis=1, keepdims=True)
    weights = np.concatenate([tight * size for size in np.arange(32740, 32780) / 2**15]) * 2.0 ** np.round(
        np.log2(weight_size)
    )
    inputs = rows * input_size
    # Rounding moves a weight by up to 2^-15 of its group's norm and an input by 2^-16. An overflow would flip the sign.
    bound = GROUP**0.5 * (2**-15 + 2**-16) * np.outer(np.linalg.norm(inputs, axis=1), np.linalg.norm(weights, axis=1))
    assert (np.abs(product(instruction_set, inputs, weights, head=Format.fixed16) - inputs @ weights.T) < bound).all()


@on_every_set
@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1e-31, 1e-29])
def test_vanishing_values_give_vanishing_products(instruction_set, size):
    rows = extreme_rows(1000)[:2]
    for inputs, weights in (rows * size, rows), (rows, rows * size):
        assert (np.abs(product(instruction_set, inputs, weights, head=Format.fixed16)) <= 1001 * size).all()


@on_every_set
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 999])
def test_a_value_that_is_not_finite_shows_in_its_own_products_and_no_others(instruction_set, bad, column):
    inputs, weights = np.random.default_rng(0).standard_normal((2, 35, 1000))
    expected = product(instruction_set, inputs, weights, head=Format.fixed16)
    inputs[3, column] = weights[33, column] = bad
    actual = product(instruction_set, inputs, weights, head=Format.fixed16)
    clean = np.outer(np.arange(35) != 3, np.arange(35) != 33)
    assert not np.isfinite(actual[~clean]).any()
    assert_same_bits(actual[clean], expected[clean])
