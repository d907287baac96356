"""`agenerate` and `astream`."""

import asyncio
import threading
from contextlib import aclosing

import pytest

from foredraft import ForedraftError, GenerationError, RequestError
from tests.support.scripted import Rig, babbling, output, random_text

PROMPT = random_text(8)
SEEDED = {"seed": 1, "max_tokens": 20}


def run(coroutine):
    """Run it, and check that no thread is left stepping."""
    result = asyncio.run(asyncio.wait_for(coroutine, 30))
    for thread in threading.enumerate():
        if thread.name == "foredraft-relay":
            thread.join(10)
            assert not thread.is_alive()
    return result


class Turnstile:
    """Holds each pass until the event loop lets it through, which a blocked loop could not do."""

    def __init__(self, rig):
        self._passes = threading.Semaphore(0)
        rig.target.before_pass = self._wait

    def let_through(self, passes=10_000):
        self._passes.release(passes)

    def _wait(self):
        assert self._passes.acquire(timeout=10)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_the_results_are_those_of_the_blocking_calls():
    llm, progress = Rig(babbling(), "lookup").llm, []

    async def both():
        deltas = llm.astream(PROMPT, on_prefill=lambda *done: progress.append(done), use_cache=False, **SEEDED)
        return [delta async for delta in deltas], await llm.agenerate(PROMPT, **SEEDED)

    deltas, result = run(both())
    assert output(result) == output(deltas[-1].result) == output(llm.generate(PROMPT, **SEEDED))
    assert "".join(delta.text for delta in deltas) == result.text and progress == [(8, 8)]


def test_more_calls_than_asyncio_has_threads_share_passes():
    rig = Rig(babbling())
    turnstile, prompts = Turnstile(rig), [random_text(4, seed) for seed in range(40)]

    async def all_at_once():
        calls = asyncio.gather(*(rig.llm.agenerate(prompt, **SEEDED) for prompt in prompts))
        await until(lambda: (busy := rig.session.occupancy()).running + busy.waiting == len(prompts))
        turnstile.let_through()
        return await calls

    results = run(all_at_once())
    assert max(map(len, rig.target.passes)) == 32
    assert list(map(output, results)) == list(map(output, rig.llm.generate_batch(prompts, **SEEDED)))


def test_cancelling_a_task_cancels_only_its_request():
    rig = Rig(babbling())
    turnstile = Turnstile(rig)

    async def cancel_one():
        endless, other = (asyncio.create_task(rig.llm.agenerate(PROMPT, **options)) for options in ({}, SEEDED))
        turnstile.let_through(1)
        await until(lambda: rig.target.passes and (busy := rig.session.occupancy()).running + busy.waiting == 2)
        endless.cancel()
        await asyncio.wait([endless])
        turnstile.let_through()
        return endless.cancelled(), await other

    cancelled, result = run(cancel_one())
    assert cancelled and len(result.token_ids) == 20
    assert len(rig.target.passes) <= 23 and rig.engine.scheduler.idle


@pytest.mark.parametrize("closed", [True, False])
def test_leaving_a_stream_cancels_its_request(closed):
    rig = Rig(babbling())
    turnstile = Turnstile(rig)

    async def read_one():
        turnstile.let_through(1)
        if closed:
            async with aclosing(rig.llm.astream(PROMPT)) as deltas:
                await anext(deltas)
        else:
            async for _ in rig.llm.astream(PROMPT):
                break
        await until(lambda: all(request.done for request in rig.engine.scheduler.running))
        turnstile.let_through()

    run(read_one())
    assert len(rig.target.passes) <= 2 and rig.engine.scheduler.idle


def test_errors_reach_the_task_that_waits():
    rig = Rig(babbling(among=[5]))
    with pytest.raises(RequestError, match="temperature"):
        run(rig.llm.agenerate(PROMPT, temperature=-1))
    with pytest.raises(GenerationError, match="ruled out"):
        run(rig.llm.agenerate(PROMPT, logit_bias={5: float("-inf")}))
    rig.target.before_pass = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(rig.llm.agenerate(PROMPT))
    rig.target.before_pass = rig.llm.close
    with pytest.raises(ForedraftError, match="closed"):
        run(rig.llm.agenerate(PROMPT))


def test_event_loops_and_blocking_calls_share_an_llm():
    llm, results = Rig(babbling()).llm, []
    calls = [lambda: asyncio.run(llm.agenerate(PROMPT, **SEEDED)), lambda: llm.generate(PROMPT, **SEEDED)] * 2
    threads = [threading.Thread(target=lambda call=call: results.append(call())) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    assert list(map(output, results)) == [output(llm.generate(PROMPT, **SEEDED))] * 4
