"""Prompts with the sampling that goes with them: our own, the user's, or a public set's."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from foredraft.bench import builtin
from foredraft.errors import RequestError
from foredraft.files.records import Record, prompt_of, read_records

log = logging.getLogger("foredraft")

Task: TypeAlias = Literal["humaneval", "xsum-greedy", "xsum-nucleus"]
"""A row of the paper's Table 1."""

MAX_TOKENS = 128
BUILT_IN = "built in"
ALL = "all"
"""The name of every workload together."""

_BUILT_IN_TOKENS = 80
_GREEDY = {"temperature": 0.0}
_CHAT = {"temperature": 0.7, "top_p": 0.9}
_CODE = {"temperature": 0.8, "top_p": 0.95}
_NUCLEUS = {"temperature": 1.0, "top_p": 0.8}
_CODE_STOPS = {"stop": ["\nclass", "\ndef", "\n#", "\nif", "\nprint", "\n```"]}
_MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


@dataclass(frozen=True)
class Case:
    """One prompt, with its line in its file."""

    line: int
    prompt: Any
    """Text to continue, token ids or chat messages."""
    reference: str | None = None
    """What a reply is judged by: a summary, or tests to put after the code."""


@dataclass(frozen=True)
class Workload:
    name: str
    source: str
    task: Task | None
    options: dict[str, Any]
    """Keywords of `LLM.generate`."""
    available: int
    """How many cases there were before any were picked."""
    cases: list[Case]

    def picked(self, count: int) -> Workload:
        """At most `count` cases, at a fixed stride."""
        count = min(count, len(self.cases))
        return dataclasses.replace(self, cases=[self.cases[n * len(self.cases) // count] for n in range(count)])

    def place_of(self, case: Case) -> str:
        if self.source == BUILT_IN:
            return f"built-in {self.name} prompt {case.line}"
        return f"{self.source}, line {case.line}"


def built_in_workloads() -> list[Workload]:
    kinds = (
        ("code", builtin.CODE, _CODE),
        ("chat", builtin.CHAT, _CHAT),
        ("summary", builtin.SUMMARY, _GREEDY),
        ("edit", builtin.EDIT, _GREEDY),
    )
    workloads = []
    for name, texts, sampling in kinds:
        cases = [Case(number, _turn(text)) for number, text in enumerate(texts, 1)]
        options = {"max_tokens": _BUILT_IN_TOKENS, **sampling}
        workloads.append(Workload(name, BUILT_IN, None, options, len(cases), cases))
    return workloads


def read_workloads(path: Path) -> list[Workload]:
    """Every case in a file, whose kind shows by the fields of its first record. XSum gives two workloads."""
    records = read_records(path)
    fields = records[0].value if isinstance(records[0].value, dict) else {}

    def workload(name: str, task: Task | None, cases: list[Case], sampling: Mapping[str, Any]) -> Workload:
        return Workload(name, str(path), task, {"max_tokens": MAX_TOKENS, **sampling}, len(cases), cases)

    if "entry_point" in fields:
        return [workload("humaneval", "humaneval", _cases(records, _problem, path), _CODE | _CODE_STOPS)]
    if "document" in fields and "prompt" not in fields and "messages" not in fields:
        cases = _cases(records, _article, path)
        return [
            workload("xsum-nucleus", "xsum-nucleus", cases, _NUCLEUS),
            workload("xsum-greedy", "xsum-greedy", cases, _GREEDY),
        ]
    if "turns" in fields:
        cases = _cases(records, _question, path)
        categories = (str(record.value.get("category")).strip().lower() for record in records)
        chats = [case for case, category in zip(cases, categories, strict=True) if category in _MT_BENCH]
        if 0 < len(chats) < len(cases):
            log.info("%s: keeping the %d questions in MT-Bench's categories.", path, len(chats))
        return [workload("chat", None, chats or cases, _CHAT)]
    return [workload(path.stem if path.stem.isprintable() else "prompts", None, _cases(records, _own, path), _CHAT)]


def _cases(records: Sequence[Record], parse: Callable[[int, Any], Case], path: Path) -> list[Case]:
    """Parse every record. A bad one is an error, since leaving it out would change which prompts are measured."""
    cases = []
    for record in records:
        try:
            if record.error:
                raise RequestError(record.error)
            cases.append(parse(record.line, record.value))
        except RequestError as error:
            raise RequestError(f"{path}, line {record.line}: {error}") from None
    return cases


def _problem(line: int, record: Any) -> Case:
    prompt, entry_point = (_text(record, field, "HumanEval") for field in ("prompt", "entry_point"))
    tests = _reference(record, "test")
    # Trailing whitespace would end the prompt on a token that a model has never seen in that place.
    return Case(line, prompt.rstrip(), tests and f"{tests}\n\ncheck({entry_point})\n")


def _article(line: int, record: Any) -> Case:
    document = _text(record, "document", "XSum", may_be_empty=True)  # a scraped set should not fail on one lost page
    turn = _turn(f"Summarise this article in one sentence.\n\n{document}")
    return Case(line, turn, _reference(record, "summary"))


def _question(line: int, record: Any) -> Case:
    turns = record.get("turns") if isinstance(record, dict) else None
    if not (isinstance(turns, list) and turns and isinstance(turns[0], str) and turns[0].strip()):
        raise RequestError('a Spec-Bench record needs "turns", a list of texts; correct or remove it')
    return Case(line, _turn(turns[0]))


def _own(line: int, record: Any) -> Case:
    # Some public sets hold a prompt beside the whole chat that came of it.
    prompt = prompt_of(record.get("prompt") or record if isinstance(record, dict) else record)
    if isinstance(prompt, str):
        if prompt.isspace():
            raise RequestError("the prompt is empty; fill it in or remove it")
        return Case(line, _turn(prompt))
    try:
        json.dumps(prompt, allow_nan=False)  # or the results would fail to be written, once all is measured
    except ValueError:
        raise RequestError("the prompt holds NaN or Infinity, which JSON cannot; remove it") from None
    return Case(line, prompt)


def _reference(record: Any, field: str) -> str | None:
    """The reference answer, if any. A missing one is an error only later, if Table 1 picks this case."""
    text = record.get(field)
    return text if isinstance(text, str) and text.strip() else None


def _text(record: Any, field: str, kind: str, *, may_be_empty: bool = False) -> str:
    text = record.get(field) if isinstance(record, dict) else None
    if not isinstance(text, str) or not (may_be_empty or text.strip()):
        raise RequestError(f'{kind} records need text in "{field}"; correct or remove this one')
    return text


def _turn(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]
