"""A model in one GGUF file, or in the parts of a split one."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.dtypes import is_quantised
from foredraft.checkpoint.generation import GenerationSettings, read_generation_settings
from foredraft.checkpoint.gguf.architectures import ARCHITECTURES
from foredraft.checkpoint.gguf.files import TensorReader, read_parts
from foredraft.checkpoint.gguf.header import unreadable
from foredraft.checkpoint.gguf.heads import HEADS, HeadHyperparameters, holds_only_mtp, mtp
from foredraft.checkpoint.gguf.hyperparameters import Hyperparameters
from foredraft.checkpoint.gguf.names import views_of
from foredraft.checkpoint.gguf.ollama_forms import in_usual_form
from foredraft.checkpoint.gguf.vocabulary import Vocabulary
from foredraft.checkpoint.gguf.weights import GgufWeights
from foredraft.checkpoint.protocols import Checkpoint, Weights
from foredraft.errors import ModelError
from foredraft.text import Tokenizer
from foredraft.text.files import TokenizerFiles

_HEADER = "its GGUF header"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_IGNORED = ("general.sampling.xtc_probability", "general.sampling.mirostat", "tokenizer.ggml.suppress_tokens")


class GgufCheckpoint(Checkpoint):
    """`path` is the file, or any of its parts. `sampling` overrides its defaults, with transformers' keys."""

    def __init__(self, path: Path, name: str, sampling: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self.gguf_file = path
        self._header = in_usual_form(read_parts(path, name))
        metadata = Config(self._header.metadata, name, _HEADER)
        architecture = _architecture(metadata)
        file: Hyperparameters
        if architecture in HEADS:
            file = own = HeadHyperparameters(self._header, metadata, architecture)
            config, naming = HEADS[architecture](own)
        else:
            file = Hyperparameters(self._header, metadata, architecture)
            config, naming = mtp(file) if holds_only_mtp(file) else ARCHITECTURES[architecture](file)
        self._views = views_of(self._header, naming, config.get("head_dim", 0), file.drafting_layers(), name)
        self._vocabulary = Vocabulary(metadata)
        self.has_chat_template = bool(metadata.get("tokenizer.chat_template"))

        sizes: Counter[str] = Counter()
        for view in self._views.values():
            sizes[view.tensor.dtype] += math.prod(view.shape)
        self.quantised = any(map(is_quantised, sizes.keys() - {"i64"}))
        usual = sizes.most_common(1)[0][0]
        self.config = Config(config | {"dtype": "float32" if usual == "f32" else usual}, name, _HEADER)
        self.generation = self._generation(metadata, sampling or {})

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_files(), self.name)

    def tokenizer_files(self) -> TokenizerFiles:
        return self._vocabulary.files()

    def weights(self) -> Weights:
        return GgufWeights(self._views, TensorReader(self._header, self.name), self.name)

    def version(self) -> list[Any]:
        try:
            paths = sorted({tensor.path.resolve() for tensor in self._header.tensors.values()})
            return [(str(path), path.stat().st_size, path.stat().st_mtime) for path in paths]
        except OSError as error:
            raise unreadable(self.name, error) from error

    def _generation(self, metadata: Config, overrides: Mapping[str, Any]) -> GenerationSettings:
        stated = {key: metadata.get(f"general.sampling.{own}") for key, own in _SAMPLING.items()}
        settings = read_generation_settings(self.config, Config({**stated, **overrides}, self.name, _HEADER))
        ignored = [*settings.ignored, *filter(metadata.get, _IGNORED)]
        return dataclasses.replace(settings, eos_token_ids=self._vocabulary.end_tokens(), ignored=ignored)


def _architecture(metadata: Config) -> str:
    name, kind = metadata.source, metadata.get("general.type")
    if kind == "adapter":
        raise ModelError(f"{name} is a LoRA adapter in GGUF; give the model, and the adapter as peft saved it")
    if kind == "imatrix":
        raise ModelError(f"{name} is only an importance matrix; give the model's own GGUF file")
    architecture = metadata.text("general.architecture")
    if kind in ("mmproj", "projector") or architecture == "clip":
        raise ModelError(f"{name} is only a vision or audio projector; give the language model's GGUF file")
    if architecture not in ARCHITECTURES and architecture not in HEADS:
        raise ModelError(
            f"{name}: the {architecture!r:.40} architecture is not supported in a GGUF file; "
            "use the model's safetensors checkpoint, which transformers may run"
        )
    return architecture
