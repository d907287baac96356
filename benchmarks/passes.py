"""Time single passes against the rows scored, beside a bare read of as many bytes as the weights, and a draft step."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from workloads import DRAFT, TARGET

from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Cache, Feed, Model
from foredraft.sampling import LogitsPipeline, Noise, SamplingParams, perturbed
from foredraft.text import Tokenizer

PREFILL_ROWS = 120
DRAFT_STEPS = 4


def score(model: Model, cache: Cache, tokens: list[int], *, every_row: bool = True) -> np.ndarray:
    """One pass that leaves the cache as it was."""
    rows = range(len(tokens))
    (logits,) = model.forward([Feed(cache, (), tokens, [row - 1 for row in rows], rows if every_row else rows[-1:])])
    cache.commit(())
    return logits


def read_once(pool: ThreadPoolExecutor, shares: list[np.ndarray]) -> None:
    list(pool.map(np.max, shares))


def draft_steps(model: Model, cache: Cache, tokens: list[int]) -> None:
    pipeline = LogitsPipeline(SamplingParams(temperature=0.7, top_p=0.9), [], frozenset(), model.vocab_size)
    for depth in range(DRAFT_STEPS):
        logits = score(model, cache, tokens[:1])[0]
        perturbed(pipeline.distribution(logits), Noise(0).at(0), depth, 4)


def filled_cache(model: Model, tokens: list[int]) -> Cache:
    cache = model.new_cache()
    for start in range(0, len(tokens), PREFILL_ROWS):
        model.forward([Feed(cache, tokens[start : start + PREFILL_ROWS])])
    return cache


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--weights", default="original")
    parser.add_argument("--float32", action="store_true", help="as with dtype float32")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[3, 5, 8, 12, 20])
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()

    backend, checkpoint = CpuBackend(), open_checkpoint(DRAFT)
    model = backend.load(open_checkpoint(options.model), options.weights, float32=options.float32)
    draft, full_head = backend.load(checkpoint, "int8", draft=True), backend.load(checkpoint, "int8")
    text = Tokenizer.load(checkpoint.folder, DRAFT).encode(__doc__) * (options.context + PREFILL_ROWS)
    context, tokens = text[: options.context], text[options.context : options.context + PREFILL_ROWS]
    cache, threads = filled_cache(model, context), backend.runtime.threads
    shares = np.array_split(np.ones(model.weight_bytes // 4, np.uint32), threads)

    cases: dict[str, tuple[Callable[[], object], int]] = {
        "reading the weights": (partial(read_once, ThreadPoolExecutor(threads), shares), 1),
        **{f"scoring {n}": (partial(score, model, cache, tokens[:n]), 1) for n in [1, *options.rows]},
        "a draft step": (partial(draft_steps, draft, filled_cache(draft, context), tokens), DRAFT_STEPS),
        "with the whole int8 head": (
            partial(draft_steps, full_head, filled_cache(draft, context), tokens),
            DRAFT_STEPS,
        ),
        "prefill, a token": (partial(score, model, cache, tokens, every_row=False), PREFILL_ROWS),
    }
    # The cases take turns, so that drift hits them alike, and in a changing order, as each warms the next one's way.
    shuffler = random.Random(0)
    orders = [shuffler.sample(list(cases.items()), len(cases)) for _ in range(options.repeats)]
    rounds = [{name: seconds(work) / count for name, (work, count) in order} for order in orders]
    print(f"{backend.runtime.instruction_set}, {threads} threads, {model.weight_bytes / 1e6:.0f} MB of weights")
    for name in cases:
        median = statistics.median(times[name] for times in rounds)
        low, middle, high = statistics.quantiles(times[name] / times["scoring 1"] for times in rounds)
        print(f"{name:25} {median * 1e3:7.2f} ms  {middle:.3f}x scoring 1 (quartiles {low:.3f}-{high:.3f})")


if __name__ == "__main__":
    main()
