"""Requests that come and go while others run, driven as a server drives them."""

import pkgutil
import threading
from itertools import count, pairwise

import pytest

from foredraft import LLM, ContextLengthError, GenerationError, RequestError
from tests.support.scripted import (
    Foreign,
    Rig,
    ScriptedCache,
    SelfCopy,
    babbling,
    blurred,
    ids,
    output,
    random_text,
    recalling,
    reciting,
    small,
)

RULE = babbling()
PROMPT = random_text(120)
SEEDED = {"seed": 1, "max_tokens": 12}


def started(rig, prompt, choices=1, **options):
    requests = rig.session.choices(prompt, rig.session.options(SEEDED | options), choices)
    rig.session.submit(requests)
    return requests


def ready(rig, request):
    return iter(lambda: rig.session.poll(request), None)


def results(rig, requests):
    while rig.session.step():
        pass
    return [list(ready(rig, request))[-1].result for request in requests]


def alone(prompt, **options):
    return output(Rig(RULE).llm.generate(prompt, **SEEDED | options))


def prompt_rows(model):
    return sum(len(feed.known) for feeds in model.passes for feed in feeds if len(feed.known) > 1)


def test_polling_never_steps_and_stepping_says_whether_there_was_work():
    rig, progress = Rig(RULE), []
    request = rig.session.request(PROMPT, rig.session.options(SEEDED))
    assert not rig.session.step()
    rig.session.submit([request])
    assert rig.session.poll(request) is None and not rig.target.passes
    assert rig.session.step() and len(rig.target.passes) == 1
    assert rig.session.poll(request, lambda *at: progress.append(at)) is None and progress == [(48, 120)]
    assert output(*results(rig, [request])) == alone(PROMPT)
    assert rig.session.poll(request) is None


def test_a_bad_request_is_refused_before_it_is_started():
    with pytest.raises(ContextLengthError):
        started(Rig(RULE), random_text(2048))


def test_polling_a_queued_request_of_a_closed_llm_raises():
    rig = Rig(RULE)
    (request,) = started(rig, PROMPT)
    rig.llm.close()
    assert not rig.session.step() and rig.session.occupancy().waiting == 0
    with pytest.raises(RequestError, match="closed"):
        rig.session.poll(request)


def test_seeded_choices_differ_and_repeat():
    def choices(*drafts):
        rig = Rig(RULE, *drafts)
        return list(map(output, results(rig, started(rig, PROMPT, choices=3))))

    first = choices()
    assert first[0] == alone(PROMPT)
    assert len({text for _, text, *_ in first}) == 3
    assert choices(small(blurred(RULE)), "lookup") == first


@pytest.mark.parametrize("kind", [small, Foreign, SelfCopy])
@pytest.mark.parametrize("max_tokens", [1, 12])
def test_target_and_draft_read_the_prompt_of_several_choices_once(kind, max_tokens):
    def run(choices):
        draft = kind(RULE, size=0.04)
        rig = Rig(RULE, draft, lookahead=2)
        finished = results(rig, started(rig, PROMPT, choices, max_tokens=max_tokens))
        rig.llm.close()
        assert not rig.meter.caches
        return [result.stats.cached_tokens for result in finished], prompt_rows(rig.target), draft.known_rows

    (_, _, one_draft), (cached, target_rows, three_drafts) = run(1), run(3)
    assert (cached, target_rows) == ([0, 119, 119], 120)
    assert three_drafts < one_draft + 60


def test_simultaneous_prompts_share_their_starts():
    rig, longer = Rig(RULE), PROMPT + random_text(40, 9)
    prompts = [start + [3 + index] * 5 for index, start in enumerate([PROMPT, longer, longer, PROMPT[:60]])]
    finished = rig.llm.generate_batch(prompts, **SEEDED)
    assert [result.stats.cached_tokens for result in finished] == [0, 120, 160, 60]
    assert list(map(output, finished)) == list(map(alone, prompts))


def test_a_running_request_shares_its_prompt_and_its_output():
    rig = Rig(RULE)
    running = rig.llm.stream(PROMPT, seed=2)
    text = PROMPT + [token for _ in range(5) for token in next(running).token_ids]
    result = rig.llm.generate(text, **SEEDED)
    assert (output(result), result.stats.cached_tokens) == (alone(text), len(text) - 1)


@pytest.mark.parametrize("private", [0, 1])
def test_use_cache_false_neither_lends_nor_borrows(private):
    rig = Rig(RULE)
    requests = [started(rig, PROMPT, use_cache=index != private)[0] for index in range(2)]
    assert [result.stats.cached_tokens for result in results(rig, requests)] == [0, 0]


@pytest.mark.parametrize("steps", [1, 2])
def test_followers_carry_on_from_where_a_cancelled_leader_was(steps):
    rig, prompt = Rig(RULE, small(RULE)), random_text(400)
    leader, *followers = (started(rig, prompt)[0] for _ in range(3))
    for _ in range(steps):
        rig.session.step()
    rig.session.cancel([leader])
    assert list(map(output, results(rig, followers))) == [alone(prompt)] * 2
    assert prompt_rows(rig.target) == 400


def test_a_cache_that_cannot_go_back_is_simply_not_shared(monkeypatch):
    def fork(cache, length):
        return ScriptedCache(cache.model, cache.tokens if length == cache.length else ())

    expected = alone(PROMPT)
    monkeypatch.setattr(ScriptedCache, "fork", fork)
    assert list(map(output, Rig(RULE).llm.generate_batch([PROMPT] * 2, **SEEDED))) == [expected] * 2


def test_running_streams_barely_pause_for_a_long_prompt():
    rig, times = Rig(RULE), []
    (running,) = started(rig, PROMPT[:5], max_tokens=500)
    for _ in range(5):
        rig.session.step()
        assert rig.session.poll(running)
    (long,) = started(rig, random_text(600, 1))
    while rig.session.poll(long) is None:
        rig.session.step()
        assert rig.session.poll(running)
        times.append(rig.meter.now)
    assert max(later - earlier for earlier, later in pairwise(times)) < 0.35


def test_a_short_prompt_does_not_wait_for_a_long_one_nor_starve_it():
    rig, read = Rig(RULE), [0]
    (long,) = started(rig, random_text(900))
    for seed in range(1, 5):
        short, *others = (started(rig, random_text(20, 10 * seed + index), max_tokens=1)[0] for index in range(2))
        rig.session.step()
        assert rig.session.poll(short).result
        assert rig.session.poll(long, lambda done, total: read.append(done)) is None
        assert read[-1] >= 24 * seed
        rig.session.cancel(others)


@pytest.mark.parametrize("clients", [4, 16])
@pytest.mark.parametrize(("prompt_length", "max_tokens"), [(20, 30), (150, 15)])
def test_drafting_does_not_slow_a_batch_that_stays_full(clients, prompt_length, max_tokens):
    text = random_text(2000)
    target, draft = recalling(text), recalling(text, lambda position: position % 4 == 0)

    def seconds(*drafts):
        rig, offsets, requests = Rig(target, *drafts), list(range(2 * clients)), set()
        while offsets or requests:
            while offsets and len(requests) < clients:
                start = 50 * (offset := offsets.pop())
                prompt = text[start : start + prompt_length]
                requests.update(started(rig, prompt, temperature=0, max_tokens=max_tokens + offset % 7))
            rig.session.step()
            requests = {request for request in requests if not any(delta.result for delta in ready(rig, request))}
        return rig.meter.now

    assert seconds() / seconds(small(draft, size=0.08), "lookup") > 0.97


def test_the_occupancy_counts_requests_and_memory_without_waiting_for_a_step():
    rig, loads = Rig(RULE, cache_bytes=100_000), []
    requests = [started(rig, random_text(10, seed), max_tokens=400)[0] for seed in range(5)]

    def look_from_elsewhere():
        looking = threading.Thread(target=lambda: loads.append(rig.session.occupancy()))
        looking.start()
        looking.join(10)

    rig.target.before_pass = look_from_elsewhere
    rig.session.step()
    (busy,) = loads
    assert (busy.running, busy.waiting, busy.prefix_bytes, busy.cache_budget, busy.max_running) == (
        3,
        2,
        0,
        100_000,
        32,
    )
    assert sum(cache.bytes for cache in rig.meter.caches) <= busy.cache_bytes < 100_000

    rig.session.cancel([requests.pop()])
    assert rig.session.occupancy().waiting == len(rig.engine.scheduler.waiting) == 1
    rig.session.cancel(requests)
    idle = rig.session.occupancy()
    assert (idle.running, idle.waiting, idle.cache_bytes) == (0, 0, 0)
    assert idle.prefix_bytes == sum(cache.bytes for cache in rig.meter.caches) > 0


@pytest.mark.parametrize(
    ("place", "call"),
    [
        ("foredraft.engine.request.LogitsPipeline.extend", 1),
        ("foredraft.engine.request.LogitsPipeline.extend", 9),
        ("foredraft.drafters.LookupSource.open", 2),
        ("tests.support.scripted.ScriptedCache.fork", 1),
    ],
)
def test_a_fault_in_one_requests_own_work_spares_the_others(monkeypatch, place, call):
    expected, rig, calls = alone(PROMPT), Rig(RULE, "lookup"), count(1)
    owner, name = place.rsplit(".", 1)
    original = getattr(pkgutil.resolve_name(owner), name)

    def faulty(*arguments):
        if next(calls) == call:
            raise ZeroDivisionError("a bug")
        return original(*arguments)

    monkeypatch.setattr(place, faulty)
    requests, outputs, errors = [started(rig, PROMPT)[0] for _ in range(3)], [], []
    for request in requests:
        try:
            outputs += map(output, results(rig, [request]))
        except GenerationError as error:
            errors.append(type(error.__cause__))
    assert (outputs, errors) == ([expected] * 2, [ZeroDivisionError])
    rig.llm.close()
    assert not rig.meter.caches


def test_tokens_from_a_prediction_are_counted():
    reply = ids("0123456789xyz")
    rig = Rig(reciting(PROMPT + reply), lookahead=20)

    def counts(**options):
        stats = rig.greedy(PROMPT, **options).stats
        return stats.draft_rounds, stats.accepted_prediction_tokens, stats.rejected_prediction_tokens

    assert counts() == (0, 0, 0)
    assert counts(prediction="0123456789xyz") == (1, 13, 0)
    assert counts(prediction="0123456789ABC") == (1, 10, 3)
    stats = Rig(rig.target.rule, small(rig.target.rule), lookahead=4).greedy(PROMPT).stats
    assert (stats.draft_rounds, stats.accepted_prediction_tokens) == (3, 0)


def test_tools_reach_the_chat_template(checkpoint):
    template = "{% if tools is not none %}{{ tools[0].function.name }} {% endif %}{{ messages[0].content }}"
    llm, chat = LLM(checkpoint(chat_template=template), threads=1), [{"role": "user", "content": "now"}]
    tools = [{"type": "function", "function": {"name": "clock"}}]

    assert llm.tokenize(chat, tools=tools) == llm.tokenize("clock now")
    assert llm.tokenize(chat, tools=[]) == llm.tokenize("now")
    assert output(llm.generate(chat, tools=tools, **SEEDED)) == output(llm.generate("clock now", **SEEDED))
    for prompt, options, cause in [
        (chat, {"tools": "clock"}, "pass a list"),
        (chat, {"tools": tools, "chat_template_kwargs": {"tools": tools}}, "give it once"),
        ("now", {"tools": tools}, "chat messages"),
    ]:
        with pytest.raises(RequestError, match=cause):
            llm.generate(prompt, **options)
