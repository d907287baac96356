"""Models with recurrent layers or experts: what a request must read again, and that nothing changes its output."""

import os
import random
from collections import Counter
from itertools import islice

import pytest

from foredraft import LLM
from foredraft.core import Feed
from foredraft.engine.scheduler import _SMALLEST_CHUNK
from tests.families.cases import SPARSE_AND_HYBRID
from tests.native.models import assert_same_bits, load, random_tokens, score
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import Proposer, other_than, output

HYBRIDS = ["qwen3.5", "granite 4-h", "lfm2"]
SLACK = 32
OPTIONS = {"max_tokens": 50, "temperature": 1.0, "seed": 1, "ignore_eos": True}
# As Qwen's does, it opens a thought in the prompt, and leaves it out of the history.
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def write(case, **changes):
        if (key := (case, *changes.items())) not in folders:
            family, settings = SPARSE_AND_HYBRID[case]
            settings = settings | {"max_position_embeddings": 8192} | changes
            folders[key] = write_checkpoint(
                tmp_path_factory.mktemp("model"), family, chat_template=TEMPLATE, **settings
            )
        return folders[key]

    return write


def message(role, length, seed):
    return {"role": role, "content": "".join(random.Random(seed).choices("0123456789", k=length))}


def reads(llm, fresh, prompt):
    """The tokens that a request reads, once its reply is known to be what an empty cache gives."""
    result = llm.generate(prompt, **OPTIONS)
    assert result.token_ids == fresh.generate(prompt, use_cache=False, **OPTIONS).token_ids
    return result.stats.prompt_tokens - result.stats.cached_tokens


@pytest.mark.parametrize("case", HYBRIDS)
def test_a_chat_reads_only_what_is_new(saved, case):
    llm, fresh = (LLM(saved(case), draft=draft, threads=1) for draft in ("lookup", "none"))
    earlier = [[]]

    def reads_again(chat):
        ids = llm.tokenize(chat)
        new = len(ids) - max(len(os.path.commonprefix([ids, other])) for other in earlier)  # noqa: RUF071
        earlier.append(ids)
        return reads(llm, fresh, chat) - new

    system = message("system", 1500, 0)
    chat = [system, message("user", 90, 1)]
    assert reads_again(chat) == 0
    for turn in range(8):
        chat = [*chat, message("assistant", 70, 10 + turn), message("user", 90, 20 + turn)]
        assert reads_again(chat) <= SLACK, "the next turn"
        assert reads_again(chat) <= SLACK, "a regenerated reply"
        assert reads_again([*chat[:-1], message("user", 80, 30 + turn)]) <= SLACK, "an edited message"
    assert reads_again([system, message("user", 60, 2)]) <= SLACK, "a new chat"


@pytest.mark.parametrize("case", HYBRIDS)
@pytest.mark.parametrize("cut", [0, 1, 5])
def test_a_raw_prompt_resumes_from_the_end_of_an_earlier_one_or_of_its_reply(saved, case, cut):
    llm, fresh = (LLM(saved(case), draft=draft, threads=1) for draft in ("lookup", "none"))
    prompt, more = random_tokens(300), random_tokens(40, 1)
    whole = prompt + llm.generate(prompt, **OPTIONS).token_ids
    assert reads(llm, fresh, whole[: len(whole) - cut] + more) <= len(more) + SLACK
    assert reads(llm, fresh, prompt[: len(prompt) - cut] + more) <= len(more) + SLACK


def test_a_long_text_resumes_from_a_snapshot_in_between(saved):
    llm, fresh = (LLM(saved("lfm2"), draft="none", threads=1) for _ in range(2))
    prompt = random_tokens(3500)
    llm.generate(prompt, max_tokens=1)
    assert reads(llm, fresh, [*prompt[:2100], 5, 5]) == 2102 - 2048


def test_choices_read_their_prompt_once(saved):
    llm = LLM(saved("qwen3.5"), draft="none", threads=1)
    results = llm.generate_batch([random_tokens(200)] * 5, **OPTIONS)
    assert sum(200 - result.stats.cached_tokens for result in results) <= 200 + 4 * SLACK


@pytest.mark.parametrize("states", [4, 12, 60])
def test_snapshots_stay_inside_the_budget(saved, states):
    folder = saved("qwen3.5", linear_key_head_dim=256, linear_value_head_dim=128)
    budget = states * load(folder).pool.state_bytes
    llm = LLM(folder, draft="lookup", threads=1, cache_bytes=budget, max_context=400)
    model, peak = llm._session.engine.target, 0
    pool, forward = model.pool, model.forward
    sizes, take = {}, pool.take

    def counted(group):
        sizes[(page := take(group)).number] = pool.memory.page_bytes(group)
        return page

    def watched(feeds):
        nonlocal peak
        logits = forward(feeds)
        peak = max(peak, sum(sizes[number] for number in pool._numbers.values()))
        return logits

    pool.take, model.forward = counted, watched
    chats = [
        [message(role, 40, 9 * seed + i) for i, role in enumerate(["user", "assistant"] * 2 + ["user"])]
        for seed in range(9)
    ]
    llm.generate_batch(chats, **OPTIONS)
    assert budget / 3 < peak <= budget


def test_a_busy_chat_does_not_evict_another_by_the_snapshots_that_its_turns_share(saved):
    folder = saved("qwen3.5", linear_key_head_dim=256, linear_value_head_dim=128)
    llm = LLM(folder, draft="none", threads=1, cache_bytes=36 * load(folder).pool.state_bytes, max_context=1500)
    quiet, busy = ([message("system", 100, seed), message("user", 40, seed + 1)] for seed in (0, 2))
    llm.generate(quiet, max_tokens=1)
    for turn in range(6):
        llm.generate(busy, max_tokens=1)
        busy += [message("assistant", 40, 10 + turn), message("user", 40, 20 + turn)]
    stats = llm.generate(quiet, max_tokens=1).stats
    assert stats.prompt_tokens - stats.cached_tokens <= SLACK


@pytest.mark.parametrize("case", HYBRIDS)
def test_a_deep_tree_and_a_late_commit(saved, case):
    """A comb: each level has a wrong leaf after the right node, so that every level's state must be kept."""
    model, text = load(saved(case), threads=2), random_tokens(60)
    expected, cache = score(model, text), model.new_cache()
    tokens = [token for right in text[10:50] for token in (right, other_than(right))]
    parents = [2 * (node // 2) - 2 if node > 1 else -1 for node in range(80)]
    (logits,) = model.forward([Feed(cache, text[:10], tokens, parents, range(10, 90, 2))])
    assert_same_bits(logits, expected[10:50])
    cache.commit(range(0, 80, 2))
    fork = cache.fork(50)
    for each in cache, fork:
        assert_same_bits(model.forward([Feed(each, text[50:], want=range(10))])[0], expected[50:])


@pytest.mark.parametrize("case", [*HYBRIDS, "qwen3-next", "gpt-oss"])
def test_output_survives_rejections_batches_cancellation_and_eviction(saved, case, monkeypatch):
    monkeypatch.setattr("foredraft.engine.scheduler._ADMISSION_ROOM", 0)  # so that short replies can outgrow memory
    rng, seen, options = random.Random(0), Counter(), OPTIONS | {"logprobs": 2}
    stem = random_tokens(120)
    prompts = [stem[: rng.randrange(1, 120)] + random_tokens(rng.randrange(30), seed) for seed in range(6)]
    expected = LLM(saved(case), draft="none", threads=1).generate_batch(prompts, use_cache=False, **options)
    texts = [prompt + result.token_ids for prompt, result in zip(prompts, expected, strict=True)]

    def right_for_a_while(token_ids, max_tokens):
        text = next(text for text in texts if text[: len(token_ids)] == list(token_ids))
        guesses, right = text[len(token_ids) :][:max_tokens], rng.randint(0, max_tokens)
        seen[f"rejected at {right}"] += 1
        return [*guesses[:right], *map(other_than, guesses[right:])]

    one_cache = load(saved(case)).cache_bytes(200)
    for caches, lookahead, draft in [
        (1, 5, "lookup"),
        (2, "auto", "self"),
        (3, 5, saved(case, perturb=0.1)),
        (40, "auto", "lookup"),
    ]:
        monkeypatch.setattr("foredraft.engine.scheduler._LARGEST_CHUNK", rng.choice([_SMALLEST_CHUNK, 40, 256]))
        drafts = [Proposer(right_for_a_while), draft] if lookahead == 5 else ["lookup", draft]
        llm = LLM(
            saved(case), draft=drafts, lookahead=lookahead, threads=2, max_context=200, cache_bytes=caches * one_cache
        )
        for _ in range(2):
            abandoned = llm.stream(rng.choice(prompts), **options)
            assert list(islice(abandoned, rng.randint(1, 3)))
            order = rng.sample(range(6), 6)
            first = llm.generate_batch([prompts[index] for index in order[:3]], **options)
            abandoned.close()
            results = first + llm.generate_batch([prompts[index] for index in order[3:]], **options)
            assert [output(result) for result in results] == [output(expected[index]) for index in order]
            seen.update(resumed=sum(result.stats.cached_tokens > 0 for result in results))
    assert all(seen[f"rejected at {depth}"] for depth in range(6)) and seen["resumed"] > 5
