"""`foredraft chat`."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

from foredraft.cli.flags import ModelFlags, OutputFlags, PromptFlags, SamplingFlags
from foredraft.cli.inputs import argument_text, read_stdin_lines
from foredraft.cli.responder import open_responder
from foredraft.cli.terminal import is_terminal, note, report_error, write_stderr
from foredraft.errors import ContextLengthError, RequestError

_PROMPT = ">>> "
_HELP = "/clear forgets the conversation, /exit or Ctrl-D leaves, and Ctrl-C stops a reply."


def chat(*, prompting: PromptFlags, output: OutputFlags, model: ModelFlags, sampling: SamplingFlags) -> None:
    """Hold a conversation, one message a line."""
    typed = is_terminal(sys.stdin)
    refused = False
    with open_responder(model, sampling, prompting, output) as responder:
        for line in _typed_lines() if typed else read_stdin_lines():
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


def _typed_lines() -> Iterator[str]:
    # input() writes its prompt to stdout, which must hold only the replies when it is redirected.
    editing = is_terminal(sys.stdout)
    if editing:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing and history
    note(_HELP)
    while True:
        try:
            write_stderr("" if editing else _PROMPT)
            yield argument_text(input(_PROMPT if editing else ""), "the message")
        except (RequestError, UnicodeDecodeError):
            report_error("the message is not valid text; check the terminal's encoding")
        except EOFError:
            write_stderr("\n")
            return
        except KeyboardInterrupt:
            write_stderr("\n")
            raise
