"""Speed-ups over plain decoding. The contenders take turns prompt by prompt, since a machine's speed drifts."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from workloads import DRAFT, NAMES, TARGET, Workload, load_workload, other_prompts

from foredraft import LLM, Result
from foredraft.bench.contenders import Contenders
from foredraft.bench.trials import in_turn
from foredraft.checkpoint import open_checkpoint

# The best fixed lookahead for each workload's tuning prompts, by replay.py with Ice Lake's pass times.
BEST_LOOKAHEAD = {"humaneval": 8, "xsum-greedy": 6, "xsum-nucleus": 6, "chat": 6, "edit": 16}
_TOKENS_A_TURN = 170
"""A little under the mean for a `chat` question and its answer."""

SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"draft": DRAFT, "lookahead": 4, "verifier": "rejection"},
    "best-fixed": {},
    "block": {"verifier": "block"},
    "no-second-model": {"draft": ["self", "lookup"]},
    "random-draft": {},
    "target-as-draft": {"draft": TARGET, "draft_weights": "original"},
}


@cache
def random_draft() -> tempfile.TemporaryDirectory[str]:
    """A folder with the usual draft, its weights shuffled within each tensor."""
    checkpoint, folder = open_checkpoint(DRAFT), tempfile.TemporaryDirectory()
    checkpoint.weights().close()
    shutil.copytree(checkpoint.folder, folder.name, dirs_exist_ok=True)
    file = np.memmap(Path(folder.name) / "model.safetensors", np.uint8)
    start = 8 + int(file[:8].view("<u8")[0])
    random = np.random.default_rng(0)
    for name, tensor in json.loads(file[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = tensor["data_offsets"]
            random.shuffle(np.asarray(file[start + first : start + last]).view(np.uint16))
    file.flush()
    return folder


@dataclass(frozen=True)
class Run:
    result: Result
    decoded: int
    """The tokens after the first output."""
    decode_seconds: float
    seconds: float


def run(llm: LLM, prompt: Any, **options: Any) -> Run:
    start = time.perf_counter()
    stream = llm.stream(prompt, **{"use_cache": False} | options)
    times, deltas = zip(*((time.perf_counter(), delta) for delta in stream), strict=True)
    result = deltas[-1].result
    assert result is not None
    return Run(result, len(result.token_ids) - len(deltas[0].token_ids), times[-1] - times[0], times[-1] - start)


def after_a_conversation(workload: Workload, llm: LLM, questions: list[Any], tokens: int) -> Workload:
    """The workload as the next turn of a chat that is about `tokens` long, in which the model answered `questions`.

    Each contender reads that chat once and keeps it, which changes only its time to the first token.
    """
    history: list[Any] = []
    asked = questions[:: max(len(questions) * _TOKENS_A_TURN // tokens, 1)]
    for question, reply in zip(asked, llm.generate_batch(asked, seed=0, **workload.options), strict=True):
        history += [*question, {"role": "assistant", "content": reply.text}]
        if len(llm.tokenize(history)) >= tokens:
            break
    print(f"The earlier turns hold {len(llm.tokenize(history))} tokens.\n", file=sys.stderr)
    prompts = [history + prompt for prompt in workload.prompts]
    return Workload(workload.name, prompts, workload.options | {"use_cache": True})


def compare(workload: Workload, llms: dict[str, LLM], overrides: dict[str, Any]) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in llms}
    for seed, prompt in enumerate(workload.prompts):
        names = list(llms)
        for name in in_turn(names, seed):
            lookahead = BEST_LOOKAHEAD[workload.name] if name == "best-fixed" else None
            runs[name].append(run(llms[name], prompt, seed=seed, lookahead=lookahead, **workload.options | overrides))
        for name in names:
            same = runs[name][-1].result.token_ids == runs["plain"][-1].result.token_ids
            assert same or "verifier" in SETTINGS[name], f"{name} changed the text of prompt {seed}"
    return runs


def ratio(slow: list[Run], fast: list[Run], *, end_to_end: bool = False) -> str:
    """Of the times per token, with a 95% bootstrap interval over the prompts."""

    def per_token(runs: list[Run], picks: Any) -> Any:
        seconds = np.array([run.seconds if end_to_end else run.decode_seconds for run in runs])
        tokens = np.array([run.result.stats.new_tokens if end_to_end else run.decoded for run in runs])
        return seconds[picks].sum(-1) / tokens[picks].sum(-1)

    everything, resamples = np.arange(len(slow)), np.random.default_rng(0).integers(len(slow), size=(2000, len(slow)))
    low, high = np.percentile(per_token(slow, resamples) / per_token(fast, resamples), [2.5, 97.5])
    return f"{per_token(slow, everything) / per_token(fast, everything):.2f}x ({low:.2f}-{high:.2f})"


def report(workload: str, runs: dict[str, list[Run]]) -> None:
    for name, mine in runs.items():
        stats = [run.result.stats for run in mine]
        cells = [
            workload,
            name,
            f"{1e3 * sum(run.decode_seconds for run in mine) / sum(run.decoded for run in mine):.1f}",
            ratio(runs["plain"], mine),
            ratio(runs["plain"], mine, end_to_end=True),
            f"{sum(s.new_tokens for s in stats) / sum(s.target_calls for s in stats):.2f}",
            f"{np.mean([s.prefill_seconds for s in stats]):.2f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with humaneval.jsonl, xsum.jsonl and spec_bench.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["default", "paper", "best-fixed"])
    parser.add_argument("--temperature", type=float, help="instead of the workload's")
    parser.add_argument(
        "--context", type=int, help="tokens of earlier turns before each prompt; needs --workloads chat"
    )
    options = parser.parse_args()
    if options.context and options.workloads != ["chat"]:
        parser.error("--context needs --workloads chat")

    contenders = Contenders(TARGET)
    llms = {"plain": contenders.session(draft="none", lookahead=0)}
    for name in options.settings:
        llms[name] = contenders.session(**{"draft": random_draft().name} if name == "random-draft" else SETTINGS[name])
    run(llms["plain"], "Warm up the threads and the memory.", max_tokens=8)

    print("| Workload | Setting | ms a token | Decoding | End to end | Tokens a pass | First token, s |")
    print("|---|---|---|---|---|---|---|")
    overrides = {} if options.temperature is None else {"temperature": options.temperature}
    for name in options.workloads:
        workload = load_workload(name, options.data)
        if options.context:
            workload = after_a_conversation(workload, llms["plain"], other_prompts(name, options.data), options.context)
        runs = compare(workload, llms, overrides)
        report(name, runs)
        if {"default", "best-fixed"} <= runs.keys():
            print(f"{name}: default against best-fixed, {ratio(runs['best-fixed'], runs['default'])}", flush=True)


if __name__ == "__main__":
    main()
