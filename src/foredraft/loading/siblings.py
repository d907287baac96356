"""The small relative that drafts for a model of a known family."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

from foredraft.loading.opened import OpenedModel


@dataclass(frozen=True)
class Family:
    """Known by its architecture and vocabulary, so that fine-tunes and local copies are recognised too."""

    model_type: str
    vocab_sizes: tuple[int, ...]
    chat: str
    base: str
    draft_parameters: int


_FAMILIES = (
    Family("llama", (49_152,), "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", 135_000_000),
    Family("llama", (128_256,), "meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B", 1_240_000_000),
    Family("qwen2", (151_936, 152_064), "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B", 494_000_000),
    Family("qwen3", (151_936,), "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base", 596_000_000),
    Family("gpt2", (50_257,), "distilbert/distilgpt2", "distilbert/distilgpt2", 82_000_000),
)
_LARGEST_SHARE = 0.7


def sibling_of(checkpoint: OpenedModel, parameters: int, *, chat: bool) -> str | None:
    """The Hub id of a clearly smaller model of the same family, if one is known."""
    config = checkpoint.config
    for family in _FAMILIES:
        if family.model_type == config.model_type and config.get("vocab_size") in family.vocab_sizes:
            if family.draft_parameters > _LARGEST_SHARE * parameters:
                return None
            # Qwen's base models carry a chat template too.
            is_base = not chat or PurePath(checkpoint.name).name.lower().endswith("-base")
            return family.base if is_base else family.chat
    return None
