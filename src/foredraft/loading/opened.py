"""A model before it is placed on a backend: a checkpoint, or a model that the user has loaded."""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from foredraft.checkpoint import Checkpoint, Config, layout
from foredraft.checkpoint.generation import read_generation_settings
from foredraft.errors import RequestError, shown
from foredraft.text import Tokenizer

if TYPE_CHECKING:
    from foredraft.backends.transformers.library import Network

log = logging.getLogger("foredraft")


class UsersModel:
    """A transformers model that the user loaded, with the name, config and generation settings of a checkpoint."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.name = network.name
        config, generation = network.settings()
        config.pop("auto_map", None)  # the user chose which code to load
        self.config = Config(config, self.name)
        self.generation = read_generation_settings(self.config, Config(generation, self.name, layout.GENERATION_CONFIG))


OpenedModel: TypeAlias = Checkpoint | UsersModel


def check_tokenizer(model: object, tokenizer: object) -> None:
    named = isinstance(model, (str, os.PathLike))
    if named and tokenizer is not None:
        raise RequestError("tokenizer goes with a model that is already loaded; a checkpoint has its own")
    if not named and not hasattr(tokenizer, "save_pretrained"):
        raise RequestError(f"tokenizer is {shown(tokenizer)}; a loaded model needs its own, from AutoTokenizer")


def read_tokenizer(model: OpenedModel, tokenizer: object = None) -> Tokenizer:
    """The model's tokenizer. A user's is saved and read back, so it behaves like a checkpoint's and is not changed."""
    if isinstance(model, Checkpoint):
        return model.tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)  # type: ignore[attr-defined]
        return Tokenizer.load(Path(folder), model.name)


def end_tokens(model: OpenedModel, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that end a reply. A model tuned for chat often keeps its base's configs, which lack the new one."""
    known = model.generation.eos_token_ids | {end for end in [tokenizer.eos_token_id] if end is not None}
    ends = tokenizer.with_end_of_turn(known)
    return ends | _stop_tokens(model, tokenizer, ends)


def _stop_tokens(model: OpenedModel, tokenizer: Tokenizer, ends: frozenset[int]) -> set[int]:
    """The special tokens among the model's stop strings. Any other that is not an end token gets a notice."""
    covered = {tokenizer.token_bytes(end).decode(errors="replace") for end in ends}
    tokens = {stop: tokenizer.special_id(stop) for stop in model.generation.stops if stop not in covered}
    if texts := [shown(stop) for stop, token in tokens.items() if token is None]:
        log.warning("%s stops at %s, which Foredraft does only if given as `stop`.", model.name, ", ".join(texts[:8]))
    return {token for token in tokens.values() if token is not None}
