"""Lark rules for an answer in which a call may begin, but must then be finished.

No expression can span a special token, so the text is taken in stretches between those. Complements are used only on
what starts a stretch: llguidance runs out of fuel on one that looks for many names anywhere in a text.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from foredraft.chat.calls.formats import NAME, WORD, CallFormat, only_at_start
from foredraft.chat.calls.lark import SOME_TEXT, WORD_REGEX, Lark, any_token, escaped


def free_text(lark: Lark, call_format: CallFormat, names: Sequence[str], special: Mapping[str, int]) -> tuple[str, str]:
    """Two rules: for text in which no call has begun, and for text after which one of the `names` begins a call."""
    leads = _leads(lark, call_format)
    anywhere = leads.pop(None, None)
    whole, open_text, before_name = lark.reserve(), lark.reserve(), lark.reserve()

    # `open_text` is text that may go on in any way. `whole` may be followed only by a special token, or by the end.
    in_name = "0-9A-Za-z_." if f"{NAME}:" in call_format.heads[0] else "0-9A-Za-z_.:"
    no_name = lark.terminal(rf"/\s*(?:[{in_name}-]+|[^\s{in_name}-])/ & ~/\s*(?:{'|'.join(map(escaped, names))})/")
    opens = [f"{before_name} {no_name}", *([] if "" in leads else ['""'])]
    if others := any_token(token for text, token in special.items() if text not in leads):
        opens.append(f"{whole} {others}")
    wholes = [f"{open_text} {lark.terminal(SOME_TEXT)}?", rf"{before_name} /\s+/?"]
    befores = [f"{open_text} {lark.lazy(f'/(?s:.*)(?:{anywhere})/')}"] if anywhere else []
    for token, lead in leads.items():
        place = f"{whole} {lark.text(token)}" if token else '""'
        if lead:
            befores.append(rf"{place} /\s*(?:{lead})/")
            no_lead = lark.terminal(rf"{SOME_TEXT} & ~/\s*(?:{lead})(?s:.*)/")
            wholes.append(f"{place} {no_lead}?")
        else:
            befores.append(place)
    for rule, alternatives in ((whole, wholes), (open_text, opens), (before_name, befores)):
        lark.define(rule, " | ".join(alternatives))
    return whole, before_name


def _leads(lark: Lark, call_format: CallFormat) -> dict[str | None, str]:
    """An expression for the text that leads up to a call's name, by the special token that must come before that text.

    In place of a token, an empty string means the start of the reply, and None that the text may come anywhere.
    """
    leads: dict[str | None, dict[str, None]] = {}
    before_name = call_format.heads[0].partition(NAME)[0]
    for opening in (*call_format.openings, *call_format.openings_after_text):
        *earlier, text = lark.split(opening + before_name)
        pieces = [WORD_REGEX if piece == WORD else escaped(piece) for piece in re.findall(r"\w+|\S", text)]
        token = earlier[-1] if earlier else "" if only_at_start(text) else None
        leads.setdefault(token, {})[r"\s*".join(pieces)] = None
    return {token: "" if "" in choices else "|".join(choices) for token, choices in leads.items()}
