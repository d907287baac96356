"""Finding a target's draft head, and attaching one to it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foredraft.backends import Deployment
from foredraft.checkpoint import Weights
from foredraft.checkpoint.heads import TOKEN_MAP
from foredraft.core import Model
from foredraft.drafters import BlockHeadSource, HeadSource, ReducedVocabulary, SameVocabulary, TargetState
from foredraft.drafters.heads import LONGEST_SHORTLIST
from foredraft.drafters.vocabulary import Vocabulary
from foredraft.errors import ModelError
from foredraft.loading.opened import OpenedModel
from foredraft.loading.siblings import is_base_model
from foredraft.models.families import text_config
from foredraft.models.heads import Head

# By the target's model_type, hidden_size and num_hidden_layers. Each is published by the model's maker or the method's
# authors, for the model that is tuned for chat.
_PUBLISHED = {
    ("gemma4_text", 1536, 35): "google/gemma-4-E2B-it-assistant",
    ("gemma4_text", 2560, 42): "google/gemma-4-E4B-it-assistant",
    ("gemma4_text", 2816, 30): "google/gemma-4-26B-A4B-it-assistant",
    ("gemma4_text", 5376, 60): "google/gemma-4-31B-it-assistant",
    ("gpt_oss", 2880, 24): "z-lab/gpt-oss-20b-DFlash",
    ("qwen3_5_text", 2560, 32): "z-lab/Qwen3.5-4B-DFlash",
    ("qwen3_5_text", 4096, 32): "z-lab/Qwen3.5-9B-DFlash",
}


def published_head(model: OpenedModel, *, chat: bool) -> str | None:
    """The Hub id of a head for this model, if one is known."""
    config = text_config(model.config)
    shape = config.model_type, config.get("hidden_size"), config.get("num_hidden_layers")
    found = next((name for known, name in _PUBLISHED.items() if known == shape), None)
    return None if is_base_model(model, chat=chat) else found


@dataclass(frozen=True)
class AttachedHead:
    """A target that keeps a head's states, and the head's step."""

    target: Deployment
    step: Model
    head: Head
    vocabulary: Vocabulary

    def source(self, target: TargetState) -> HeadSource:
        output = self.head.step.output
        trimmed = output.weights == self.head.target.head and not output.cap
        trimmed &= self.step.vocab_size > LONGEST_SHORTLIST
        if self.head.block:
            return BlockHeadSource(self.step, self.vocabulary, target, self.head.block, trimmed=trimmed)
        return HeadSource(self.step, self.vocabulary, target, trimmed=trimmed)


def vocabulary_of(head: Head, weights: Weights, name: str) -> Vocabulary:
    """A head reads the target's tokens, and may guess among fewer."""
    own, targets, stored = head.step.vocab_size, head.target.vocab_size, f"draft.{TOKEN_MAP}"
    if own == targets:
        return SameVocabulary(targets)
    if stored in weights and weights.shape(stored) == (own,):
        ids = weights.read(stored) + np.arange(own)
        if ((ids >= 0) & (ids < targets)).all():
            return ReducedVocabulary(ids.astype(np.int64), targets)
    raise ModelError(f"{name}: {TOKEN_MAP} does not map its {own} tokens to the target's; fetch or export it again")
