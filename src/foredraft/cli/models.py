"""`foredraft models`."""

import dataclasses
import json
from typing import Annotated

import typer

from foredraft import machine
from foredraft.cli.terminal import Output, note

_HEADINGS = ("MODEL", "SIZE", "BACKEND", "DRAFT")


def models(
    *, as_json: Annotated[bool, typer.Option("--json", help="Print each model as one line of JSON.")] = False
) -> None:
    """List the models on this machine, each with the backend and the draft that it would get."""
    from foredraft.loading.preview import previews  # numpy and the kernels would slow --help down

    stdout, found = Output(), list(previews())
    if not found:
        note("No models were found in the Hub's cache, or in the folders of Ollama, llama.cpp and LM Studio.")
    elif as_json:
        stdout.write("".join(json.dumps(dataclasses.asdict(model)) + "\n" for model in found))
    else:
        rows = [
            (model.name, machine.format_bytes(model.size), model.backend or "none", model.draft or f"({model.problem})")
            for model in found
        ]
        stdout.write(_table([[_as_text(cell) for cell in row] for row in [_HEADINGS, *rows]]))


def _as_text(cell: str) -> str:
    """Names come from the disk, so a line end or a terminal's command in one is spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in cell)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join(
        f"{name:{widths[0]}}  {size:>{widths[1]}}  {backend:{widths[2]}}  {draft}\n"
        for name, size, backend, draft in rows
    )
