"""The LLM class: sharing it, closing it, and what it reports."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, zip_longest

import numpy as np
import pytest
from scipy.special import log_softmax

from foredraft import LLM, ForedraftError, RequestError
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import Rig, ScriptedModel, babbling, blurred, output, random_text, small

RULE = babbling()
PROMPT = random_text(20)
PATIENCE = 60


@pytest.fixture
def rig():
    return Rig(RULE, small(blurred(RULE, 0.5)), "lookup")


def test_threads_share_one_llm_and_its_passes(checkpoint):
    llm = LLM(checkpoint(), draft=[checkpoint(perturb=0.1), "lookup"], lookahead=3, threads=1)

    def work(index):
        prompt, options = random_text(5 + index % 7 * 9, index % 3), {"seed": index, "max_tokens": 24, "logprobs": 1}
        abandoned = llm.stream(prompt, **options)
        next(abandoned)
        result = list(llm.stream(prompt, **options))[-1].result if index % 2 else llm.generate(prompt, **options)
        abandoned.close()
        return output(result)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(24), timeout=PATIENCE)) == list(map(work, range(24)))


def test_interleaved_streams_share_passes(rig):
    streams = [rig.llm.stream(PROMPT, seed=seed, max_tokens=20 + 9 * seed) for seed in range(3)]
    rounds = list(zip_longest(*streams))
    assert max(map(len, rig.target.passes)) == 3
    for seed, deltas in enumerate(zip(*rounds, strict=True)):
        alone = rig.llm.generate(PROMPT, seed=seed, max_tokens=20 + 9 * seed)
        assert [token for delta in deltas if delta for token in delta.token_ids] == alone.token_ids


def test_a_stream_does_no_work_until_it_is_read_and_none_once_dropped(rig):
    stream = rig.llm.stream(PROMPT, use_cache=False)
    assert not rig.target.passes
    next(stream)
    del stream
    assert not rig.meter.caches
    rig.target.passes.clear()
    rig.llm.generate(PROMPT, max_tokens=5)
    assert max(map(len, rig.target.passes)) == 1


def test_a_stream_closed_during_another_threads_pass_is_freed_after_it(rig):
    stream = rig.llm.stream(PROMPT, use_cache=False)
    next(stream)

    def close_elsewhere():
        closer = threading.Thread(target=stream.close)
        closer.start()
        closer.join(PATIENCE)

    rig.target.passes.clear()
    rig.target.before_pass = close_elsewhere
    rig.llm.generate(PROMPT, max_tokens=9, use_cache=False)
    assert [len(feeds) for feeds in rig.target.passes[:2]] == [2, 1]
    assert not rig.meter.caches


def test_a_batch_larger_than_a_pass_comes_back_in_order(rig):
    prompts = [random_text(1 + index % 5, index) for index in range(70)]
    results = rig.llm.generate_batch(iter(prompts), temperature=0, max_tokens=1)
    assert [result.token_ids for result in results] == [[RULE(tuple(prompt)).argmax()] for prompt in prompts]
    assert rig.llm.generate_batch([]) == []


def test_closing_ends_open_streams_and_refuses_new_requests(rig):
    with rig.llm as llm:
        stream, unread = llm.stream(PROMPT), llm.stream(PROMPT)
        next(stream)
    assert not rig.meter.caches
    for use in lambda: list(stream), lambda: next(unread), lambda: llm.generate(PROMPT):
        with pytest.raises(ForedraftError, match="closed"):
            use()
    llm.close()


def test_closing_stops_other_threads_whether_running_or_queued():
    rig, started = Rig(RULE, cache_bytes=200_000), threading.Event()
    closing = threading.Thread(target=rig.llm.close)

    def close_in_mid_pass():
        if not started.is_set():
            started.set()
            closing.start()
            closing.join(0.05)
            assert rig.meter.caches, "closing waits for the pass"

    rig.target.before_pass = close_in_mid_pass
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(rig.llm.generate, random_text(1000, seed)) for seed in range(3)]
        for run in runs:
            with pytest.raises(ForedraftError, match="closed"):
                run.result(PATIENCE)
    closing.join(PATIENCE)
    assert not rig.meter.caches


def test_closing_frees_the_models(checkpoint):
    llm = LLM(checkpoint(), draft="self", threads=1)
    llm.generate(PROMPT, max_tokens=4)
    model = weakref.ref(llm._session.engine.target)
    gc.disable()
    try:
        llm.close()
        assert model() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [0.5, 2])
def test_prefill_reports_progress_about_once_a_second(size):
    rig, reports = Rig(ScriptedModel(RULE, size=size)), []
    stream = rig.llm.stream(random_text(900), max_tokens=1, on_prefill=lambda *at: reports.append((*at, rig.meter.now)))
    stats = next(stream).result.stats
    done, totals, times = zip(*reports, strict=True)

    assert list(done) == sorted(set(done)) and {done[-1], *totals} == {900}
    assert all(0.5 < later - earlier < 2 for earlier, later in pairwise(times[:-1]))
    assert (stats.prompt_tokens, stats.target_calls, stats.prefill_seconds) == (900, 1, pytest.approx(times[-1]))


def test_an_interrupt_in_on_prefill_cancels_and_keeps_what_was_read(rig):
    def interrupt(done, total):
        raise KeyboardInterrupt

    prompt = random_text(500)
    with pytest.raises(KeyboardInterrupt):
        next(rig.llm.stream(prompt, on_prefill=interrupt))
    assert len(rig.target.passes) == 1
    assert 0 < rig.llm.generate(prompt, max_tokens=1).stats.cached_tokens < 499


def test_a_long_prompt_does_not_stall_a_running_request(rig):
    running = rig.llm.stream(PROMPT)
    next(running)
    rig.target.passes.clear()
    rig.llm.generate(random_text(500), max_tokens=1)
    assert len(rig.target.passes) > 2 and {len(feeds) for feeds in rig.target.passes} == {2}


def test_prefill_and_decode_seconds_add_up(rig):
    stats = rig.llm.generate(PROMPT, max_tokens=30).stats
    assert 0 < stats.prefill_seconds < stats.decode_seconds
    assert stats.prefill_seconds + stats.decode_seconds == pytest.approx(rig.meter.now)


@pytest.mark.parametrize("length", [1, 2, 48, 49, 50, 200])
@pytest.mark.parametrize("max_tokens", [0, 6])
def test_prompt_logprobs_score_each_token_after_the_first(rig, length, max_tokens):
    prompt = random_text(length)
    first, *scored = rig.llm.generate(prompt, prompt_logprobs=2, max_tokens=max_tokens, lookahead=3).prompt_logprobs
    rows = [log_softmax(RULE(tuple(prompt[:end]))) for end in range(1, length)]

    assert first is None
    assert [entry.token_id for entry in scored] == prompt[1:]
    expected = [row[token] for row, token in zip(rows, prompt[1:], strict=True)]
    assert [entry.logprob for entry in scored] == pytest.approx(expected, abs=1e-5)
    assert [list(entry.top) for entry in scored] == [np.argsort(-row)[:2].tolist() for row in rows]


@pytest.mark.parametrize("verifier", ["rejection", "block", "coupled"])
def test_max_tokens_zero_reads_the_prompt_and_adds_nothing(verifier):
    rig = Rig(RULE, small(RULE), verifier=verifier, lookahead=4)
    (delta,) = rig.llm.stream(PROMPT, max_tokens=0, logprobs=1)
    assert output(delta.result) == ([], "", "length", [], None)
    assert (delta.result.stats.new_tokens, delta.result.stats.target_calls) == (0, 0)
    assert rig.llm.generate(PROMPT, max_tokens=1).stats.cached_tokens == len(PROMPT) - 1


@pytest.mark.parametrize(
    ("config", "meaning"),
    [
        ({"do_sample": False, "temperature": 0.9}, {"temperature": 0}),
        ({"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.4}, None),
    ],
)
def test_an_explicit_option_beats_the_checkpoints_which_beats_the_neutral_one(checkpoint, tmp_path, config, meaning):
    def tokens(llm, **options):
        return llm.generate(PROMPT, seed=1, max_tokens=20, **options).token_ids

    meaning = meaning or config
    neutral, tuned = LLM(checkpoint(), threads=1), LLM(write_checkpoint(tmp_path, generation_config=config), threads=1)
    assert tuned.sampling_defaults == meaning
    assert tokens(tuned) == tokens(tuned, temperature=None) == tokens(neutral, **meaning) != tokens(neutral)
    assert tokens(tuned, temperature=1, top_k=0, repetition_penalty=1) == tokens(neutral)


def test_every_kind_of_prompt_becomes_the_same_tokens(checkpoint):
    llm = LLM(checkpoint(chat_template="{{ greeting }} {{ messages[0].content }}"), threads=1)
    tokens, chat = llm.tokenize("hello world"), [{"role": "user", "content": "world"}]
    prompts = ["hello world", tokens, tuple(tokens), np.array(tokens), list(np.array(tokens, np.int16)), chat]
    results = llm.generate_batch(prompts, seed=1, max_tokens=5, chat_template_kwargs={"greeting": "hello"})
    assert all(output(result) == output(results[0]) for result in results)


def test_each_prompt_of_a_batch_can_have_its_own_options():
    llm, shared = Rig(RULE).llm, {"seed": 1, "max_tokens": 6}
    own = [{"seed": 2}, {}, {"max_tokens": 3, "temperature": 0}]
    results = llm.generate_batch([PROMPT] * 3, per_prompt=own, **shared)
    assert list(map(output, results)) == [output(llm.generate(PROMPT, **shared | options)) for options in own]
    for wrong, cause in [
        ([{}], "each of the 2"),
        ({"a": 1, "b": 2}, "a dictionary"),
        ([{}, {"top_k": "a"}], r"s\[1\]"),
    ]:
        with pytest.raises(RequestError, match=cause):
            llm.generate_batch([PROMPT] * 2, per_prompt=wrong)


def test_detokenize_undoes_tokenize():
    llm, text = Rig(RULE).llm, "<|turn|>naïve 😀<|eos|>"
    ids = llm.tokenize(text)
    assert (llm.detokenize(ids), llm.detokenize(np.array(ids), special=True)) == ("naïve 😀", text)
    assert llm.detokenize([]) == ""
    for wrong, cause in [("text", "a list of token ids"), ([1.5], "not a token id"), ([-1], "run from 0")]:
        with pytest.raises(RequestError, match=cause):
            llm.detokenize(wrong)
    with pytest.raises(RequestError, match="did you mean reasoning_effort"):
        llm.tokenize(text, reasoning_efort="low")
