"""Results as tables of text, which the terminal and the report both show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len

from foredraft.bench import paper
from foredraft.bench.intervals import Estimate
from foredraft.bench.results import Results, Row
from foredraft.bench.workloads import ALL, Workload

MISSING = "-"


@dataclass(frozen=True)
class Table:
    """The first two columns name a row, and the others hold figures."""

    headings: Sequence[str]
    """Each has a line break where a terminal should wrap it."""
    groups: Sequence[Sequence[Sequence[str]]]
    """The rows of each workload."""
    notes: Sequence[str]

    def text(self) -> str:
        headings = list(zip(*(heading.rpartition("\n")[::2] for heading in self.headings), strict=True))
        rows = [*headings, *(row for group in self.groups for row in group)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def line(cells: Sequence[str]) -> str:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
            padded = [cell + gaps[n] if n < 2 else gaps[n] + cell for n, cell in enumerate(cells)]
            return "  ".join(padded).rstrip()

        lines = [line(row) for row in rows]
        lines.insert(len(headings), "  ".join("-" * width for width in widths))
        return "\n".join([*lines, "", *self.notes, ""])


def results_table(results: Results) -> Table:
    build = {"speedup": _speedups, "table1": _table_1, "figure1": _figure_1}[results.experiment]
    return build(results)


def ranked(rows: Sequence[Row]) -> list[Row]:
    """One workload's drafts, fastest first. `rows` starts with plain decoding."""
    return sorted(rows[1:], key=lambda row: -row.speedup.value if row.speedup else 0)


def sections(results: Results) -> list[list[Row]]:
    """The rows of each workload, and then of them all."""
    return [results.rows_of(workload) for workload in dict.fromkeys(row.workload for row in results.rows)]


def number(value: float | None, style: str, unit: str = "", scale: float = 1) -> str:
    return MISSING if value is None else f"{value * scale:{style}}{unit}"


def interval(estimate: Estimate | None, style: str = ".2f", unit: str = "x", scale: float = 1) -> str:
    if estimate is None:
        return MISSING
    value = number(estimate.value, style, unit, scale)
    low, high = (number(bound, style, "", scale) for bound in (estimate.low, estimate.high))
    return value if estimate.low is None else f"{value} ({low}-{high})"


def _milliseconds(seconds: float | None) -> str:
    return number(seconds, ".1f", scale=1e3)


def _speedups(results: Results) -> Table:
    def cells(row: Row, is_plain: bool) -> list[str]:
        return [
            (row.workload or ALL) if is_plain else "",
            row.contender,
            _milliseconds(row.seconds_per_token),
            "" if is_plain else interval(row.speedup),
            "" if is_plain else number(row.predicted_speedup, ".2f", "x"),
            "" if is_plain else number(row.acceptance, ".0%"),
            number(row.tokens_per_call, ".2f"),
            number(row.first_token_seconds, ".2f", " s"),
            "" if is_plain else number(row.end_to_end_speedup.value if row.end_to_end_speedup else None, ".2f", "x"),
        ]

    headings = ["Workload", "Draft", "ms a\ntoken", "Speed-up\n(95% interval)", "Predicted", "Acceptance"]
    headings += ["Tokens\na call", "First\ntoken", "End to\nend"]
    groups = [[cells(rows[0], True), *(cells(row, False) for row in ranked(rows))] for rows in sections(results)]
    return Table(headings, groups, [_subsets(results), *_sameness(results)])


def _table_1(results: Results) -> Table:
    groups, notes = [], [_subsets(results), "Quality is ROUGE-2 on XSum and the pass rate on HumanEval."]
    for workload in results.workloads:
        assert workload.task is not None
        (plain, fast), theirs = results.rows_of(workload.name), paper.TABLE_1[workload.task]
        style = (".1f", "%", 100) if workload.task == "humaneval" else (".3f", "", 1)
        first, second = ([interval(row.quality, *style), _milliseconds(row.seconds_per_token)] for row in (plain, fast))
        first += ["", number(theirs.plain_quality, *style), f"{paper.PLAIN_MILLISECONDS}", ""]
        second += [interval(fast.speedup), number(theirs.quality, *style), f"{theirs.milliseconds:.2f}"]
        second.append(f"{theirs.speedup:.2f}x")
        groups.append([[workload.name, plain.contender, *first], ["", fast.contender, *second]])
    notes += _cut_short(results)
    if any(row.quality is None for row in results.rows):
        notes.append("For the pass rate, repeat the run with the same --output and --run-generated-code.")
    headings = ["Workload", "Sampling", "Quality\n(95% interval)", "ms a\ntoken", "Speed-up\n(95% interval)"]
    headings += ["Paper:\nquality", "Paper: ms\na token", "Paper:\nspeed-up"]
    return Table(headings, groups, [*notes, *_undrafted(results), *_sameness(results), _the_paper()])


def _figure_1(results: Results) -> Table:
    tokens = results.workloads[0].options["max_tokens"]

    def cells(workload: Workload, lookahead: int, row: Row) -> list[str]:
        published = paper.TABLE_1[workload.task] if workload.task and lookahead == paper.TABLE_LOOKAHEAD else None
        return [
            "" if lookahead else workload.name,
            str(lookahead),
            number(row.seconds_per_token, ".2f", scale=tokens),
            number(row.seconds_per_token_deviation, ".2f", scale=tokens),
            number(row.tokens_per_call, ".2f", scale=1 / (lookahead + 1)),
            _milliseconds(row.seconds_per_call),
            interval(row.speedup) if lookahead else "",
            number(row.predicted_speedup, ".2f", "x") if lookahead else "",
            f"{published.speedup:.2f}x" if published else "",
        ]

    headings = ["Workload", "K", f"Seconds for\n{tokens} tokens", "Standard\ndeviation", "Accepted\nover K+1"]
    headings += ["ms a\nloop", "Speed-up\n(95% interval)", "Predicted", "Paper:\nspeed-up"]
    groups = [
        [cells(workload, *pair) for pair in zip(paper.FIGURE_LOOKAHEADS, results.rows_of(workload.name), strict=True)]
        for workload in results.workloads
    ]
    notes = [_subsets(results), *_undrafted(results), *_sameness(results)]
    return Table(headings, groups, [*notes, _the_paper()] if any(each.task for each in results.workloads) else notes)


def _subsets(results: Results) -> str:
    counts = [
        f"{each.name} {len(each.cases)}" + (f" of {each.available}" if len(each.cases) < each.available else "")
        for each in results.workloads
    ]
    return f"Prompts: {', '.join(counts)}."


def _cut_short(results: Results) -> list[str]:
    """Notes on programs that reached the token limit. They usually fail, through no fault of the model."""
    notes = []
    for workload in results.workloads:
        limit = workload.options["max_tokens"]
        turns = [turn for turn in results.turns if turn.workload == workload.name]
        lengths = [len(trial.token_ids) for turn in turns for trial in turn.trials.values()]
        if workload.task == "humaneval" and (count := lengths.count(limit)):
            notes.append(f"{workload.name}: {count} of {len(lengths)} replies reached --max-tokens {limit}.")
    return notes


def _undrafted(results: Results) -> list[str]:
    """A note on speculative replies in which nothing was drafted, which were in effect decoded plainly."""
    trials = [turn.trials[contender.name] for turn in results.turns for contender in results.contenders[1:]]
    if count := sum(not trial.drafted for trial in trials if trial.decode_tokens > 1):
        return [f"The draft made no guess in {count} of {len(trials)} replies; foredraft check may say why."]
    return []


def _sameness(results: Results) -> list[str]:
    """A note on how many replies equal plain decoding's, where they must: greedy, or under the coupled verifier."""
    coupled = results.arguments["verifier"] in ("auto", "coupled")
    promised = [each.name for each in results.workloads if coupled or each.options["temperature"] == 0]
    rows = [row for name in promised for row in results.rows_of(name)[1:]]
    if not rows:
        return []
    same, total = sum(row.same_as_plain for row in rows), sum(row.prompts for row in rows)
    replies = "speculative replies" if coupled else "greedy speculative replies"
    is_native = not results.hardware.instruction_set.startswith("transformers")
    cause = "All should: please report this." if is_native else "This backend's rounding can tip a close choice."
    verdict = "." if same == total else f". {cause}"
    return [f"{same} of {total} {replies} equal plain decoding's, token for token{verdict}"]


def _the_paper() -> str:
    return f"The paper ({paper.CITATION}) ran {paper.SETUP}, at K = {paper.TABLE_LOOKAHEAD}."
