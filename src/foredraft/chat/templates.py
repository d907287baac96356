"""Choosing a model's chat template for a conversation, and the variables that the template is given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.chat import sandbox
from foredraft.chat.messages import normalise_messages
from foredraft.errors import RequestError

CONTINUATION = "Where-the-reply-goes-on "
"""Ends a message that is to be continued. If the template drops its space, it trims the message too."""

# Not template variables: passed on as such, they would be ignored without a word.
_RESERVED = ("messages", "chat_template", "continue_final_message")


@dataclass(frozen=True)
class Chat:
    """A checked conversation with the template that will render it."""

    template: str
    variables: dict[str, Any]
    model: str
    continuing: bool = False
    """Whether the prompt stops at the last message's CONTINUATION."""

    def render(self, chars: int = sandbox.MAX_CHARS) -> str:
        """The prompt's text, or its first `chars` characters."""
        text = sandbox.render(self.template, self.variables, self.model, chars)
        if not self.continuing or len(text) == chars:
            return text
        before, found, after = text.rpartition(CONTINUATION.rstrip())
        if not found:
            cause = f"the chat template of {self.model} leaves out the text that continue_final_message would continue"
            raise RequestError(f"{cause}; give the message some content", option="continue_final_message")
        return before if after.startswith(" ") else before.rstrip()


class ChatTemplates:
    """A model's templates by name. Each is compiled on first use, so a broken one does not stop raw prompts."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], model: str) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._model = model

    @property
    def has_default(self) -> bool:
        return "default" in self._sources

    @property
    def default(self) -> str:
        """The usual template's text, which is empty if there is none."""
        return self._sources.get("default", "")

    def replaced_by(self, source: str) -> ChatTemplates:
        return ChatTemplates({"default": source}, self._special_tokens, self._model)

    def chat(self, messages: object, template_kwargs: Mapping[str, Any] | None, continuing: bool = False) -> Chat:
        defaults = {"add_generation_prompt": not continuing, "tools": None, "documents": None, **self._special_tokens}
        variables: dict[str, Any] = {**defaults, **_checked(template_kwargs), "messages": normalise_messages(messages)}
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(f"{self._model} has no chat template; pass the prompt as a string")
        if "developer" not in self._sources[name]:  # OpenAI's newer name for the system role
            for message in variables["messages"]:
                if message["role"] == "developer":
                    message["role"] = "system"
        return Chat(self._sources[name], variables, self._model, continuing)


def _checked(template_kwargs: object) -> Mapping[str, Any]:
    if template_kwargs is None:
        return {}
    if not isinstance(template_kwargs, Mapping) or not all(isinstance(key, str) for key in template_kwargs):
        raise RequestError('chat_template_kwargs must map names to values, such as {"enable_thinking": False}')
    for key in _RESERVED:
        if key in template_kwargs:
            raise RequestError(f"chat_template_kwargs cannot set {key}; remove it")
    for key in ("tools", "documents"):
        items = template_kwargs.get(key)
        if items is not None and not (isinstance(items, list | tuple) and all(isinstance(i, Mapping) for i in items)):
            raise RequestError(f"{key} must be a list of mappings")
    return template_kwargs
