"""Structured output: from a JSON Schema or a regular expression to the tokens that may come next."""

from foredraft.grammar.compiler import JSON_LAYOUT, GrammarCompiler, require_llguidance
from foredraft.grammar.matcher import Grammar, MaskAllowance, Matcher

__all__ = ["JSON_LAYOUT", "Grammar", "GrammarCompiler", "MaskAllowance", "Matcher", "require_llguidance"]
