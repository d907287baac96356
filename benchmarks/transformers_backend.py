"""Foredraft's transformers backend against that library's own `generate`, plain and assisted.

All the contenders run in one process on the same loaded weights, and take turns prompt by prompt.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from workloads import DRAFT, NAMES, REPORTED, TARGET, load_workload

from foredraft import LLM, ForedraftError
from foredraft.bench.intervals import Estimate, speedup
from foredraft.bench.tables import interval
from foredraft.bench.trials import in_turn
from foredraft.files.journal import Journal

CONTENDERS = {
    "plain": "generate",
    "assisted": "generate with assistant_model",
    "ours": "Foredraft with the assistant's own weights, and lookup",
    "ours-default": "Foredraft with the draft where it would load it itself (native int8 on a CPU), and lookup",
    "ours-plain": "Foredraft with no draft",
}
BASELINES = ("plain", "assisted")
PLAIN = ("plain", "ours-plain")
PLAIN_TOKENS = 1 + 16
"""A plain step's time does not depend on the text, so the start of a reply is enough."""


@dataclass(frozen=True)
class Run:
    tokens: list[int]
    seconds: float
    decoded: int
    """The tokens after the first output."""
    decode_seconds: float


class Stopwatch:
    """Notes when each round's tokens arrive. It is also a streamer for `generate`."""

    def __init__(self, skip: int = 0) -> None:
        self._start, self._skip = time.perf_counter(), skip
        self._rounds: list[tuple[float, list[int]]] = []

    def put(self, tokens: Any) -> None:
        self._rounds.append((time.perf_counter(), np.ravel(tokens).tolist()))

    def end(self) -> Run:
        times, rounds = zip(*self._rounds[self._skip :], strict=True)
        tokens = [token for new in rounds for token in new]
        return Run(tokens, times[-1] - self._start, len(tokens) - len(rounds[0]), times[-1] - times[0])


def run_ours(llm: LLM, prompt: list[int], seed: int, options: dict[str, Any]) -> Run:
    neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    watch = Stopwatch()
    for delta in llm.stream(prompt, seed=seed, use_cache=False, **neutral | options):
        watch.put(delta.token_ids)
    return watch.end()


def run_theirs(model: Any, assistant: Any, prompt: list[int], seed: int, options: dict[str, Any]) -> Run:
    sampling: dict[str, Any] = {"do_sample": False}
    if temperature := options.get("temperature", 1.0):
        sampling = {"do_sample": True, "temperature": temperature, "top_p": options.get("top_p", 1.0), "top_k": 0}
    torch.manual_seed(seed)
    ids = torch.tensor([prompt], device=model.device)
    watch = Stopwatch(skip=1)  # the prompt is streamed too
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        assistant_model=assistant,
        max_new_tokens=options["max_tokens"],
        repetition_penalty=1.0,
        streamer=watch,
        **sampling,
    )
    return watch.end()


def load(options: argparse.Namespace) -> tuple[dict[str, Callable[..., Run]], Callable[[Any], list[int]]]:
    """The contenders, and a function from a prompt to its tokens."""
    target, draft = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype).to(options.device)
        for name in (options.target, options.draft)
    )
    ours = partial(LLM, target, tokenizer=transformers.AutoTokenizer.from_pretrained(options.target))
    drafts = {"ours": [draft, "lookup"], "ours-default": [options.draft, "lookup"]}
    llms = {"ours-plain": ours(draft="none")} | {
        name: ours(draft=choice, dtype=options.dtype, compile_draft=options.compile_draft)
        for name, choice in drafts.items()
        if name in options.contenders
    }
    contenders = {name: partial(run_ours, llm) for name, llm in llms.items()}
    contenders |= {"plain": partial(run_theirs, target, None), "assisted": partial(run_theirs, target, draft)}
    return {name: contenders[name] for name in (*BASELINES, *options.contenders)}, llms["ours-plain"].tokenize


def decoding(runs: list[Run]) -> list[tuple[float, int]]:
    return [(run.decode_seconds, run.decoded) for run in runs]


def end_to_end(runs: list[Run]) -> list[tuple[float, int]]:
    return [(run.seconds, len(run.tokens)) for run in runs]


def same_tokens(runs: dict[str, list[Run]], first: str, second: str) -> str:
    compared = slice(PLAIN_TOKENS if first in PLAIN or second in PLAIN else None)
    same = sum(a.tokens[compared] == b.tokens[compared] for a, b in zip(runs[first], runs[second], strict=True))
    return f"{same} of {len(runs[first])}"


def report(results: dict[str, dict[str, list[Run]]], greedy: set[str]) -> None:
    print(
        "| Workload | Contender | ms a token | Decoding, to plain | to assisted | End to end, to assisted "
        "| Same start as plain | Same tokens as assisted |\n|---|---|---|---|---|---|---|---|"
    )
    estimates: dict[str, list[list[Estimate | None]]] = {}
    for workload, runs in results.items():
        for name, mine in runs.items():
            row = [speedup(decoding(runs[baseline]), decoding(mine)) for baseline in BASELINES]
            row.append(None if name in PLAIN else speedup(end_to_end(runs["assisted"]), end_to_end(mine)))
            estimates.setdefault(name, []).append(row)
            ms = 1e3 * sum(run.decode_seconds for run in mine) / max(sum(run.decoded for run in mine), 1)
            same = [same_tokens(runs, baseline, name) if workload in greedy else "" for baseline in BASELINES]
            print("|", " | ".join([workload, name, f"{ms:.1f}", *map(interval, row), *same]), "|")
    for name, rows in estimates.items():
        means = (
            Estimate(statistics.geometric_mean(each.value for each in column)) if all(column) else None
            for column in zip(*rows, strict=True)
        )
        print("| geometric mean |", " | ".join([name, "", *map(interval, means), "", ""]), "|")
    print(f"\nBrackets hold 95% intervals. Contenders with no draft stop after {PLAIN_TOKENS} tokens.")


def open_journal(options: argparse.Namespace) -> Journal:
    names = ("target", "draft", "device", "dtype", "compile_draft", "max_tokens")
    try:
        return Journal(options.journal, "transformers backend", {name: getattr(options, name) for name in names})
    except ForedraftError as error:
        raise SystemExit(f"error: {error}") from None


def main() -> None:
    epilog = "; ".join(f"{name}: {what}" for name, what in CONTENDERS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("data", type=Path, help="a folder with humaneval.jsonl, xsum.jsonl and spec_bench.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    ours = [name for name in CONTENDERS if name not in BASELINES]
    parser.add_argument("--contenders", nargs="+", choices=ours, default=["ours"], help="beside plain and assisted")
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--compile-draft", action="store_true")
    parser.add_argument("--prompts", type=int, default=REPORTED, choices=range(1, REPORTED + 1), help="a workload")
    parser.add_argument("--max-tokens", type=int, help="instead of the workload's")
    parser.add_argument("--journal", type=Path, help="records each turn, so that the same command carries on from it")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no turn after this long")
    options = parser.parse_args()

    journal = open_journal(options) if options.journal else None
    transformers.logging.set_verbosity_error()
    start = time.perf_counter()
    contenders, tokenize = load(options)
    for contender in contenders.values():
        contender(tokenize("Warm up the threads and the memory."), 0, {"temperature": 0, "max_tokens": 4})
    done = {tuple(entry["turn"]): Run(**entry["run"]) for entry in (journal.entries if journal else [])}

    results: dict[str, dict[str, list[Run]]] = {}
    greedy = set()
    for workload in (load_workload(name, options.data) for name in options.workloads):
        # `generate` would pay more than we do for stop strings, so neither side has any.
        sampling = {name: value for name, value in workload.options.items() if name != "stop"}
        sampling["max_tokens"] = options.max_tokens or sampling["max_tokens"]
        short = sampling | {"max_tokens": min(sampling["max_tokens"], PLAIN_TOKENS)}
        greedy |= {workload.name} if sampling.get("temperature") == 0 else set()
        runs = results[workload.name] = {name: [] for name in contenders}
        for index in (number * REPORTED // options.prompts for number in range(options.prompts)):
            for name in in_turn(list(contenders), len(runs["plain"])):
                if (turn := (workload.name, index, name)) not in done:
                    if time.perf_counter() - start > options.seconds:
                        raise SystemExit(f"Out of time with {len(done)} turns done. Run it again to carry on.")
                    prompt = tokenize(workload.prompts[index])
                    done[turn] = contenders[name](prompt, index, short if name in PLAIN else sampling)
                    if journal:
                        journal.append({"turn": turn, "run": asdict(done[turn])})
                runs[name].append(done[turn])
    print(f"{options.target} on {options.device} in {options.dtype}, {torch.get_num_threads()} threads,", end=" ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    report(results, greedy)


if __name__ == "__main__":
    main()
