"""What `generate` and `chat` share: a loaded model that answers messages on stdout."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import typer

from foredraft.cli.conversation import Conversation
from foredraft.cli.flags import ModelFlags, OutputFlags, PromptFlags, SamplingFlags, with_fallback_temperature
from foredraft.cli.origins import OriginPainter, show_legend
from foredraft.cli.process import interruptible
from foredraft.cli.progress import PrefillBar
from foredraft.cli.report import json_line, summary
from foredraft.cli.terminal import Output, note
from foredraft.cli.thoughts import ReplyWriter
from foredraft.results import Delta

if TYPE_CHECKING:
    from foredraft.engine.session import Session


@contextmanager
def open_responder(
    model: ModelFlags, sampling: SamplingFlags, prompt: PromptFlags, output: OutputFlags
) -> Iterator["Responder"]:
    """Load the model and give a responder. Loading can mean a long download, so the flags are checked first."""
    if output.json and output.show_drafts:
        raise typer.BadParameter("give --json or --show-drafts, not both")
    if not output.json and (sampling.logprobs is not None or sampling.prompt_logprobs is not None):
        raise typer.BadParameter("log-probabilities appear only in JSON; add --json")
    system, keywords, stdout = prompt.system_text(), prompt.keywords() | sampling.keywords(), Output()

    with model.load() as session, interruptible():
        keywords = with_fallback_temperature(keywords, session)
        conversation = Conversation(session, system, prompt.is_raw)
        if output.show_drafts:
            show_legend()
        yield Responder(session, conversation, keywords, output, stdout)


class Responder:
    """Answers the messages of one conversation, and prints each reply as it comes."""

    def __init__(
        self,
        session: "Session",
        conversation: Conversation,
        keywords: dict[str, Any],
        flags: OutputFlags,
        stdout: Output,
    ) -> None:
        self.conversation = conversation
        self._session = session
        self._options = session.options(keywords)
        self._separate = keywords.get("reasoning_format") == "separate"
        self._flags = flags
        self._stdout = stdout

    def answer(self, message: str, end: str = "") -> None:
        """Stream a reply, then `end`, then its figures. A reply that is cut short is remembered as far as it got."""
        from foredraft.engine.session import Stream  # numpy would slow --help down

        request = self.conversation.request_for(message, self._options)
        writer = self._writer(request.tokens)
        deltas: list[Delta] = []
        try:
            with closing(PrefillBar()) as bar, closing(Stream(self._session, request, bar.update)) as stream:
                for delta in stream:
                    bar.close()
                    deltas.append(delta)
                    if not self._flags.json:
                        writer.write(delta)
        finally:
            if isinstance(writer, ReplyWriter):
                writer.end_thought()
            if deltas:
                self.conversation.remember(message, deltas)
                self._stdout.write("" if self._flags.json else end)
            self._stdout.end_line()

        result = deltas[-1].result
        assert result is not None
        if self._flags.json:
            self._stdout.write(json_line(result))
        note(summary(result, first_round=len(deltas[0].token_ids)))

    def _writer(self, prompt: list[int]) -> OriginPainter | ReplyWriter:
        if not self._flags.show_drafts:
            return ReplyWriter(self._stdout, self._separate)
        from foredraft.text import TextStream  # jinja2 and tokenizers would slow --help down

        return OriginPainter(TextStream(self._session.tokenizer, prompt), self._stdout)
