"""A checkpoint with an adapter applied."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from foredraft.checkpoint import layout
from foredraft.checkpoint.adapters.adapter import Adapter
from foredraft.checkpoint.adapters.merging import EMBEDDING, HEAD, MergedWeights
from foredraft.checkpoint.config import Config
from foredraft.checkpoint.generation import read_generation_settings
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.checkpoint.protocols import Checkpoint, Weights
from foredraft.errors import ModelError
from foredraft.text import Tokenizer


class AdaptedCheckpoint(Checkpoint):
    """The base model's config, tokenizer and weights, except where the adapter changes them."""

    def __init__(self, base: Checkpoint, adapter: Adapter, name: str) -> None:
        if base.quantised:
            raise ModelError(
                f"{base.name} is quantised, so an adapter cannot be merged exactly; use its 16-bit weights"
            )
        self.base = base
        self.name = name
        self.gguf_file = base.gguf_file
        self._adapter = adapter
        self.config_changes = _config_changes(adapter)
        self.config = _changed(base.config, self.config_changes)
        self.generation = base.generation
        if layout.GENERATION_CONFIG in adapter.folder.files:
            self.generation = read_generation_settings(
                self.config, adapter.folder.read_config(layout.GENERATION_CONFIG)
            )
        self._own_tokenizer = self._read_tokenizer() if layout.tokenizer_files(adapter.folder.files) else None

    def tokenizer(self) -> Tokenizer:
        return self._own_tokenizer or self.base.tokenizer()

    def weights(self) -> Weights:
        return MergedWeights(self.base, self._adapter, self.config_changes.get("vocab_size"))

    def version(self) -> list[Any]:
        return [self.base.version(), self._adapter.folder.version()]

    def _read_tokenizer(self) -> Tokenizer:
        """An adapter may ship a whole tokenizer or only some of its files, so they are laid over the base's."""
        own = self._adapter.folder
        folders = [self.base.folder, own] if isinstance(self.base, FolderCheckpoint) else [own]
        settings = next((f for f in reversed(folders) if layout.TOKENIZER_CONFIG in f.files), own)
        templates = next((folder for folder in reversed(folders) if layout.has_chat_template(folder)), own)
        with tempfile.TemporaryDirectory() as scratch:
            for folder in folders:
                for file in layout.tokenizer_files(folder.files):
                    if file == layout.TOKENIZER or folder is (templates if "chat_template" in file else settings):
                        Path(scratch, file).parent.mkdir(exist_ok=True)
                        shutil.copyfile(folder.path / file, Path(scratch, file))
            Path(scratch, layout.CONFIG).write_text(json.dumps(_values(self.config)))  # its model type matters
            values = _values(settings.read_config(layout.TOKENIZER_CONFIG))
            values["chat_template"] = templates.read_config(layout.TOKENIZER_CONFIG).get("chat_template")
            Path(scratch, layout.TOKENIZER_CONFIG).write_text(json.dumps(values))
            return Tokenizer.load(Path(scratch), self.name)


def _config_changes(adapter: Adapter) -> dict[str, Any]:
    """An adapter that changes the embedding or the head unties them, and may have added tokens."""

    def is_table(parameter: str) -> bool:
        return bool(EMBEDDING.fullmatch(parameter) or HEAD.fullmatch(parameter))

    whole = [source for name, source in (adapter.saved | adapter.copies).items() if is_table(name)]
    rows = [rows for source in whole for rows in adapter.shapes[source][:1]]
    for module, update in adapter.updates.items():
        if is_table(f"{module}.weight"):
            rows.append(adapter.shapes[update.a][1] if update.is_embedding else adapter.shapes[update.b][0])
    return {"vocab_size": max(rows), "tie_word_embeddings": False} if rows else {}


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    if not changes:
        return config
    values = _values(config) | changes
    if text_config := _values(config.section("text_config")):
        values["text_config"] = text_config | changes
    return Config(values, config.source, config.file)


def _values(config: Config) -> dict[str, Any]:
    return {key: config.get(key) for key in config.keys()}  # noqa: SIM118 (not a dict)
