"""`foredraft bench`."""

import dataclasses
import functools
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli import values
from foredraft.cli.flags import ModelFlags
from foredraft.cli.meter import Meter
from foredraft.cli.process import interruptible
from foredraft.cli.terminal import Output, note

_option = functools.partial(typer.Option, rich_help_panel="Benchmark")

_FILES = "Text, JSON Lines, HumanEval, XSum or Spec-Bench. Without any, a small built-in set."
_RUN_CODE = "Run HumanEval's tests on the model's code. Time and memory are limited, but this is no security sandbox."
_OUTPUT = "Where results.json, report.html and its plots go. A run that was cut short resumes from there."


class Paper(str, Enum):
    table1 = "table1"
    figure1 = "figure1"


def bench(
    *,
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE", help=_FILES)] = None,
    output: Annotated[
        Path | None, _option("--output", "-o", metavar="FOLDER", help=_OUTPUT, show_default="a new folder")
    ] = None,
    paper: Annotated[Paper | None, _option(help="Run one of the paper's experiments.")] = None,
    limit: Annotated[
        int | None,
        _option(metavar="N", min=1, help="Prompts a workload, at a fixed stride.", show_default="8; table1: 32"),
    ] = None,
    max_tokens: Annotated[
        int | None, _option(metavar="N", min=2, help="The longest reply.", show_default="128; built in: 80")
    ] = None,
    temperature: Annotated[float | None, _option(metavar="T", help="Instead of each workload's. 0 is greedy.")] = None,
    raw: Annotated[bool, _option("--raw", help="Continue each prompt as it is, with no chat template.")] = False,
    run_generated_code: Annotated[bool, _option("--run-generated-code", help=_RUN_CODE)] = False,
    model: ModelFlags,
) -> None:
    """Measure speculative against plain decoding. Repeat -d to rank drafts."""
    from foredraft.bench.config import Experiment, make_config
    from foredraft.bench.folder import OutputFolder  # numpy and the kernels would slow --help down
    from foredraft.bench.runner import loaded
    from foredraft.bench.tables import results_table

    arguments = dataclasses.asdict(model)
    arguments.update(draft=model.draft or ["auto"], lookahead=values.lookahead(model.lookahead))
    experiment: Experiment = "speedup" if paper is None else paper.value
    config = make_config(
        arguments.pop("model"),
        arguments,
        files or (),
        experiment=experiment,
        limit=limit,
        max_tokens=max_tokens,
        temperature=temperature,
        raw=raw,
        run_code=run_generated_code,
    )
    folder, stdout = OutputFolder(output), Output()
    with loaded(config) as run, interruptible(), closing(Meter()) as meter:
        results = run.finish(folder, functools.partial(meter.update, "Measuring"))
        folder.write(results)
    stdout.write(results_table(results).text())
    note(f"Wrote {folder.results} and {folder.report}, with its plots beside it as SVG files.")
