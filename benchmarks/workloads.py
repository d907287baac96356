"""The four workloads, as requests. The public sets are read from a folder that the user gives; the edits are ours."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.command import TARGET, positive
from foredraft import ForedraftError
from foredraft.bench.workloads import read_workloads
from foredraft.machine import default_threads

NAMES = ("code", "summary", "chat", "edit")

_PUBLIC_SETS = {"code": "humaneval.jsonl", "summary": "xsum.jsonl", "chat": "spec_bench.jsonl"}
_REPORTED = 8


@dataclass(frozen=True)
class Request:
    """The prompt is token ids, so that every engine reads the same ones, whatever its own chat template would do."""

    prompt: list[int]
    seed: int
    max_tokens: int
    temperature: float
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help=f"a folder with {', '.join(_PUBLIC_SETS.values())}")
    add("--model", default=TARGET)
    add("--weights", choices=["original", "int8", "int4"], default="original")
    add("--threads", type=positive, default=default_threads(), help="for every engine")
    add("--max-tokens", type=positive, help="the longest reply (default: 128, or 256 for edit)")
    add("--no-think", action="store_true", help="ask a reasoning model to answer at once")
    add("--no-stops", action="store_true", help="drop the stop strings, for a model that writes one at once")
    add("--tuning", action="store_true", help=f"leave out the {_REPORTED} prompts of the published figures")


def requests_for(name: str, count: int, tokenize: Any, flags: argparse.Namespace) -> list[Request]:
    """`count` of a workload's prompts, at a fixed stride. `tokenize` is `LLM.tokenize`, or like it."""
    prompts, options = _edits() if name == "edit" else _public_set(flags.data / _PUBLIC_SETS[name])
    if flags.tuning:
        reported = _at_a_stride(prompts, _REPORTED)
        prompts = [prompt for prompt in prompts if prompt not in reported]
    if count > len(prompts):
        raise ForedraftError(f"{name} has only {len(prompts)} prompts, not {count}; ask for fewer")
    options = options | {"max_tokens": flags.max_tokens or options["max_tokens"]}
    if flags.no_stops:
        options["stop"] = ()
    template = {"enable_thinking": False} if flags.no_think else None
    return [
        Request(tokenize(prompt, chat_template_kwargs=template), seed, **options)
        for seed, prompt in enumerate(_at_a_stride(prompts, count))
    ]


def _at_a_stride(prompts: list[Any], count: int) -> list[Any]:
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _public_set(path: Path) -> tuple[list[Any], dict[str, Any]]:
    workload = next(each for each in read_workloads(path) if each.task != "xsum-nucleus")
    return [case.prompt for case in workload.cases], workload.options


def _edits() -> tuple[list[Any], dict[str, Any]]:
    edits = [edit.split("\n", 1) for edit in Path(__file__).with_name("edits.txt").read_text().split("=== ")[1:]]
    turns = [f"```\n{file}```\n\n{change} Reply with the whole file and nothing else." for change, file in edits]
    return [[{"role": "user", "content": turn}] for turn in turns], {"temperature": 0, "max_tokens": 256}
