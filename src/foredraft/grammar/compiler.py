"""Compiling a request's `json_schema` or `regex`. llguidance is imported only on demand."""

from __future__ import annotations

import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING

from foredraft.errors import RequestError, how_to_install, shown
from foredraft.grammar.alphabet import Alphabet
from foredraft.grammar.matcher import Grammar, reason
from foredraft.grammar.schemas import MAX_PROPERTIES, check_regex_length, enforceable_schema, with_enforceable_schemas
from foredraft.grammar.trial import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS, compiles_within_limits
from foredraft.text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from llguidance._lib import JsonCompileOptions

JSON_LAYOUT: JsonCompileOptions = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One layout, so that punctuation is forced, and a model cannot lose itself in white space."""
_ITEMS_IN_ROW = 5 * MAX_PROPERTIES
"""The parser holds four items for each optional property that may come next, and its default stops short of that."""


def require_llguidance(option: str) -> None:
    if find_spec("llguidance") is None:
        raise RequestError(f"{option} needs llguidance; {how_to_install('serve')}")


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def compile(self, *, json_schema: object = None, regex: object = None, lark: str | None = None) -> Grammar | None:
        """The grammar of whichever is given. `lark` is in llguidance's own syntax, and serves to enforce tool calls."""
        choices = {"json_schema": json_schema, "regex": regex, "the tools' grammar": lark}
        given = [name for name, value in choices.items() if value is not None]
        if not given:
            return None
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be combined; give one of them")
        require_llguidance(given[0])
        from llguidance import LLMatcher, LLParserLimits

        try:
            source = _source(json_schema, regex, lark)
            if not compiles_within_limits(source):
                limit = f"{MAX_COMPILE_SECONDS} s or {MAX_COMPILE_BYTES // 2**30} GiB"
                raise _refusal(given[0], f"compiling it takes over {limit}")
            limits = LLParserLimits(max_items_in_row=_ITEMS_IN_ROW, verbose_errors=False)
            start = LLMatcher(self._indexed(), source, log_level=0, limits=limits)
        except RequestError:
            raise
        except ValueError as error:
            raise _refusal(given[0], str(error)) from None
        start.compute_bitmask()  # shows up a grammar that no text matches
        if start.is_error():
            raise _refusal(given[0], start.get_error())
        return Grammar(start, self._vocab_size)

    def _indexed(self) -> LLTokenizer:
        """The vocabulary as a trie, which takes a moment to build."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._index is None:
                self._index = LLTokenizer(TokenizerWrapper(Alphabet(self._tokenizer, self._vocab_size, self._eos_ids)))
            return self._index


def _source(json_schema: object, regex: object, lark: str | None) -> str:
    from llguidance import LLMatcher, regex_to_lark

    if json_schema is not None:
        return LLMatcher.grammar_from_json_schema(enforceable_schema(json_schema), defaults=JSON_LAYOUT)
    if lark is not None:
        return LLMatcher.grammar_from_lark(with_enforceable_schemas(lark))
    if not isinstance(regex, str) or not regex:
        raise RequestError(f"regex is {shown(regex)}; it must be a string that is not empty")
    check_regex_length("regex", regex)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # which llguidance would let pass
        raise RequestError("regex ends with a backslash that escapes nothing; remove or double it")
    return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(regex, use_ascii='d')}/")


def _refusal(option: str, message: str) -> RequestError:
    return RequestError(f"{option} cannot be enforced ({reason(message)}); correct or simplify it")
