"""The configuration of a benchmark run, built from its flags and checked before any model is loaded."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from foredraft.bench import paper
from foredraft.bench.quality import require_rouge
from foredraft.bench.workloads import ALL, MAX_TOKENS, Workload, built_in_workloads, read_workloads
from foredraft.errors import RequestError
from foredraft.loading import Settings
from foredraft.sampling import SamplingParams

Experiment: TypeAlias = Literal["speedup", "table1", "figure1"]

_PROMPTS: dict[Experiment, int] = {"speedup": 8, "table1": 32, "figure1": 8}


@dataclass(frozen=True)
class BenchConfig:
    experiment: Experiment
    model: str
    arguments: dict[str, Any]
    """The other arguments of `LLM`. `draft` is a list, and each of its items is measured alone."""
    workloads: list[Workload]
    raw: bool
    run_code: bool


def make_config(
    model: str,
    arguments: Mapping[str, Any],
    files: Sequence[Path] = (),
    *,
    experiment: Experiment = "speedup",
    limit: int | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    raw: bool = False,
    run_code: bool = False,
) -> BenchConfig:
    settings = _checked(Settings(**arguments), experiment)
    if experiment != "speedup" and temperature is not None:
        raise RequestError("--paper samples as the paper does; drop --temperature")
    if experiment == "table1" and not files:
        raise RequestError("--paper table1 needs XSum or HumanEval, which do not come with Foredraft; name their files")
    overrides = {"max_tokens": max_tokens, "temperature": temperature}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    SamplingParams.resolve(overrides, {}, vocab_size=1)

    workloads = [each for path in dict.fromkeys(files) for each in read_workloads(path)] or built_in_workloads()
    if experiment == "figure1" or temperature is not None:  # one way of sampling XSum is enough
        workloads = [each for each in workloads if each.task != "xsum-greedy"]
    if experiment == "figure1":
        workloads = [_at_fixed_length(each, max_tokens or MAX_TOKENS) for each in workloads]
    workloads = [
        dataclasses.replace(each.picked(limit or _PROMPTS[experiment]), name=name, options=each.options | overrides)
        for each, name in zip(workloads, _distinct_names(workloads), strict=True)
    ]
    if run_code and not (experiment == "table1" and any(each.task == "humaneval" for each in workloads)):
        raise RequestError("--run-generated-code is for --paper table1 on a HumanEval file; add those or drop it")
    if experiment == "table1":
        _check_table(workloads, run_code)
    return BenchConfig(experiment, model, dataclasses.asdict(settings), workloads, raw, run_code)


def _checked(settings: Settings, experiment: Experiment) -> Settings:
    settings = dataclasses.replace(settings, draft=list(dict.fromkeys(settings.drafts)))
    if "none" in settings.drafts or settings.lookahead == 0:
        raise RequestError("plain decoding is always measured; give a draft and a lookahead to compare it with")
    if experiment == "speedup":
        return settings
    if settings.lookahead != "auto":
        raise RequestError("--paper sets the lookahead itself; drop --lookahead")
    if len(settings.drafts) > 1:
        raise RequestError("--paper measures one draft; give -d once")
    return dataclasses.replace(settings, verifier="rejection" if settings.verifier == "auto" else settings.verifier)


def _at_fixed_length(workload: Workload, tokens: int) -> Workload:
    """The workload with replies of exactly `tokens`. The end token is banned, since text past it is easy to guess."""
    options = {name: value for name, value in workload.options.items() if name != "stop"}
    return dataclasses.replace(workload, options=options | {"max_tokens": tokens, "min_tokens": tokens})


def _distinct_names(workloads: Sequence[Workload]) -> list[str]:
    names: list[str] = []
    for workload in workloads:
        name, copies = workload.name, 1
        while name in names or name == ALL:
            copies += 1
            name = f"{workload.name} ({copies})"
        names.append(name)
    return names


def _check_table(workloads: Sequence[Workload], run_code: bool) -> None:
    for workload in workloads:
        if workload.task not in paper.TABLE_1:
            raise RequestError(f"--paper table1 takes XSum and HumanEval files only, not {workload.name}; give those")
        is_code = workload.task == "humaneval"
        if is_code and not run_code:
            continue
        for case in workload.cases:
            if case.reference is None:
                field = "test" if is_code else "summary"
                raise RequestError(f'{workload.place_of(case)}: it has no "{field}" to judge the reply by; add it')
        if not is_code:
            require_rouge()
