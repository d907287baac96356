"""The errors that a user can cause. Each message is one line that names the cause and the remedy."""

import reprlib
import shlex
import sys


class ForedraftError(Exception):
    """The base of every error that a user can cause."""


class ModelError(ForedraftError):
    """A model cannot be found, read, run or fitted in memory."""


class RequestError(ForedraftError, ValueError):
    """A prompt or an option is not valid."""

    def __init__(self, *args: object, option: str | None = None) -> None:
        super().__init__(*args)
        self.option = option
        """The keyword to blame, where that is known."""


class ContextLengthError(RequestError):
    """A prompt does not fit in the context."""


class GenerationError(ForedraftError):
    """A request failed after it had started."""


class _ShortRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print the very longest.
        return f"an integer of {x.bit_length()} bits" if x.bit_length() > 128 else repr(x)


def how_to_install(extra: str) -> str:
    """Names this interpreter, as a bare `pip` may belong to another environment."""
    return f'in Foredraft\'s folder, run: {shlex.quote(sys.executable or "python")} -m pip install ".[{extra}]"'


def shown(value: object) -> str:
    """A value for an error message: short, and on one line even if it is an array."""
    return " ".join(_ShortRepr().repr(value).split())


def one_line(cause: object) -> str:
    """Another library's message, made fit to quote inside one of ours."""
    text = " ".join(str(cause).split())
    return text if len(text) <= 160 else text[:157] + "..."
