"""`foredraft chat`."""

import re
import sys
from collections.abc import Iterator

import typer

from foredraft.cli.flags import ModelFlags, OutputFlags, PromptFlags, SamplingFlags
from foredraft.cli.inputs import read_stdin_lines
from foredraft.cli.responder import open_responder
from foredraft.cli.terminal import is_terminal, note, report_error
from foredraft.errors import ContextLengthError

_HELP = "Alt-Enter starts a new line, Ctrl-C stops a reply, /clear forgets the chat, and /exit or Ctrl-D leaves."


def chat(*, prompting: PromptFlags, output: OutputFlags, model: ModelFlags, sampling: SamplingFlags) -> None:
    """Hold a conversation, typed or piped."""
    typed = is_terminal(sys.stdin)
    refused = False
    with open_responder(model, sampling, prompting, output) as responder:
        for line in _typed_messages() if typed else read_stdin_lines():
            if line.strip() == "/exit":
                break
            if line.strip() == "/clear":
                responder.conversation.turns.clear()
                note("The conversation is cleared.")
            elif typed and re.fullmatch("/[a-z]+|/[?]", line.strip()):
                note(_HELP)
            elif line.strip():
                try:
                    responder.answer(line, end="\n")
                except ContextLengthError as error:
                    report_error(str(error))
                    refused = True
                except KeyboardInterrupt:
                    if not typed and sys.stdin.seekable():  # a file never pauses, so nothing else would end the chat
                        raise
                    note("The reply was stopped.")
    if refused and not typed:  # a script has no other way to notice
        raise typer.Exit(1)


def _typed_messages() -> Iterator[str]:
    from foredraft.cli.editor import typed_messages  # prompt_toolkit would slow --help down

    note(_HELP)
    return typed_messages()
