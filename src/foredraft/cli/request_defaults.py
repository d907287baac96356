"""The flags of `serve` that say how to answer a request which does not say so itself."""

import dataclasses
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from foredraft.cli.flags import PromptFlags, SamplingFlags
from foredraft.cli.inputs import read_file
from foredraft.errors import ModelError, RequestError

log = logging.getLogger("foredraft")

_SAMPLE = "A sample question"
_REMEDY = "give --chat-template a file of Jinja, such as a model's chat_template.jinja"
_MODELS = "the model's"


def _option(metavar: str | None, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Defaults for requests", **settings)


@dataclass(frozen=True)
class DefaultSamplingFlags:
    max_tokens: Annotated[int | None, _option("N", "Stop after this many tokens.", min=1)] = None
    temperature: Annotated[float | None, _option("T", "0 is greedy.", show_default=f"{_MODELS}, else 1")] = None
    top_k: Annotated[int | None, _option("K", "Sample from the K likeliest tokens.")] = None
    top_p: Annotated[float | None, _option("P", "Sample from the likeliest tokens that add up to P.")] = None
    min_p: Annotated[float | None, _option("P", "Drop tokens under P times the top probability.")] = None
    repetition_penalty: Annotated[float | None, _option("X", "Above 1, discourage tokens seen so far.")] = None
    presence_penalty: Annotated[float | None, _option("X", "Subtract X from tokens already in the output.")] = None
    frequency_penalty: Annotated[float | None, _option("X", "Subtract X for each time in the output.")] = None
    seed: Annotated[int | None, _option("N", "The same seed gives the same text.")] = None

    def keywords(self) -> dict[str, Any]:
        given = dataclasses.asdict(self)
        return {name: value for name, value in SamplingFlags(**given).keywords().items() if name in given}


@dataclass(frozen=True)
class DefaultChatFlags:
    no_think: Annotated[bool, _option(None, "Ask a reasoning model to answer at once.", "--no-think")] = False
    reasoning_effort: Annotated[str | None, _option("LEVEL", "How hard to think: none, low, medium or high.")] = None
    reasoning_format: Annotated[
        str | None, _option("FORM", "Where chat completions put thoughts: inline or separate.", show_default="inline")
    ] = None
    max_reasoning_tokens: Annotated[int | None, _option("N", "End a thought after this many tokens.", min=0)] = None
    chat_template_kwargs: Annotated[str | None, _option("JSON", "Further variables for the chat template.")] = None
    chat_template: Annotated[Path | None, _option("FILE", f"A Jinja template to use instead of {_MODELS}.")] = None

    def keywords(self) -> dict[str, Any]:
        given = dataclasses.asdict(self)
        del given["chat_template"]
        return PromptFlags(**given).keywords()

    def template(self) -> str | None:
        """The text of --chat-template, once it has been tried on a sample chat."""
        if self.chat_template is None:
            return None
        from foredraft.chat.templates import ChatTemplates

        source = _template_in(self.chat_template)
        templates = ChatTemplates({"default": source}, {"bos_token": "", "eos_token": ""}, str(self.chat_template))
        chat = templates.chat([{"role": "user", "content": _SAMPLE}], self.keywords().get("chat_template_kwargs"))
        try:
            text = chat.render()
        except RequestError as error:  # some templates are only for chats with tools
            log.warning("A plain chat will fail: %s", error)
            return source
        except ModelError as error:
            raise ModelError(f"{str(error).rpartition('; ')[0]}; {_REMEDY}") from None
        if _SAMPLE not in text:
            raise ModelError(f"{self.chat_template} leaves the messages out; {_REMEDY}")
        return source


def _template_in(path: Path) -> str:
    text = read_file(path)
    # Taken for a template, a tokenizer_config.json would render, with all its other settings in the prompt.
    with suppress(ValueError, RecursionError):
        if isinstance(config := json.loads(text), dict):
            if isinstance(source := config.get("chat_template"), str):
                return source
            raise ModelError(f"{path} is JSON with no single chat_template; {_REMEDY}")
    return text + "\n"  # reading took one line end off, and Jinja takes one off too
