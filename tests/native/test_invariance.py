"""A position's logits are the same bits however it is scored, on every instruction set and in every weight format."""

from functools import partial

import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from foredraft.backends.cpu._kernels import PAGE_SLOTS, instruction_sets
from foredraft.core import ROOT, Draft, Feed
from tests.native.conformance import CacheWalk
from tests.native.models import (
    ODD,
    ODD_GPT2,
    assert_same_bits,
    extend,
    load,
    random_tokens,
    read_tensors,
    score,
    write_tensors,
)
from tests.support.checkpoints import write_checkpoint

TEXT = random_tokens(3 * PAGE_SLOTS + 5)
POISON = 306
"""A token whose embedding is NaN."""
FORMATS = {
    "f32": ("f32", "original"),
    "bf16": ("bf16", "original"),
    "f16": ("f16", "original"),
    "int8": ("bf16", "int8"),
    "int4": ("bf16", "int4"),
}
# The window is on the first layer and the last, and is shorter than the deepest branches.
WINDOWS = {
    "num_hidden_layers": 3,
    "use_sliding_window": True,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}


@pytest.fixture(scope="module", params=instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module", params=FORMATS.values(), ids=FORMATS)
def number_format(request):
    return request.param


@pytest.fixture(scope="module")
def load_model(tmp_path_factory, instruction_set, number_format):
    dtype, weights = number_format
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", **ODD, **WINDOWS)
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    write_tensors(folder, tensors, dtype)
    return partial(load, folder, weights, instruction_set=instruction_set)


@pytest.fixture(scope="module")
def model(load_model):
    return load_model()


@pytest.fixture(scope="module")
def expected(model):
    """Plain decoding: one row a pass."""
    cache = model.new_cache()
    return np.concatenate([extend(model, cache, [token]) for token in TEXT])


def cache_of(model, tokens):
    cache = model.new_cache()
    model.forward([Feed(cache, known=tokens)])
    return cache


def test_row_counts(model, expected):
    cache = cache_of(model, TEXT)
    for rows in range(1, 41):  # the tallest register tile has 12
        assert_same_bits(extend(model, cache.fork(20), TEXT[20 : 20 + rows]), expected[20 : 20 + rows])


def test_chunks(model, expected):
    for size in (3, PAGE_SLOTS - 1, PAGE_SLOTS, PAGE_SLOTS + 1, len(TEXT)):
        cache = model.new_cache()
        chunks = [extend(model, cache, TEXT[start : start + size]) for start in range(0, len(TEXT), size)]
        assert_same_bits(np.concatenate(chunks), expected)


def test_thread_counts(load_model, expected):
    for threads in (2, 3, 7):
        model = load_model(threads=threads)
        cache = model.new_cache()
        chunks = [extend(model, cache, TEXT[start:stop]) for start, stop in [(0, 90), (90, 91), (91, None)]]
        assert_same_bits(np.concatenate(chunks), expected)


def test_ragged_batches(model, expected):
    other = random_tokens(17, seed=1)
    prompt, idle, step, silent, mixed, stranger = model.forward(
        [
            Feed(model.new_cache(), known=TEXT[:45], want=[0, 31, 44]),
            Feed(cache_of(model, other)),
            Feed(cache_of(model, TEXT[:96]), known=TEXT[96:97], want=[0]),
            Feed(model.new_cache(), known=other),
            Feed(cache_of(model, TEXT[:5]), TEXT[5:7], TEXT[7:10], [ROOT, 0, 1], want=[1, 2, 4]),
            Feed(model.new_cache(), known=other, want=[16]),
        ]
    )
    assert_same_bits(np.concatenate([prompt, step, mixed]), expected[[0, 31, 44, 96, 6, 7, 9]])
    assert_same_bits(stranger, score(model, other)[-1:])
    assert idle.shape == silent.shape == (0, model.vocab_size)


def braid(start, depth, decoy):
    """A tree that holds TEXT from `start`, with two decoys fed before each of its tokens, and the path of the text."""
    tree, path = Draft(), [ROOT]
    for token in TEXT[start : start + depth]:
        tree.add(decoy, tree.add(decoy, path[-1]))
        path.append(tree.add(token, path[-1]))
    return tree, path[1:]


@pytest.mark.parametrize("start", [0, PAGE_SLOTS - 3, 2 * PAGE_SLOTS])
def test_every_node_of_a_tree_equals_its_chain(model, start):
    tree, _ = braid(start, 12, decoy=5)
    (logits,) = model.forward([Feed(cache_of(model, TEXT[:start]), (), tree.tokens, tree.parents, range(len(tree)))])
    stem = cache_of(model, TEXT[:start])
    for node in range(len(tree)):
        assert_same_bits(logits[node], extend(model, stem.fork(start), tree.branch(node))[-1])


@pytest.mark.parametrize("decoy", [5, POISON], ids=["plain", "NaN"])
def test_rejected_rows_leave_no_trace(model, expected, decoy):
    for start, rows_per_pass, kept in [(0, 36, 12), (PAGE_SLOTS - 3, 5, 7), (2 * PAGE_SLOTS, 1, 0)]:
        (tree, path), cache, passes = braid(start, 12, decoy), cache_of(model, TEXT[:start]), []
        for first in range(0, len(tree), rows_per_pass):
            tokens, parents = (rows[first : first + rows_per_pass] for rows in (tree.tokens, tree.parents))
            passes += model.forward([Feed(cache, (), tokens, parents, range(len(tokens)))])
        logits = np.concatenate(passes)
        assert np.isnan(np.delete(logits, path, axis=0)).all() == (decoy == POISON)
        assert_same_bits(logits[path], expected[start : start + 12])

        cache.commit(path[:kept])
        assert cache.length == start + kept
        for position in range(cache.length, cache.length + 3):  # rejected rows still lie in the slots beyond
            assert_same_bits(extend(model, cache, [TEXT[position]])[0], expected[position])


def test_a_nan_reaches_neither_batch_mates_nor_earlier_rows(model, expected):
    texts = [[POISON] * 3, TEXT[:5], [*TEXT[:2], POISON, 5]]
    poisoned, clean, late = model.forward([Feed(model.new_cache(), text, want=range(len(text))) for text in texts])
    assert np.isnan(poisoned).all()
    assert np.isnan(late[2:]).all()
    assert_same_bits(clean, expected[:5])
    assert_same_bits(late[:2], expected[:2])


def test_forks_and_their_sources_are_independent(model, expected):
    other = random_tokens(40, seed=1)
    for length in (0, 5, PAGE_SLOTS, PAGE_SLOTS + 5):
        source = cache_of(model, TEXT[:length])
        first, second = source.fork(length), source.fork(length)
        ahead = extend(model, source, TEXT[length : length + 3])
        extend(model, first, other)
        assert_same_bits(extend(model, source, TEXT[length + 3 :]), expected[length + 3 :])
        assert_same_bits(ahead, expected[length : length + 3])
        extend(model, source.fork(length), other)
        source.close()
        assert_same_bits(extend(model, second, TEXT[length:]), expected[length:])


def test_nan_weights_give_nan_logits(tmp_path, instruction_set, number_format):
    dtype, weights = number_format
    tensors = read_tensors(write_checkpoint(tmp_path, num_hidden_layers=1, hidden_act="relu"))
    for name, tensor in tensors.items():
        damaged = tensor.copy()
        damaged.flat[5] = np.nan  # in a table, this is token 0's row
        write_tensors(tmp_path, tensors | {name: damaged}, dtype)
        logits = score(load(tmp_path, weights, instruction_set=instruction_set), [0, 9])
        assert np.isnan(logits[:, 0]).all(), name


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_random_use_equals_recomputation(tmp_path, instruction_set, number_format, family):
    dtype, weights = number_format
    write_checkpoint(tmp_path, family, dtype=dtype, **(ODD_GPT2 if family == "gpt2" else ODD | WINDOWS))
    model = load(tmp_path, weights, instruction_set=instruction_set)
    walks = settings(max_examples=4, stateful_step_count=30)
    run_state_machine_as_test(partial(CacheWalk, model, assert_same_bits, rewinds=family == "gpt2"), settings=walks)
