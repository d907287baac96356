"""Grammars, in llguidance's dialect of Lark, for a reply that calls tools with valid arguments."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from foredraft.grammar import JSON_LAYOUT
from foredraft.server.errors import ApiError
from foredraft.server.schemas import Function
from foredraft.server.tools.formats import CLOSE, OPEN, CallFormat
from foredraft.server.tools.offer import Offer

MAX_GRAMMAR_CHARS = 250_000

_MARKERS = (OPEN, CLOSE, "<|python_tag|>", "<think>", "</think>")
"""What a model may write around its calls. Where these are special tokens, no pattern matches them."""


def call_grammar(
    offer: Offer, call_format: CallFormat, special_id: Callable[[str], int | None], answer: dict[str, Any] | None
) -> str:
    """The grammar of a reply that calls the offered tools, or else is JSON of the schema `answer`, if that is given.

    `special_id` gives a tag's token id, if the tokenizer treats the tag as a special token.
    """

    def tag(text: str) -> str:
        return json.dumps(text) if (token := special_id(text)) is None else f"<[{token}]>"

    key = "parameters" if call_format is CallFormat.LLAMA3 else "arguments"
    functions = {}
    for index, tool in enumerate(offer.tools):
        name = tool.function.name
        # In JSON's own lexemes: the lexer is greedy, and one long literal would shut out an answer that starts alike.
        head = " ".join(map(json.dumps, ["{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": "]))
        # Each schema stands alone, so that its references still start from its own root.
        functions[f"function{index}"] = f'{head} {_arguments(tool.function)} "}}"'

    rules = {"start": "calls" if answer is None else f"calls | {_json(answer)}"}
    if call_format is CallFormat.LLAMA3:
        rules["calls"] = "function"
    else:
        # A model that has only been told of the format tends to repeat its call for as long as it may.
        several = offer.parallel and call_format is CallFormat.HERMES
        rules["calls"] = r'call ("\n" call)*' if several else "call"
        rules["call"] = rf'{tag(OPEN)} "\n" function "\n" {tag(CLOSE)}'
    return _lark(rules | {"function": " | ".join(functions), **functions})


def strict_arguments_grammar(offer: Offer, special_id: Callable[[str], int | None]) -> str | None:
    """The grammar of free text in which any call to a strict tool has valid arguments, or None if no tool is strict.

    A lazy lexeme ends at its first match, and then wins over those that could go on, so it acts as a trigger.
    """
    rules, calls = {"name_key[lazy]": r'/(?s:.*)"name"\s*:/', "TEXT": "/(?s:.+)/"}, []
    for index, tool in enumerate(offer.tools):
        if tool.function.strict:
            name = tool.function.name.replace(".", r"\.")
            rules[f"head{index}[lazy]"] = rf'/\s*"{name}"\s*,\s*"(arguments|parameters)"\s*:/'
            calls.append(f'head{index} " " {_arguments(tool.function)}')
    if not calls:
        return None
    markers = [f"TEXT? <[{token}]>" for token in map(special_id, _MARKERS) if token is not None]
    rules |= {"piece": " | ".join(["name_key call?", *markers]), "call": " | ".join(calls)}
    return _lark({"start": "piece* TEXT?"} | rules)


def _arguments(function: Function) -> str:
    parameters = {"type": "object", **function.parameters}
    if parameters["type"] != "object":
        raise ApiError(f'the parameters of {function.name} must have "type": "object"', param="tools")
    return _json(parameters)


def _lark(rules: dict[str, str]) -> str:
    grammar = "".join(f"{name}: {body}\n" for name, body in rules.items())
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise ApiError(f"the tools' schemas have over {MAX_GRAMMAR_CHARS} characters; offer fewer", param="tools")
    return grammar


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT})}"
