"""What only a GPU can show, on random models of Llama-3.1-8B's shape. `--tiny-shapes` tries these tests without one."""

import warnings
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch

from benchmarks.gpu.ours import Loaded, accepted_share
from benchmarks.gpu.sizes import REAL, TINY
from benchmarks.gpu.theirs import network_of
from foredraft.core import Feed
from tests.native.models import assert_same_bits
from tests.triton_backend.graphs import ON_GPU, joined
from tests.triton_backend.test_invariance import chunked, in_a_tree

pytestmark = pytest.mark.xdist_group("real shapes")  # so that only one worker loads them

BUCKETS = [16, 32, 64, 128, 256, 512, 1024] if ON_GPU else [16, 32]
CONTEXTS = [0, 250, 8190] if ON_GPU else [0, 30]
"""The later ones end just before a page does, and a span of attention."""
SAMPLED = {"temperature": 1.3, "top_p": 0.95, "seed": 3}
"""Hot enough that the text often leaves the target's cycle."""
OPTIONS = [{"temperature": 0}, SAMPLED, {"temperature": 6.0, "top_k": 50, "min_p": 0.01, "seed": 4}]
NEAR = 0.05
"""transformers rounds its residual stream to 8 bits of precision at each of 64 sums."""


@pytest.fixture(scope="module")
def ours(request):
    if not (request.config.getoption("--gpu") or request.config.getoption("--tiny-shapes")):
        pytest.skip("needs a large GPU; `make test-gpu` runs it")
    return Loaded(TINY if request.config.getoption("--tiny-shapes") else REAL)


@pytest.fixture(scope="module")
def after(ours):
    """A new cache that holds so many tokens."""

    @cache
    def read(length, chunk):
        kept, text = ours.target.new_cache(), ours.models.text(0, length)
        for start in range(0, length, chunk):
            ours.target.forward([Feed(kept, text[start : start + chunk])])
        return kept

    return lambda length, chunk=BUCKETS[-1]: closing(read(length, chunk).fork(length))


@pytest.fixture(scope="module")
def alone(ours, after):
    """The logits of the next tokens, each from a pass of its own."""

    @cache
    def logits(context):
        with after(context) as known:
            return chunked(ours.target, ours.models.text(context, 4), [1, 1, 1], known)

    return logits


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("bucket", BUCKETS)
def test_a_row_has_the_same_bits_in_every_bucket(ours, after, alone, bucket, context):
    """First in a chunk where all rows want logits, and last in a batch where few do."""
    model, text = ours.target, ours.models.text(context, bucket)
    with after(context) as known:
        (logits,) = model.forward([Feed(known, text, want=range(bucket))])
        assert_same_bits(joined([logits[:4]]), alone(context))
    with after(context) as known, closing(model.new_cache()) as other:
        _, logits = model.forward([Feed(other, text[4:]), Feed(known, text[:4], want=range(4))])
        assert_same_bits(joined([logits]), alone(context))


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_row_has_the_same_bits_in_a_tree_and_after_it(ours, after, context):
    text = ours.models.text(context, 6)
    with after(context) as plain, after(context) as known:
        expected = chunked(ours.target, text, [1] * 5, plain)
        found = [chunked(ours.target, text[:1], [], known), in_a_tree(ours.target, known, text[1:5])]
        assert_same_bits(np.concatenate([*found, chunked(ours.target, text[5:], [], known)]), expected)


def test_a_long_prompt_leaves_the_same_bits_in_chunks_of_any_size(ours, after, alone):
    with after(CONTEXTS[-1], BUCKETS[-1] // 10) as known:
        assert_same_bits(chunked(ours.target, ours.models.text(CONTEXTS[-1], 4), [], known), alone(CONTEXTS[-1]))


def test_logits_are_near_transformers(ours, alone):
    def distance(actual, expected):
        return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()

    device = ours.models.size.device
    network = network_of(ours.models.target, device)

    def theirs(text):
        return network(torch.tensor([text], device=device), logits_to_keep=4).logits[0].float().cpu().numpy()

    for context in CONTEXTS:
        assert distance(alone(context), theirs(ours.models.text(0, context + 4))) < NEAR, f"after {context} tokens"
    another_start = ours.models.text(100, CONTEXTS[1]) + ours.models.text(CONTEXTS[1], 4)
    assert distance(alone(CONTEXTS[1]), theirs(another_start)) > 2 * NEAR, "so a wrong context would show"


def reply(ours, draft, **options):
    size = ours.models.size
    return ours.stream(draft, ours.models.text(0, size.context), max_tokens=size.reply // 2, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=["greedy", "top-p", "top-k"])
@pytest.mark.parametrize("draft", ["draft", "head"])
def test_a_draft_changes_no_token(ours, draft, options):
    *_, plain = reply(ours, "none", **options)
    for lookahead in (ours.models.size.lookahead, 3):
        *_, drafted = reply(ours, draft, lookahead=lookahead, **options)
        assert drafted.result.token_ids == plain.result.token_ids
    assert drafted.result.stats.drafted > 0


@pytest.mark.skipif(not ON_GPU, reason="the interpreter is too slow for so many guesses")
@pytest.mark.parametrize("draft", ["draft", "head"])
def test_three_guesses_in_four_are_accepted(ours, draft):
    assert accepted_share(ours, draft) == pytest.approx(0.75, abs=0.04)


@pytest.mark.skipif(not ON_GPU, reason="only CUDA reports its waits")
@pytest.mark.parametrize("options", OPTIONS, ids=["greedy", "top-p", "top-k"])
@pytest.mark.parametrize("draft", ["none", "draft", "head"])
def test_a_round_waits_for_the_gpu_once(ours, draft, options):
    """The lookahead is fixed, or the planner's trial of an idle draft might add a wait."""
    list(reply(ours, draft, lookahead=4, **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            *_, last = reply(ours, draft, lookahead=4, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == last.result.stats.target_calls, set(waits)
