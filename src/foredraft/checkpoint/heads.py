"""Recognising a draft head by its config, and reading its tensors beside its target's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.dtypes import DType
from foredraft.checkpoint.protocols import Weights

MTP, EAGLE3, ASSISTANT, DFLASH = "MTP", "EAGLE-3", "Gemma assistant", "DFlash"
TOKEN_MAP = "d2t"
"""The one tensor of integers that is read: how far each of a head's tokens is from the target's id for it."""


def head_kind(config: Config) -> str | None:
    """None for a model that runs alone. A kind that is not one of the four is a head that we do not have."""
    model_type, classes = str(config.get("model_type")), str(config.get("architectures"))
    if method := config.text("speculators_model_type", default=""):
        return EAGLE3 if method == "eagle3" else f"speculators' {method:.40}"
    if model_type in ("gemma4_assistant", "gemma4_unified_assistant"):
        return ASSISTANT
    if model_type in ("qwen3_5_mtp", "qwen3_next_mtp"):
        return MTP
    if config.has("dflash_config") or "DFlash" in classes:
        return DFLASH
    return EAGLE3 if config.has("draft_vocab_size") or "Eagle3" in classes else None


class JoinedWeights(Weights):
    """A target's tensors, and its head's under "draft.". The caller closes both."""

    def __init__(self, target: Weights, head: Weights) -> None:
        self._places = {name: (target, name) for name in target.names}
        for name in head.names:
            usual = name.removeprefix("model.").replace("midlayer.", "layers.0.")
            self._places[f"draft.{usual}"] = head, name

    def close(self) -> None:
        pass

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def shape(self, name: str) -> tuple[int, ...]:
        weights, own = self._places[name]
        return weights.shape(own)

    def dtype(self, name: str) -> DType:
        weights, own = self._places[name]
        return weights.dtype(own)

    def published_dtype(self, name: str) -> DType:
        weights, own = self._places[name]
        return weights.published_dtype(own)

    def read(self, name: str) -> NDArray[np.float32]:
        weights, own = self._places[name]
        return weights.read(own)

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        weights, own = self._places[name]
        return weights.read_rows(own, start, stop)
