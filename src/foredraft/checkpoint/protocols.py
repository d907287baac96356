"""What the rest of Foredraft knows about a checkpoint, whatever format it is stored in."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.dtypes import DType
from foredraft.checkpoint.generation import GenerationSettings
from foredraft.text import Tokenizer


@runtime_checkable
class Checkpoint(Protocol):
    """A stored model: its settings, tokenizer and weights. Only `weights` reads anything large."""

    name: str
    config: Config
    generation: GenerationSettings
    quantised: bool = False
    gguf_file: Path | None = None
    """Where the weights are, if they are in GGUF, which only our own executors read."""

    def tokenizer(self) -> Tokenizer:
        """The tokenizer, with its chat template."""

    def weights(self) -> Weights:
        """Open the weights, downloading them first if need be."""

    def version(self) -> list[Any]:
        """JSON data that identifies the downloaded weights, and changes if they are saved again."""


class Weights(Protocol):
    """A checkpoint's tensors under their Hugging Face names, read on demand. Several threads may read at once."""

    misindexed: frozenset[str] = frozenset()
    """The tensors that a shard index lists but no shard holds, or the reverse."""

    @property
    def names(self) -> list[str]: ...

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def dtype(self, name: str) -> DType:
        """The type of the values that `read_rows` returns."""

    def published_dtype(self, name: str) -> DType:
        """The type that the model was published in. It differs from `dtype` where an adapter is merged in float32."""

    def read(self, name: str) -> NDArray[np.float32]:
        """The whole tensor, as float32."""

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """A matrix's rows `[start:stop]`: float32, uint16 bit patterns for bf16 and f16, or the bytes of blocks.

        A stack of matrices counts as one, with all their rows.
        """

    def close(self) -> None: ...

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
