"""Time a draft head's step beside its target's passes, and predict the speed-up from a published acceptance.

The weights may be random, since no guess needs to be right. A step includes its sampling and all of the drafter's work.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import closing
from typing import Any

from benchmarks.command import cleaning_up
from foredraft.bench.contenders import Contenders
from foredraft.bench.hardware import processor_name
from foredraft.engine.session import Session

LENGTHS, ROUNDS = range(1, 6), 5
OPTIONS: dict[str, Any] = {"max_tokens": 100, "temperature": 0.7, "top_p": 0.95, "top_k": 20, "ignore_eos": True}


def rounds(session: Session, length: int) -> list[tuple[float, float]]:
    """The seconds of drafting and of the whole round, for each that drafts `length` tokens."""
    drafter, drafting, found = session.engine.drafter, [0.0], []
    propose = type(drafter).propose

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        drafts = propose(drafter, *arguments)
        drafting.append(time.perf_counter() - start)
        return drafts

    drafter.propose = timed  # type: ignore[method-assign, assignment]
    with closing(session.stream(__doc__ * 2, lookahead=length, **OPTIONS)) as stream:
        next(stream)
        for _ in range(ROUNDS):
            start = time.perf_counter()
            next(stream)
            found.append((drafting[-1], time.perf_counter() - start))
    return found


def measure(flags: argparse.Namespace) -> None:
    with closing(Contenders(flags.model)) as shared:
        plain, drafted = shared.session(draft="none"), shared.session(draft=flags.draft)
        times = defaultdict(list)
        for _ in range(flags.repeats):  # the lengths take turns, so that drift hits them alike
            for length in (0, *LENGTHS):
                times[length] += rounds(drafted if length else plain, length)
        print(f"{processor_name()}, {shared.instruction_set}, {shared.threads} threads.")
    whole = {length: statistics.median(seconds for _, seconds in each) for length, each in times.items()}
    step = statistics.median(drafting / length for length in LENGTHS for drafting, _ in times[length])
    print(f"A plain token takes {whole[0] * 1e3:.1f} ms, and a step {step * 1e3:.2f} ms: {step / whole[0]:.3f} of it.")
    print("A round of 1, 2, ... guesses:", ", ".join(f"{whole[length] * 1e3:.0f}" for length in LENGTHS), "ms.")
    for published in flags.tokens_a_round:
        chance = 1 - 1 / published  # what an endless chain would need to give as many
        gain, length = max((sum(chance**n for n in range(k + 1)) * whole[0] / whole[k], k) for k in LENGTHS)
        print(f"Predicted from {published} tokens a round: {gain:.2f}x, with {length} guesses.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.heads", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft", help="mtp, or a head")
    parser.add_argument("--tokens-a-round", type=float, nargs="+", default=[5.3, 4.3, 2.7])
    parser.add_argument("--repeats", type=int, default=2)
    with cleaning_up():
        measure(parser.parse_args())


if __name__ == "__main__":
    main()
