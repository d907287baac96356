"""The small published models that draft for larger ones."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import PurePath

from foredraft.loading.opened import OpenedModel
from foredraft.models.families import text_config


@dataclass(frozen=True)
class _Sibling:
    """A family is known by its architecture and vocabulary, so that fine-tunes and local copies are recognised too."""

    model_types: tuple[str, ...]
    vocab_sizes: tuple[int, ...]
    smallest_target: float
    """In the parameters that a token uses. Below it the sibling is too slow, or the target's int4 copy does better."""
    chat: str
    base: str


_SMOLLM2 = _Sibling(("llama",), (49_152,), 0.2e9, "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M")
_SIBLINGS = (
    _SMOLLM2,
    _Sibling(("llama",), (128_256,), 1.8e9, "meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B"),
    _Sibling(("qwen2",), (151_936, 152_064), 0.7e9, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B"),
    _Sibling(("qwen3", "qwen3_moe", "qwen3_next"), (151_936,), 0.85e9, "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base"),
    _Sibling(("qwen3_5_text", "qwen3_5_moe_text"), (248_320,), 2.5e9, "Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-0.8B-Base"),
    _Sibling(("lfm2", "lfm2_moe"), (65_536,), 1e9, "LiquidAI/LFM2.5-350M", "LiquidAI/LFM2.5-350M-Base"),
    _Sibling(("gpt2",), (50_257,), 0.12e9, "distilbert/distilgpt2", "distilbert/distilgpt2"),
    _Sibling(
        ("granite", "granitemoehybrid"),
        (100_352,),
        1.4e9,
        "ibm-granite/granite-4.0-350m",
        "ibm-granite/granite-4.0-350m-base",
    ),
    _Sibling(("gemma3_text",), (262_144, 262_208), 0.9e9, "google/gemma-3-270m-it", "google/gemma-3-270m"),
    _Sibling(("gemma4_text", "gemma4_unified_text"), (262_144,), 10e9, "google/gemma-4-E2B-it", "google/gemma-4-E2B"),
    _Sibling(
        ("ministral3",),
        (131_072,),
        12e9,
        "mistralai/Ministral-3-3B-Instruct-2512-BF16",
        "mistralai/Ministral-3-3B-Base-2512",
    ),
    _Sibling(("olmo2", "olmo3"), (100_278, 100_352), 6e9, "allenai/OLMo-2-0425-1B-Instruct", "allenai/OLMo-2-0425-1B"),
)
_GEMMA_VOCAB_SIZE = 262_144
"""Its multimodal configs leave the size out."""
_SMALLEST_FOR_A_STRANGER = 1_500_000_000
"""Bytes that the target reads in a pass. A stranger guesses less well than a sibling, so it may cost only a tenth."""


def sibling_of(model: OpenedModel, parameters: int, *, chat: bool) -> str | None:
    """The Hub id of a clearly smaller model of the same family, if one is known."""
    config = text_config(model.config)
    vocab_size = config.get("vocab_size")
    if vocab_size is None and config.model_type.startswith("gemma"):
        vocab_size = _GEMMA_VOCAB_SIZE
    for sibling in _SIBLINGS:
        if config.model_type in sibling.model_types and vocab_size in sibling.vocab_sizes:
            is_base = is_base_model(model, chat=chat)
            return None if parameters < sibling.smallest_target else sibling.base if is_base else sibling.chat
    return None


def is_base_model(model: OpenedModel, *, chat: bool) -> bool:
    """Qwen's base models carry a chat template too. An adapter's name follows a plus."""
    return not chat or bool(re.search(r"-base\b", PurePath(model.name.partition("+")[0]).name.lower()))


def stranger_for(weight_bytes: int, *, chat: bool) -> str | None:
    """The Hub id of a model so small that it can pay for this target even with another tokenizer."""
    return None if weight_bytes < _SMALLEST_FOR_A_STRANGER else _SMOLLM2.chat if chat else _SMOLLM2.base
