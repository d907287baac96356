"""`foredraft check`."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from foredraft.cli import values
from foredraft.cli.flags import ModelFlags
from foredraft.cli.meter import Meter
from foredraft.cli.process import interruptible
from foredraft.cli.terminal import Output, has_colour

if TYPE_CHECKING:
    from foredraft.check import Finding

VERSION = 1

_ABOUT_A_DRAFT = ("tokenizer", "context", "size", "acceptance")
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red"}


def check(
    *,
    samples: Annotated[
        int, typer.Option(metavar="N", min=500, max=1_000_000, help="Samples in each test of fit.")
    ] = 4000,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**62, help="Another seed draws other samples.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as one line of JSON.")] = False,
    model: ModelFlags,
) -> None:
    """Say whether a draft suits a model, and test that the output is exactly the model's own."""
    drafts = model.draft or ["auto"]
    if "none" in drafts or values.lookahead(model.lookahead) == 0:
        raise typer.BadParameter("without drafting there is nothing to check; drop --draft none or --lookahead 0")
    from foredraft.check import Subject, audit  # numpy and the kernels would slow --help down
    from foredraft.sampling import VERIFIERS

    verifiers = {name: verifier for name, verifier in VERIFIERS.items() if model.verifier in ("auto", name)}
    stdout = Output()
    findings: list[Finding] = []
    with model.load() as session, interruptible(), closing(Meter()) as meter:
        for finding in audit(Subject(session, drafts), verifiers, samples=samples, seed=seed, progress=meter.update):
            meter.close()
            if not as_json:
                _show(finding, findings[-1] if findings else None, stdout)
            findings.append(finding)

    passed = all(finding.status != "fail" for finding in findings)
    if as_json:
        report = {"version": VERSION, "model": model.model, "drafts": drafts, "seed": seed, "passed": passed}
        stdout.write(json.dumps(report | {"findings": [dataclasses.asdict(finding) for finding in findings]}) + "\n")
    else:
        stdout.write(f"\n{_verdict(findings)}\n")
    if not passed:
        raise typer.Exit(1)


def _show(finding: "Finding", previous: "Finding | None", stdout: Output) -> None:
    if previous is None or previous.of != finding.of:
        stdout.write(f"{'Draft' if finding.check in _ABOUT_A_DRAFT else 'Verifier'}: {finding.of}\n")
    stdout.write(f"  {finding.status}", _COLOURS[finding.status] if has_colour(sys.stdout) else None)
    stdout.write(f"  {finding.check:<11} {finding.detail}\n")


def _verdict(findings: Sequence["Finding"]) -> str:
    from foredraft.check import FALSE_ALARMS

    failed, warned = ([finding for finding in findings if finding.status == status] for status in ("fail", "warn"))
    chance = f"An exact sampler fails a test of fit in at most 1 run of {round(1 / FALSE_ALARMS):,}."
    if failed:
        names = ", ".join(f"{finding.check} ({finding.of})" for finding in failed)
        by_chance = all("p" in finding.figures for finding in failed)
        return f"Failed: {names}." + (f"\n{chance} Another --seed rules that out." if by_chance else "")
    warnings = f", with {len(warned)} warning{'' if len(warned) == 1 else 's'}" if warned else ""
    return f"Passed{warnings}: the draft is compatible, and no departure from the target's output was found.\n{chance}"
