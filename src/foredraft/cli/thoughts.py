"""Writes a reply so that its thoughts stand apart from its answer."""

import sys

from foredraft.cli.terminal import Output, has_colour, write_aside, write_stderr
from foredraft.results import Answer, Delta, Markup, Thought


class ReplyWriter:
    """Dims thoughts on a terminal, and gives a pipe exactly the text. If they are `separate`, they go to stderr."""

    def __init__(self, output: Output, separate: bool) -> None:
        self._output = output
        self._separate = separate
        self._mid_thought = False
        """Whether the latest text was a thought's, and left its line open."""

    def write(self, delta: Delta) -> None:
        if not (self._separate or has_colour(sys.stdout)):
            self._output.write(delta.text)
            return
        for part in delta.parts:
            if isinstance(part, Answer):
                self.end_thought()
                self._output.write(part.text)
            elif isinstance(part, Thought) and self._separate:
                write_aside(part.text)
                self._mid_thought = not part.text.endswith("\n")
            elif isinstance(part, Thought | Markup) and not self._separate:
                self._output.write(part.text, dim=True)
                self._mid_thought = not part.text.endswith("\n")

    def end_thought(self) -> None:
        """Give whatever follows a line of its own. Tags that are special tokens leave no mark between the two."""
        if self._mid_thought and self._separate:
            write_stderr("\n")
        elif self._mid_thought:
            self._output.end_line()
        self._mid_thought = False
