"""Renders chat templates. A template is a checkpoint's code, so it runs in a sandbox and sees only plain data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foredraft.chat.messages import normalise_messages
from foredraft.errors import ModelError, RequestError, one_line

# Not template variables: passed on as such, they would be ignored without a word.
_RESERVED = ("messages", "chat_template", "continue_final_message")


class ChatTemplates:
    """A model's templates by name. Each is compiled on first use, so a broken one does not stop raw prompts."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], model: str) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self._model = model
        self._compiled: dict[str, jinja2.Template] = {}

    @property
    def has_default(self) -> bool:
        return "default" in self._sources

    def render(self, messages: object, template_kwargs: Mapping[str, Any] | None) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens}
        variables = _plain({**defaults, **_checked(template_kwargs), "messages": normalise_messages(messages)})
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._sources else "default"
        template = self._template(name)
        if "developer" not in self._sources[name]:  # OpenAI's newer name for the system role
            for message in variables["messages"]:
                if message["role"] == "developer":
                    message["role"] = "system"
        try:
            return template.render(variables)
        except Exception as error:  # a template can fail in any way that an expression can
            raise RequestError(f"the chat template of {self._model} refused the messages: {one_line(error)}") from error

    def _template(self, name: str) -> jinja2.Template:
        if name not in self._sources:
            raise RequestError(f"{self._model} has no chat template; pass the prompt as a string")
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._sources[name])
            except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
                raise ModelError(
                    f"the chat template of {self._model} is not valid ({one_line(error)}); use a raw prompt"
                ) from error
        return self._compiled[name]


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


def _plain(variables: dict[str, Any]) -> Any:
    """A copy made of JSON's types, since the sandbox would let a template call the methods of any other object."""

    def as_dict(value: object) -> dict[Any, Any]:
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"found {type(value).__name__}")

    try:
        return json.loads(json.dumps(variables, default=as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"messages and chat_template_kwargs must be JSON data ({one_line(error)})") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. For a prompt it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja declares it so

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter. Jinja's own sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda format: datetime.now().strftime(format)
    )
    return environment
