"""How every contender is timed."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from benchmarks.gpu.models import Models

Deliver: TypeAlias = Callable[[list[int]], None]
Generate: TypeAlias = Callable[[list[int], int, Deliver], None]
"""Takes a prompt and the length of its reply, and delivers the new tokens as they come."""


class WrongTextError(Exception):
    pass


def decoding_rate(models: Models, generate: Generate) -> float:
    """Tokens a second after a reply's first delivery: the median over different replies, after one to warm up."""
    size = models.size
    rates = [reply_rate(models, generate, run * size.reply) for run in range(1 + size.repeats)]
    return statistics.median(rates[1:])


def reply_rate(models: Models, generate: Generate, start: int) -> float:
    size, deliveries = models.size, []
    prompt, expected = models.text(start, size.context), models.text(start + size.context, size.reply)
    generate(prompt, size.reply, lambda tokens: deliveries.append((time.perf_counter(), tokens)))
    if [token for _, tokens in deliveries for token in tokens] != expected:
        raise WrongTextError("the reply is not the text that the target was built to write, so its speed means nothing")
    (began, first), (ended, _) = deliveries[0], deliveries[-1]
    return (size.reply - len(first)) / (ended - began)


def median_seconds(cases: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each case is warmed up, and then they take turns, so that drift hits them alike."""
    rounds = [{name: _seconds(work) for name, work in cases.items()} for _ in range(1 + repeats)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in cases}


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
