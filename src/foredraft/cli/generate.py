"""`foredraft generate`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.bulk import BulkFlags, generate_file
from foredraft.cli.flags import ModelFlags, OutputFlags, PromptFlags, SamplingFlags
from foredraft.cli.inputs import argument_text, read_file, read_stdin
from foredraft.cli.responder import open_responder
from foredraft.cli.terminal import is_terminal, note
from foredraft.errors import RequestError


def generate(
    *,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The prompt. Without it, or with -, standard input is read.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="PATH", help="Read the prompt from a file.", rich_help_panel="Prompt"),
    ] = None,
    prompting: PromptFlags,
    output: OutputFlags,
    bulk: BulkFlags,
    model: ModelFlags,
    sampling: SamplingFlags,
) -> None:
    """Answer one prompt, or a file of them."""
    if bulk != BulkFlags():
        if bulk.input_file and (prompt is not None or file is not None):
            raise typer.BadParameter("give one prompt or --input, not both")
        if bulk.input_file and output.show_drafts:
            raise typer.BadParameter("--show-drafts is for one prompt; drop it or --input")
        generate_file(bulk, model, sampling, prompting)
        return
    text = _read_prompt(prompt, file)
    if not text or (text.isspace() and not prompting.raw):
        raise RequestError("the prompt is empty; give it as an argument, with --file or on standard input")
    with open_responder(model, sampling, prompting, output) as responder:
        responder.answer(text)


def _read_prompt(argument: str | None, file: Path | None) -> str:
    if file is not None:
        if argument is not None:
            raise typer.BadParameter("give the prompt as an argument or with --file, not both")
        return read_stdin() if file == Path("-") else read_file(file)
    if argument is None and is_terminal(sys.stdin):
        raise typer.BadParameter("no prompt; give it as an argument, with --file or through a pipe")
    if argument is None or argument == "-":
        return read_stdin()
    text = argument_text(argument, "the prompt")
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises for a long prompt)
        note("The prompt is the file's name. --file reads a prompt from a file, and --input reads many.")
    return text
