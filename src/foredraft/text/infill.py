"""Filling in the middle: a model's tokens for it, and the prompt that asks for the text between two others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_CODESTRAL = ("[PREFIX]", "[SUFFIX]")
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|EOT|>", "▁<EOT>", "<EOT>", "[MIDDLE]"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<repo_name>", "<reponame>"),
)
"""Besides a model's own end tokens, and its markers: whatever begins another file or pads this one."""


@dataclass(frozen=True)
class InfillTokens:
    prefix: int
    suffix: int
    middle: int | None
    """None for Codestral, which reads the suffix first and then simply continues the prefix."""
    ends: frozenset[int]

    def prompt(self, before: list[int], after: list[int]) -> list[int]:
        if self.middle is None:
            return [self.suffix, *after, self.prefix, *before]
        return [self.prefix, *before, self.suffix, *after, self.middle]


def find_infill_tokens(ids: Mapping[str, int], declared: Mapping[str, int]) -> InfillTokens | None:
    """`ids` is the vocabulary. `declared` is what a GGUF file says, by role: pre, suf, mid, pad, rep and sep."""
    ends = {*declared.values(), *(ids[text] for text in _ENDS if text in ids)}
    if all(text in ids for text in _CODESTRAL):
        prefix, suffix = (ids[text] for text in _CODESTRAL)
        return InfillTokens(prefix, suffix, None, frozenset({prefix, suffix, *ends}))
    candidates = [list(map(declared.get, ("pre", "suf", "mid"))), *(list(map(ids.get, texts)) for texts in _SPELLINGS)]
    for candidate in candidates:
        match candidate:
            case [int(prefix), int(suffix), int(middle)]:
                return InfillTokens(prefix, suffix, middle, frozenset({prefix, suffix, middle, *ends}))
    return None
