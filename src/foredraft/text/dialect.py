"""How one model converses: what its template must be given, and how its replies are read."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from foredraft.chat.calls import CallFormat, TemplateTraits, learn_format, shape_chat
from foredraft.chat.messages import REASONING_KEYS, has_call_objects, has_calls, normalise_calls, normalise_messages
from foredraft.chat.offers import Offer
from foredraft.chat.replies import ReplyParser
from foredraft.chat.splitting import BLANKS, Phase, Splitter, marked
from foredraft.chat.templates import CONTINUATION
from foredraft.chat.thinking import Json, Thinking, learn_thinking
from foredraft.errors import ContextLengthError, RequestError
from foredraft.text.encoder import TurnCache
from foredraft.text.reading import ReplyReader
from foredraft.text.stream import TextStream
from foredraft.text.tokenizer import Tokenizer

_TAG_TOKENS = 48
"""Enough to hold a tag and the white space beside it."""


@dataclass(frozen=True)
class PromptOptions:
    """The options that decide which tokens a prompt becomes, already checked."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    offer: Offer = field(default_factory=Offer)
    effort: str | None = None
    continuing: bool = False
    """Whether the reply continues the last message."""
    suffix: str | None = None
    shape_calls: bool = False
    """Whether earlier calls are shaped for the template even if no tool is on offer."""
    teach_calls: bool = False
    """Whether a template that lists tools but shows no format for calls is treated as one that has no tools."""


class Dialect:
    """Each fact is learnt from the template when a request first needs it. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def thinking(self) -> Thinking:
        tokenizer = self.tokenizer
        return learn_thinking(self._render, tokenizer.chat_template, tokenizer.added_ids, tokenizer.response_template)

    @cached_property
    def call_format(self) -> CallFormat:
        return learn_format(self._render, self.tokenizer.response_template)

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.thinking.tags.respelt(self._marked))

    def encode(self, messages: object, options: PromptOptions, context: int, cache: TurnCache | None) -> list[int]:
        """The ids of a chat in OpenAI's form."""
        shaped = normalise_messages(messages)
        variables = self.thinking.variables(options.effort) if options.effort else {}
        if options.continuing:
            shaped[-1] = _left_open(shaped[-1])
        if any(message.get("reasoning_content") for message in shaped):
            shaped = [self.thinking.shaped(message) for message in shaped]
        for turns, for_tools in self._forms(shaped, options):
            given = variables | for_tools | dict(options.variables)
            try:
                return self.tokenizer.encode_chat(turns, given, context, cache, options.continuing)
            except ContextLengthError:
                raise
            except RequestError as error:
                refusal = error
        raise refusal

    def _forms(self, messages: list[Json], options: PromptOptions) -> Iterator[tuple[list[Json], Json]]:
        """The turns and the tools' variables to give the template. Each is plainer, for one that refused the last."""
        if not options.offer.tools:
            if "tools" in options.variables or not has_calls(messages):
                yield messages, {}
                return
            if not options.shape_calls and not has_call_objects(messages):
                yield messages, {}  # a program that handles tools itself has written these for the template
        normalise_calls(messages)
        call_format = self.call_format
        if options.teach_calls and call_format.guessed:
            call_format = replace(
                call_format, template=TemplateTraits(refuses_system=call_format.template.refuses_system)
            )
        verbatim = shape_chat(messages, options.offer.tools, call_format, verbatim=True)
        yield verbatim
        if (plain := shape_chat(messages, options.offer.tools, call_format)) != verbatim:
            yield plain

    def phase_after(self, prompt: Sequence[int], options: PromptOptions) -> Phase:
        """Where a prompt leaves its reply: a template may have opened a thought, or closed an empty one."""
        if options.suffix is not None:
            return Phase.VERBATIM
        tags, ending = self.byte_splitter.tags, self._spelt(prompt[-_TAG_TOKENS:]).rstrip(BLANKS)
        if ending.endswith(tags.open):
            return Phase.OPENED
        if ending.endswith(tags.close):
            return Phase.CLOSED
        # Only a role's name may come before the tag, or a user who mentions it could open a thought.
        turn, opening = self._last_turn(prompt), rf"\s*\w*\s*{re.escape(tags.open)}"
        if re.match(opening, self._spelt(turn[:_TAG_TOKENS])) and tags.close not in self._spelt(turn):
            return Phase.THOUGHT
        return Phase.ANSWER if options.continuing else Phase.START

    def reader(self, prompt: Sequence[int], start: Phase, offer: Offer, stop: Sequence[str]) -> ReplyReader:
        parser = ReplyParser(self.splitter, start, offer, self.call_format if offer.tools else None)
        return ReplyReader(self.tokenizer, TextStream(self.tokenizer, prompt, stop), parser)

    def spelling(self, token: int) -> str:
        """A token as a splitter reads it, but with a character for each byte, as a token may hold part of one."""
        text = self.tokenizer.token_bytes(token).decode("latin-1")
        return text if self.tokenizer.is_text(token) or not text else marked(text)

    @cached_property
    def byte_splitter(self) -> Splitter:
        """A splitter for such spellings."""
        return Splitter(self.splitter.tags.respelt(lambda tag: "".join(map(_as_bytes, tag))))

    @cached_property
    def _turn_markers(self) -> frozenset[int]:
        """The added tokens that are not part of a thought's tags, nor white space."""
        tags = self.thinking.tags
        added = self.tokenizer.added_ids.items()
        return frozenset(token for text, token in added if text.strip() and text not in tags.open + tags.close)

    def _last_turn(self, prompt: Sequence[int]) -> Sequence[int]:
        """The tokens after a prompt's last marker. There are none if it has no marker."""
        markers = self._turn_markers
        return next((prompt[at + 1 :] for at in reversed(range(len(prompt))) if prompt[at] in markers), ())

    def _spelt(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.spelling, tokens))

    def _marked(self, tag: str) -> str:
        for special in self.tokenizer.special_ids:
            if special.strip() and special in tag:
                tag = tag.replace(special, marked(special))
        return tag

    def _render(self, messages: list[Json], variables: Json, add_generation_prompt: bool) -> str:
        return self.tokenizer.render_chat(messages, variables | {"add_generation_prompt": add_generation_prompt})


def _left_open(message: Json) -> Json:
    """The last message, with a sign at which its rendering is cut. One that is only a thought is cut inside that."""
    if message["role"] != "assistant" or "tool_calls" in message:
        remedy = "end the messages with an assistant's that has no tool calls"
        raise RequestError(f"continue_final_message has nothing to continue; {remedy}", option="continue_final_message")
    if isinstance(thought := message.get("reasoning_content"), str) and thought and not message["content"]:
        return message | dict.fromkeys(REASONING_KEYS, thought + CONTINUATION)
    return message | {"content": message["content"] + CONTINUATION}


def _as_bytes(character: str) -> str:
    return character if character in marked("") else character.encode().decode("latin-1")
