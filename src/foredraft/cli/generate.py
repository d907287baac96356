"""`foredraft generate`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from foredraft.cli.bulk import BulkFlags, generate_file
from foredraft.cli.flags import LonePromptFlags, ModelFlags, OutputFlags, SamplingFlags
from foredraft.cli.inputs import STDIN, argument_text, note_unread_stdin, read_file, read_stdin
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
        typer.Option(
            "--file",
            "-f",
            metavar="PATH",
            help="Read the prompt from a file, or with - from standard input. It follows PROMPT, if that is given too.",
            rich_help_panel="Prompt",
        ),
    ] = None,
    prompting: LonePromptFlags,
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
    if not (text or prompting.suffix) or (text.isspace() and not prompting.is_raw):
        raise RequestError("the prompt is empty; give it as an argument, with --file or on standard input")
    with open_responder(model, sampling, prompting, output) as responder:
        responder.answer(text)


def _read_prompt(argument: str | None, file: Path | None) -> str:
    """The argument or the file. With both, the file's text follows the argument after an empty line."""
    if argument is None and file is None:
        if is_terminal(sys.stdin):
            raise typer.BadParameter("no prompt; give it as an argument, with --file or through a pipe")
        return read_stdin()
    piped, parts = file == Path("-"), []
    if argument is not None and not (argument == "-" and piped):
        parts.append(read_stdin() if argument == "-" else _prompt_argument(argument))
    if file is not None:
        parts.append(read_stdin() if piped else read_file(file))
        if len(parts) > 1 and not parts[-1]:  # or the model would answer an instruction about nothing
            raise RequestError(f"{STDIN if piped else file} is empty; give it some text, or drop --file")
    if not piped and argument != "-":
        note_unread_stdin("To put its text after the prompt argument, use --file - with the argument.")
    return "\n\n".join(filter(None, parts))


def _prompt_argument(argument: str) -> str:
    text = argument_text(argument, "the prompt")
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises for a long prompt)
        note("The prompt is the file's name. --file reads a prompt from a file, and --input reads many.")
    return text
