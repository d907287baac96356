"""Contenders taking turns on a prompt, with a journal from which a run carries on."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypeAlias

from benchmarks.peers.engine import Engine, Mode, Request, Run, Setting, decoding
from foredraft.bench.trials import in_turn
from foredraft.files.journal import Journal, fingerprint

Measure: TypeAlias = Callable[[Run], tuple[float, int]]

_WARM_UP_TOKENS = 6
_PLAIN_TOKENS = 16
"""A plain step's time does not depend on the text, so the start of a reply is enough."""


@dataclass(frozen=True)
class Contender:
    engine: Engine
    weights: str
    mode: Mode
    setting: Setting


@dataclass(frozen=True)
class Prompts:
    workload: str
    requests: list[Request]

    @property
    def greedy(self) -> bool:
        return self.requests[0].temperature == 0


class Turns:
    """The journal holds whole turns only, so that no ratio joins times from before and after an interruption."""

    def __init__(self, journal: Journal, warm_up_prompt: list[int]) -> None:
        self._journal = journal
        self._warm_up_prompt = warm_up_prompt
        self._done = {entry["key"]: [Run(**run) for run in entry["runs"]] for entry in journal.entries}

    def take(self, contenders: Sequence[Contender], prompts: Prompts, turn: int) -> list[Run]:
        """Each contender's run on one prompt."""
        request, place = prompts.requests[turn], f"{prompts.workload} {turn + 1}/{len(prompts.requests)}"
        lineup = [[each.engine.name, each.weights, each.mode, each.setting] for each in contenders]
        key = fingerprint([asdict(request), lineup])
        if key in self._done:
            print(f"{place}: from {self._journal.path}", file=sys.stderr)
            return self._done[key]
        order = in_turn(range(len(contenders)), turn)
        by_index = {index: self._run(contenders[index], request, place) for index in order}
        runs = [by_index[index] for index in range(len(contenders))]
        self._journal.append({"key": key, "place": place, "lineup": lineup, "runs": [asdict(run) for run in runs]})
        return runs

    def _run(self, contender: Contender, request: Request, place: str) -> Run:
        limit = {"prefill": 1, "plain": 1 + _PLAIN_TOKENS}.get(contender.mode, request.max_tokens)
        request = replace(request, max_tokens=min(limit, request.max_tokens))
        warm_up = replace(request, prompt=self._warm_up_prompt, max_tokens=_WARM_UP_TOKENS, stop=())
        run = contender.engine.run(contender.weights, contender.setting, request, warm_up)
        who = f"{contender.engine.name} {contender.weights} {contender.mode} {described(contender.setting)}".strip()
        rest = f", then {run.decode_tokens} at {1e3 * per_token([run], decoding):.1f} ms" if run.decode_tokens else ""
        print(f"{place}: {who}: first token in {run.first_token_seconds:.2f} s{rest}", file=sys.stderr)
        return run


def per_token(runs: Iterable[Run], measure: Measure) -> float:
    """Seconds over tokens, each summed over the runs. Infinite if there are no tokens."""
    seconds, tokens = map(sum, zip(*map(measure, runs), strict=True))
    return seconds / tokens if tokens else math.inf


def described(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())
