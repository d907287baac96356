"""A row's logits are the same bits alone, in a chunk, a tree or a batch, and however attention's work is dealt out."""

import numpy as np
import pytest

from foredraft.backends.triton import sights, tiling
from foredraft.core import ROOT, Feed
from tests.native.models import assert_same_bits
from tests.triton_backend.graphs import DTYPES, ON_GPU, assert_near, both_executors, graph_of, joined, text_of
from tests.triton_backend.test_ops import WIDTH, attention, experts, recurrence, split_product

TREE = [ROOT, ROOT, 0, 1, 2, 1, 5, 6]
BRANCH = [1, 5, 6, 7]


def chunked(model, text, sizes, cache=None):
    cache, starts = cache or model.new_cache(), np.cumsum([0, *sizes])
    pieces = [text[start:stop] for start, stop in zip(starts, [*starts[1:], len(text)], strict=True)]
    return joined([model.forward([Feed(cache, piece, want=range(len(piece)))])[0] for piece in pieces])


def in_a_tree(model, cache, tokens):
    """The logits of `tokens`, as the last branch of a tree that shares its pass with another text."""
    nodes = [dict(zip(BRANCH, tokens, strict=True)).get(node, 5) for node in range(len(TREE))]
    feeds = [Feed(model.new_cache(), text_of(3, 9)), Feed(cache, (), nodes, TREE, BRANCH)]
    logits = joined(model.forward(feeds))
    cache.commit(BRANCH)
    return logits


def everything(net, x):
    x = net.add(x, attention(net, net.rms_norm("n", x, 1e-5), window=7))
    x = net.add(x, net.linear("back", recurrence(net, net.convolve("c", x, 4, "silu"), delta=True), WIDTH))
    return net.add(x, experts(net, x))


@pytest.mark.parametrize("dtype", DTYPES if ON_GPU else DTYPES[-1:], ids=str)
def test_rows_chunks_trees_and_batches(dtype):
    model, text = both_executors(graph_of(everything, WIDTH), dtype)[0], text_of(24)
    whole, cache = chunked(model, text, []), model.new_cache()
    assert_same_bits(chunked(model, text[:18], [1, 16], cache), whole[:18])
    assert_same_bits(in_a_tree(model, cache, text[18:22]), whole[18:22])
    assert_same_bits(chunked(model, text[22:], [], cache), whole[22:])


@pytest.mark.parametrize("window", [None, 40, 270] if ON_GPU else [270])
def test_spans_fold_alike_in_one_program_and_in_many(monkeypatch, window):
    """The tree straddles the end of a span."""
    graph = graph_of(lambda net, x: attention(net, x, window=window), WIDTH)
    (model, reference), text = both_executors(graph, DTYPES[-1]), text_of(2 * sights.SPAN + 2)
    cache, found = model.new_cache(), []
    model.forward([Feed(cache, text[:-24])])
    for enough_tasks in (0, 1 << 30):
        monkeypatch.setattr(sights, "_ENOUGH_TASKS", enough_tasks)
        found.append(chunked(model, text[-24:], [], cache.fork(cache.length)))
        fork = cache.fork(cache.length)
        found.append(np.concatenate([chunked(model, text[-24:-4], [1], fork), in_a_tree(model, fork, text[-4:])]))
    for logits in found[1:]:
        assert_same_bits(logits, found[0])
    assert_near(found[0], chunked(reference, text, [])[-24:], DTYPES[-1])


def test_a_product_that_adds_its_own_splits_gives_the_same_bits():
    model, text = both_executors(graph_of(split_product, WIDTH), DTYPES[-1])[0], text_of(257)
    assert tiling.adds_splits(tiling.bucket_for(len(text))) and tiling.splits_for(WIDTH, 1100) > 2
    (whole,) = model.forward([Feed(model.new_cache(), text, want=range(0, 257, 16))])
    assert_same_bits(chunked(model, text[::16], [1]), joined([whole]))
