"""Sliding-window layers give their old pages back, and keep those that later prompts will resume from."""

import numpy as np
import pytest

from foredraft import LLM
from foredraft.backends import reference
from foredraft.backends.executor import PAGE_SLOTS
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed
from tests.native.models import assert_same_bits, extend, load, random_tokens, score
from tests.support.checkpoints import write_checkpoint

WINDOW = 40
TEXT = random_tokens(1500)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    settings = {"sliding_window": WINDOW, "layer_types": kinds, "num_hidden_layers": 3, "head_dim": 16}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "ministral", max_position_embeddings=4096, **settings)


@pytest.fixture
def llm(folder):
    with LLM(folder, draft="lookup", threads=1) as llm:
        yield llm


def cached_tokens(llm, prompt, max_tokens=1):
    """How much of the prompt was reused, which must change nothing."""
    result = llm.generate(prompt, max_tokens=max_tokens, **GREEDY)
    assert result.logprobs == llm.generate(prompt, max_tokens=max_tokens, use_cache=False, **GREEDY).logprobs
    return result.stats.cached_tokens


def test_memory_follows_the_window_and_stays_within_what_is_charged(folder):
    model = reference.load(open_checkpoint(folder))
    pages, cache = model.executor.memory.pages, model.new_cache()
    for mark in 100, 200, 350, 500, 750:
        cache.mark(mark)
    for start in range(0, 1000, 250):
        model.forward([Feed(cache, TEXT[start : start + 250])])
        held = sum(tensor.nbytes for page in pages.values() for tensor in page.values())
        assert held <= model.cache_bytes(cache.length)
    sliding = [page for page in pages.values() if len(page) == 2]
    assert len(pages) - len(sliding) == -(-1000 // PAGE_SLOTS)
    assert len(sliding) <= 20
    one_layer = model.cache_bytes(PAGE_SLOTS) / 3
    assert model.cache_bytes(4096) - model.cache_bytes(2048) == one_layer * 2048 / PAGE_SLOTS
    cache.close()
    assert not pages


def test_a_cache_that_is_dropped_unclosed_frees_its_pages_too(folder):
    model = reference.load(open_checkpoint(folder))
    score(model, TEXT[:70])
    model.new_cache().close()
    assert not model.executor.memory.pages


def test_every_fork_is_exact_and_those_near_a_mark_or_the_end_are_whole(folder):
    model = load(folder)
    expected, cache = score(model, TEXT[:701]), model.new_cache()
    cache.mark(333)
    for start in range(0, 700, 50):
        model.forward([Feed(cache, TEXT[start : start + 50])])
    lengths = np.array([cache.resumable(length) for length in range(701)])
    for whole in range(333 - 64, 334), range(700 - 64, 701):
        assert lengths[whole].tolist() == list(whole)
    assert lengths[200] == 0 and 333 <= lengths[500] < 500
    for length in range(0, 701, 7):
        fork = cache.fork(length)
        assert fork.length == lengths[length]
        assert_same_bits(extend(model, fork, [TEXT[fork.length]])[0], expected[lengths[length]])


@pytest.mark.parametrize("rewritten", [0, 5, 60])
def test_the_next_turn_resumes_from_the_end_of_the_earlier_prompt(llm, rewritten):
    cached_tokens(llm, TEXT[:600], max_tokens=400)
    assert cached_tokens(llm, TEXT[: 600 - rewritten] + [3] * 300) == 600 - rewritten


def test_a_reply_is_regenerated_from_the_cache_after_another_turn(llm):
    reply = llm.generate(TEXT[:600], max_tokens=300, **GREEDY).token_ids
    assert cached_tokens(llm, TEXT[:600] + reply + TEXT[600:900]) >= 899
    assert cached_tokens(llm, TEXT[:600]) == 599


def test_a_system_prompt_is_kept_once_two_chats_have_shared_it(llm):
    chats = [TEXT[:500] + [token] * 400 for token in (1, 2, 3)]
    assert [cached_tokens(llm, chat) for chat in chats] == [0, 0, 500]


def test_prompts_in_a_batch_read_their_common_start_once(llm):
    results = llm.generate_batch([TEXT[:500] + [token] * 400 for token in (1, 2, 3)], max_tokens=1, **GREEDY)
    assert [result.stats.cached_tokens for result in results] == [0, 500, 500]
