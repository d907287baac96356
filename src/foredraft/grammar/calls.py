"""The grammar of an answer that may, or must, call tools."""

from __future__ import annotations

import json
from dataclasses import replace

from foredraft.chat.calls import call_rules
from foredraft.chat.offers import Offer
from foredraft.errors import RequestError
from foredraft.grammar.compiler import JSON_LAYOUT, GrammarCompiler
from foredraft.grammar.matcher import Grammar
from foredraft.grammar.schemas import enforceable_schema, schema_text
from foredraft.text.dialect import Dialect


def reply_grammar(
    compiler: GrammarCompiler, dialect: Dialect, offer: Offer, schema: object, regex: object
) -> Grammar | None:
    """With tools and a schema, the answer is calls or that JSON. A `regex` leaves no room for calls."""
    if not offer.tools or (regex is not None and not offer.required):
        return compiler.compile(json_schema=schema, regex=regex)
    answer = None
    if schema is not None and not offer.required:
        answer = f"%json {json.dumps({'x-guidance': JSON_LAYOUT} | json.loads(schema_text(schema)))}"
    try:
        rules = call_rules(
            dialect.call_format,
            offer.tools,
            dialect.tokenizer.special_ids,
            required=offer.required,
            parallel=offer.parallel,
            answer=answer,
            enforceable=enforceable_schema,
        )
    except RequestError as error:
        raise RequestError(str(error), option="tools") from None
    if rules is None:
        return None
    lark = "".join(f"{name}: {body}\n" for name, body in ({"start": "calls_reply"} | rules).items())
    grammar = compiler.compile(regex=regex, lark=lark)
    return grammar and replace(grammar, has_calls=True)
