"""What a run found. These classes, field for field, are the JSON format that docs/bench.md describes."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foredraft.bench.config import Experiment
from foredraft.bench.hardware import Hardware
from foredraft.bench.intervals import Estimate, speedup
from foredraft.bench.passes import CostCurve, predicted_speedup
from foredraft.bench.trials import Trial
from foredraft.bench.workloads import Workload

FORMAT = "foredraft-bench"
VERSION = 1


@dataclass(frozen=True)
class Contender:
    """A draft at a lookahead. The first of a run is plain decoding."""

    name: str
    draft: str
    lookahead: int | str


@dataclass(frozen=True)
class Turn:
    """Every contender on one prompt, run back to back."""

    workload: str
    case: int
    """The prompt's index in the workload, which is also its seed."""
    trials: dict[str, Trial]


@dataclass(frozen=True)
class Row:
    """One contender on one workload, or on all of them if `workload` is None. What was not measured is None."""

    workload: str | None
    contender: str
    prompts: int
    tokens: int
    same_as_plain: int
    seconds_per_token: float | None
    seconds_per_token_deviation: float | None
    speedup: Estimate | None
    end_to_end_speedup: Estimate | None
    predicted_speedup: float | None
    acceptance: float | None
    tokens_per_call: float | None
    seconds_per_call: float | None
    first_token_seconds: float
    quality: Estimate | None


@dataclass(frozen=True)
class Results:
    foredraft: str
    created: str
    experiment: Experiment
    model: str
    arguments: dict[str, Any]
    chat_template: bool
    hardware: Hardware
    contenders: list[Contender]
    rows: list[Row]
    pass_costs: list[CostCurve]
    workloads: list[Workload]
    turns: list[Turn]

    def rows_of(self, workload: str | None) -> list[Row]:
        """A workload's rows, in the order of the contenders."""
        return [row for row in self.rows if row.workload == workload]


def summarise(
    workload: str | None,
    contender: str,
    trials: Sequence[Trial],
    plain: Sequence[Trial],
    costs: Sequence[CostCurve],
    quality: Estimate | None = None,
) -> Row:
    """One contender's row of results. `trials` and `plain` are on the same prompts, in the same order."""
    seconds = sum(trial.decode_seconds for trial in trials)
    decoded = sum(trial.decode_tokens for trial in trials)
    calls = sum(trial.decode_calls for trial in trials)
    accepted = sum(trial.accepted for trial in trials)
    paces = [trial.decode_seconds / trial.decode_tokens for trial in trials if trial.decode_tokens]
    return Row(
        workload=workload,
        contender=contender,
        prompts=len(trials),
        tokens=sum(len(trial.token_ids) for trial in trials),
        same_as_plain=sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(trials, plain, strict=True)),
        seconds_per_token=_share(seconds, decoded),
        seconds_per_token_deviation=statistics.stdev(paces) if len(paces) > 1 else None,
        speedup=speedup([trial.decoding for trial in plain], [trial.decoding for trial in trials]),
        end_to_end_speedup=speedup([trial.end_to_end for trial in plain], [trial.end_to_end for trial in trials]),
        predicted_speedup=predicted_speedup(costs, [trial.passes for trial in trials], decoded),
        acceptance=_share(accepted, accepted + sum(trial.corrected for trial in trials)),
        tokens_per_call=_share(decoded, calls),
        seconds_per_call=_share(seconds, calls),
        first_token_seconds=statistics.fmean(trial.first_token_seconds for trial in trials),
        quality=quality,
    )


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
