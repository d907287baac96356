"""Markers, the tokens that give a chat its structure, and telling a template's own from those that a message spells.

A template may cut, join and rewrite text, so searching the messages for markers is not enough. Instead the chat is
rendered a second time, with the brackets in its messages masked. The markers that remain are the template's.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from os.path import commonprefix
from typing import Any

from foredraft.chat.messages import REASONING_KEYS
from foredraft.chat.templates import Chat
from foredraft.errors import RequestError

_BRACKETS = "<>[]|\N{FULLWIDTH VERTICAL LINE}"
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_ /]+\]")
# Templates write these around plain turns too, but they only divide a turn, and messages rightly hold them.
_WITHIN_A_TURN = re.compile("think|thought|reason|tool_call|tool_response|tools>", re.IGNORECASE)
_SAMPLE_ROLES = (["user"], ["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"])
_AUTHORS = ("system", "developer", "assistant")
_PROSE = ("content", *REASONING_KEYS)
# Ideographs and Hangul, the rarest first: printable, caseless and not blank, so a template passes them on as they are.
_STAND_INS = (range(0x3400, 0x4DB6), range(0xAC00, 0xD7A4), range(0x4E00, 0x9FA6))


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of the words. It is a trie, so thousands cost little more than one."""

    def trie(words: list[str]) -> str:
        prefix = commonprefix(words)  # noqa: RUF071 - these are not paths
        endings = [word[len(prefix) :] for word in words]
        branches = [trie(list(group)) for first, group in groupby(endings, lambda ending: ending[:1]) if first]
        optional = "?" if "" in endings else ""
        return re.escape(prefix) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")

    pattern = trie(sorted(set(words)))
    return re.compile(f"({pattern})" if pattern else r"\A(?!)")


class Markers:
    """The markers of one template: the tokenizer's special tokens, and any other added token that delimits a turn.

    `chat` is any chat with that template, and `named` the tokens that it knows by name, such as `bos_token`.
    """

    def __init__(self, chat: Chat, named: Mapping[str, str], added: Collection[str], special: Collection[str]) -> None:
        samples = _sample_chats(chat, named) or chat.template
        between_turns = {token for token in added if token in samples and not _WITHIN_A_TURN.search(token)}
        ends = {named.get(name) for name in ("bos_token", "eos_token", "pad_token")}
        of_turns = {token for token in between_turns if token in special or re.search(r"[^\w\s▁]", token)}
        of_turns |= {token for token in special if token in ends}
        self.tokens = frozenset(token for token in {*special, *of_turns} if token.strip())
        self.pattern = any_of(self.tokens)
        tags = {tag for tag in {*added, *_TAG.findall(chat.template)} if _has_bracket(tag)}
        self.in_data = _Forbidden(self.tokens, tags)
        self.in_prose = _Forbidden(of_turns & self.tokens, tags)
        """What the system and the assistant may not write. Their thoughts and calls may need other special tokens."""
        brackets = [bracket for bracket in _BRACKETS if any(bracket in token for token in self.tokens)]
        self.signs = brackets + sorted(token for token in self.tokens if not _has_bracket(token))
        """No marker can be spelt without one of these."""


class _Forbidden:
    """The markers that one kind of text may not hold, and the tags that stay unmasked as a template may seek them."""

    def __init__(self, markers: Collection[str], tags: Collection[str]) -> None:
        self._markers = markers
        self._tags = tags

    @cached_property
    def markers(self) -> re.Pattern[str]:
        return any_of(self._markers)

    @cached_property
    def harmless(self) -> re.Pattern[str]:
        spelt = "\0".join(self._markers)
        return any_of(tag for tag in self._tags if tag not in spelt and not self.markers.search(tag))


class MaskedChat:
    """A chat in which rare characters stand in for whatever could spell a marker. `text` is what the chat renders."""

    def __init__(self, chat: Chat, text: str, markers: Markers) -> None:
        self._markers = markers
        self._stand_ins = _stand_ins([sign for sign in markers.signs if sign in text], text)
        self._sign = any_of(self._stand_ins)
        self._changed = self._quotes_marker = False
        try:
            self._chat = replace(chat, variables={key: self._variable(key, v) for key, v in chat.variables.items()})
        except RecursionError:
            raise RequestError("the messages or tools are nested too deeply; flatten them") from None
        self._text = text

    def split(self) -> list[str] | None:
        """The prompt as text and the template's markers by turns, or None if it holds no markers but those."""
        if not self._changed:
            return None
        try:
            parts = self._markers.pattern.split(self._chat.render())
        except RequestError:
            if self._quotes_marker:
                raise
            return None
        if parts[1::2] == self._markers.pattern.findall(self._text):
            return None
        parts[::2] = map(self._unmasked, parts[::2])
        # A template that looks at brackets may write other markers once they are masked. That alone is no forgery.
        return parts if self._quotes_marker or "".join(parts) == self._text else None

    def _variable(self, name: str, value: Any) -> Any:
        if name == "messages":
            return [self._message(message) for message in value]
        return value if name.endswith("_token") else self._masked(value, self._markers.in_data)

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        data = self._markers.in_data
        prose = self._markers.in_prose if message["role"] in _AUTHORS else data
        return {
            self._masked(key, data): self._masked(value, prose if key in _PROSE else data)
            for key, value in message.items()
        }

    def _masked(self, value: Any, forbidden: _Forbidden) -> Any:
        if isinstance(value, str):
            return self._masked_text(value, forbidden) if self._sign.search(value) else value
        if isinstance(value, Mapping):
            return {self._masked(key, forbidden): self._masked(item, forbidden) for key, item in value.items()}
        return [self._masked(item, forbidden) for item in value] if isinstance(value, list | tuple) else value

    def _masked_text(self, text: str, forbidden: _Forbidden) -> str:
        parts = forbidden.harmless.split(text)
        for sign, stand_in in self._stand_ins.items():
            parts[::2] = [part.replace(sign, stand_in) for part in parts[::2]]
        masked = "".join(parts)
        self._changed |= masked != text
        self._quotes_marker = self._quotes_marker or bool(forbidden.markers.search(text))
        return masked

    def _unmasked(self, text: str) -> str:
        for sign, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, sign).replace(_escaped(stand_in), _escaped(sign))
        return text


def _sample_chats(chat: Chat, named: Mapping[str, str]) -> str:
    """What a template writes for short chats with every role."""
    texts, fixed = [], {**named, "documents": None, "add_generation_prompt": False}
    for roles in _SAMPLE_ROLES:
        messages = [{"role": role, "content": "x", "name": "x", "tool_call_id": "123456789"} for role in roles]
        for tools in (None, list[Any]()):  # a template for tools may insist on a list
            variables = {**fixed, "messages": messages, "tools": tools}
            with suppress(RequestError):
                texts.append(replace(chat, variables=variables, continuing=False).render(100_000))
                break
    return "".join(texts)


def _stand_ins(signs: list[str], text: str) -> dict[str, str]:
    """For each sign, a character that `text` does not hold, even as a JSON escape."""
    used = set(text).union(chr(int(code, 16)) for code in set(re.findall(r"\\u([0-9a-f]{4})", text)))
    chosen = dict(zip(signs, (each for each in map(chr, chain(*_STAND_INS)) if each not in used), strict=False))
    if len(chosen) < len(signs):
        raise RequestError("the messages hold every CJK character, so none is free to mask markers; send fewer")
    return chosen


def _has_bracket(text: str) -> bool:
    return any(bracket in text for bracket in _BRACKETS)


def _escaped(text: str) -> str:
    """`text` as `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(text)[1:-1]
