"""Reading a reply from its token ids: as text, and parsed."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from foredraft.chat.replies import ReplyParser
from foredraft.chat.splitting import marked
from foredraft.results import Delta, Result
from foredraft.text.stream import TextStream
from foredraft.text.tokenizer import Tokenizer


class ReplyReader:
    """Gives a parser the text of a stream, with the special tokens that the stream leaves out back in their places.

    The parser is fed a token at a time, so its result does not depend on how the tokens fall into rounds.
    """

    def __init__(self, tokenizer: Tokenizer, stream: TextStream, parser: ReplyParser) -> None:
        self._tokenizer = tokenizer
        self._stream = stream
        self._parser = parser
        self._released = 0
        """The characters that the stream has let go of."""
        self._specials: deque[tuple[int, str]] = deque()
        """Those that wait for text which the stream is holding back, each with its place in the text."""
        self._uncounted = self._reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared."""
        return self._stream.stopped

    def push(self, token: int, may_stop: bool) -> str:
        """As `TextStream.push`."""
        if not self._tokenizer.is_text(token) and (spelling := self._tokenizer.token_bytes(token)):
            self._specials.append((self._released + self._stream.unreleased, marked(spelling.decode())))
        text = self._stream.push(token, may_stop)
        was_thinking = self._parser.thinking
        added = self._parser.push(self._with_specials(text))
        self._uncounted = self._uncounted + 1 if was_thinking or added else 0
        self._count(added)
        return text

    def parsed(self, delta: Delta) -> Delta:
        """A round's delta, with what the round added to the parse."""
        return replace(delta, **vars(self._parser.take()))

    def finish(self, delta: Delta, result: Result) -> Delta:
        """The last delta, holding `result`. Both gain the text that was held back, and the parse."""
        text = self._stream.finish()
        rest = self._with_specials(text) + "".join(special for _, special in self._specials if not self.stopped)
        self._count(self._parser.push(rest) | self._parser.finish(cut=result.finish_reason == "length"))
        delta, whole = self.parsed(delta), self._parser.whole()
        result.stats.reasoning_tokens = self._reasoning_tokens
        result = replace(
            result,
            text=result.text + text,
            reasoning=whole.reasoning,
            content=whole.content,
            tool_calls=whole.tool_calls,
            stop_string=self._stream.stop_string,
        )
        return replace(delta, text=delta.text + text, result=result)

    def _count(self, added_to_thought: bool) -> None:
        """A thought's tokens count once more of its text follows, which leaves out those that close it."""
        if added_to_thought:
            self._reasoning_tokens, self._uncounted = self._reasoning_tokens + self._uncounted, 0

    def _with_specials(self, text: str) -> str:
        start, self._released = self._released, self._released + len(text)
        pieces, copied = [], 0
        while self._specials and self._specials[0][0] <= self._released:
            place, special = self._specials.popleft()
            pieces += [text[copied : place - start], special]
            copied = place - start
        return "".join(pieces) + text[copied:]
