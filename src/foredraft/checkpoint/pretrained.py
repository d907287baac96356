"""A checkpoint in the layout that transformers' `save_pretrained` writes."""

from __future__ import annotations

from typing import Any

from foredraft.checkpoint import layout
from foredraft.checkpoint.folder import Folder
from foredraft.checkpoint.generation import read_generation_settings
from foredraft.checkpoint.protocols import Checkpoint, Weights
from foredraft.checkpoint.tensor_files import SafetensorsWeights
from foredraft.text import Tokenizer


class FolderCheckpoint(Checkpoint):
    """config.json, tokenizer files and safetensors, in a local folder or a Hub snapshot."""

    def __init__(self, folder: Folder) -> None:
        layout.check_tokenizer(folder)
        self.folder = folder
        self.name = folder.name
        self.config = folder.read_config(layout.CONFIG)
        layout.check_config(self.config)
        generation = folder.read_config(layout.GENERATION_CONFIG) if layout.GENERATION_CONFIG in folder.files else None
        self.generation = read_generation_settings(self.config, generation)

    @property
    def has_chat_template(self) -> bool:
        return layout.has_chat_template(self.folder)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder.path, self.name)

    def weights(self) -> Weights:
        shards = layout.shards_of(self.folder)
        self.folder.fetch_weights(shards)
        return SafetensorsWeights(self.folder, shards)

    def version(self) -> list[Any]:
        return self.folder.version()
