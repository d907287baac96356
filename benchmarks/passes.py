"""Time single passes against the rows scored, beside a bare read of as many bytes as the weights, and a draft step."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from benchmarks.command import DRAFT, TARGET, cleaning_up
from foredraft.backends.cpu import CpuBackend
from foredraft.bench.hardware import processor_name
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Cache, Feed, Model
from foredraft.sampling import LogitsPipeline, Noise, SamplingParams, perturbed

PREFILL_ROWS = 120
DRAFT_STEPS = 4


def score(model: Model, cache: Cache, tokens: list[int], *, keep: bool = False) -> np.ndarray:
    """One pass. Unless it is to `keep` the rows, it leaves the cache as it was."""
    rows = range(len(tokens))
    (logits,) = model.forward([Feed(cache, (), tokens, [row - 1 for row in rows], rows)])
    cache.commit(rows if keep else ())
    return logits


def prefill(model: Model, cache: Cache, tokens: list[int]) -> None:
    with closing(cache.fork(cache.length)) as fork:
        model.forward([Feed(fork, tokens, want=[len(tokens) - 1])])


def draft_steps(model: Model, cache: Cache, tokens: list[int]) -> None:
    pipeline = LogitsPipeline(SamplingParams(temperature=0.7, top_p=0.9), [], frozenset(), model.vocab_size)
    for depth in range(DRAFT_STEPS):
        logits = score(model, cache, tokens[:1])[0]
        perturbed(pipeline.distribution(logits), Noise(0).at(0), depth, 4)


def prompted(model: Model, name: str, context: int) -> tuple[Model, Cache, list[int]]:
    """The model, a cache that holds `context` tokens of text, and the tokens that follow them."""
    text = open_checkpoint(name).tokenizer().encode(__doc__) * (context + PREFILL_ROWS)
    cache = model.new_cache()
    for start in range(0, context, PREFILL_ROWS):
        model.forward([Feed(cache, text[start : min(start + PREFILL_ROWS, context)])])
    return model, cache, text[context : context + PREFILL_ROWS]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(flags: argparse.Namespace) -> None:
    backend = CpuBackend()
    target = backend.load(open_checkpoint(flags.model), flags.weights, float32=flags.float32)
    draft = backend.load(open_checkpoint(flags.draft), flags.draft_weights, draft=True)
    _, cache, tokens = prompted(target, flags.model, flags.context)
    threads = backend.runtime.threads
    pool, shares = ThreadPoolExecutor(threads), np.array_split(np.ones(target.weight_bytes // 4, np.uint32), threads)

    def scoring(rows: int) -> Callable[[], object]:
        # A recurrent state takes kept rows in during its cache's next pass, so each case has a cache of its own.
        return partial(score, target, cache.fork(cache.length), tokens[:rows], keep=flags.commit)

    cases: dict[str, tuple[Callable[[], object], int]] = {
        "reading the weights": (lambda: list(pool.map(np.max, shares)), 1),
        **{f"scoring {n}": (scoring(n), 1) for n in [1, *flags.rows]},
        "a draft step": (partial(draft_steps, *prompted(draft, flags.draft, flags.context)), DRAFT_STEPS),
        "prefill, a token": (partial(prefill, target, cache, tokens), PREFILL_ROWS),
    }
    # The cases take turns, so that drift hits them alike, and in a changing order, as each warms the next one's way.
    shuffler = random.Random(0)
    orders = [shuffler.sample(list(cases.items()), len(cases)) for _ in range(flags.repeats)]
    rounds = [{name: seconds(work) / count for name, (work, count) in order} for order in orders]
    hardware = f"{processor_name()}, {backend.runtime.instruction_set}, {threads} threads"
    print(f"{hardware}. A pass reads {target.weight_bytes / 1e6:.0f} MB of weights.")
    for name in cases:
        median = statistics.median(times[name] for times in rounds)
        low, middle, high = statistics.quantiles(times[name] / times["scoring 1"] for times in rounds)
        print(f"{name:25} {median * 1e3:7.2f} ms  {middle:.3f}x scoring 1 (quartiles {low:.3f}-{high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.passes", description=__doc__)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--weights", default="original")
    parser.add_argument("--draft", default=DRAFT, help="for the model's own copy, its name again")
    parser.add_argument("--draft-weights", default="int8")
    parser.add_argument("--float32", action="store_true", help="as with dtype float32")
    parser.add_argument("--commit", action="store_true", help="keep the rows that are scored, as if all were accepted")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[3, 5, 8, 12, 20])
    parser.add_argument("--repeats", type=int, default=11, help="at least 2")
    with cleaning_up():
        measure(parser.parse_args())


if __name__ == "__main__":
    main()
