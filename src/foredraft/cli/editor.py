"""Reading the messages that a person types, with line editing, history and pastes of several lines."""

from collections.abc import Callable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import is_dumb_terminal

from foredraft.cli.inputs import argument_text
from foredraft.cli.terminal import report_error, write_stderr
from foredraft.errors import RequestError

_PROMPT, _CONTINUATION = ">>> ", "... "


def typed_messages() -> Iterator[str]:
    """Each message, until Ctrl-D. Nothing is written to a redirected stdout, which must hold only the replies."""
    output = create_output(always_prefer_tty=True)
    if isinstance(output, Vt100_Output) and not is_dumb_terminal():
        output.enable_cpr = False  # only menus need the cursor's row, and a terminal that keeps it costs a wait
        read = _new_editor(output)
    else:
        read = _plain_line
    while True:
        try:
            yield argument_text(read(), "the message")
        except (RequestError, UnicodeDecodeError):
            report_error("the message is not valid text; check the terminal's encoding")
        except EOFError:
            return


def _new_editor(output: Vt100_Output) -> Callable[[], str]:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching)
    def _discard_or_leave(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return PromptSession[str](
        [("ansicyan", _PROMPT)],
        multiline=True,
        prompt_continuation=[("ansicyan", _CONTINUATION)],
        key_bindings=keys,
        enable_suspend=True,
        output=output,
    ).prompt


def _plain_line() -> str:
    """For where a line cannot be drawn, so that the terminal's own echo has to show it."""
    write_stderr(_PROMPT)
    try:
        return input()
    except (EOFError, KeyboardInterrupt):
        write_stderr("\n")
        raise
