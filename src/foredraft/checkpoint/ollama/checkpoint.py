"""A GGUF file in Ollama's store, with what the other layers of its manifest say."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.generation import read_generation_settings
from foredraft.checkpoint.gguf import GgufCheckpoint
from foredraft.checkpoint.ollama.store import Manifest
from foredraft.errors import ModelError
from foredraft.text.files import TokenizerFiles

log = logging.getLogger("foredraft")

_SAMPLING = {key: key for key in ("temperature", "top_k", "top_p", "min_p")} | {"repeat_penalty": "repetition_penalty"}
_PENALTIES = ("presence_penalty", "frequency_penalty")
_NEUTRAL = {"seed": -1, "num_predict": -1, "typical_p": 1, "tfs_z": 1, "mirostat": 0, "repeat_last_n": -1}
_RESOURCES = re.compile(r"num_(ctx|keep|batch|gpu|thread)|main_gpu|use_m(map|lock)|numa|low_vram|draft_num_predict")
_KNOWN_LAYERS = ("config", "model", "params", "system", "template", "prompt", "license", "projector", "draft", "embed")
_BARE_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\}\s*)?")
_NO_CHAT = (
    "its chat format is only in Ollama's own language; "
    "for chat use the model's GGUF file from the Hub, as owner/model-GGUF, or give a raw prompt"
)


class OllamaCheckpoint(GgufCheckpoint):
    def __init__(self, manifest: Manifest) -> None:
        path, params = _weights_of(manifest), manifest.settings("params")
        sampling = {ours: params[own] for own, ours in _SAMPLING.items() if params.get(own) is not None}
        stated = Config(params | sampling, manifest.name, "its parameters")
        read_generation_settings(Config({}, manifest.name), stated)  # so that an error names the right place
        super().__init__(path, manifest.name, sampling)

        stops = params.get("stop") or []
        if not isinstance(stops, list) or not all(isinstance(stop, str) for stop in stops):
            raise stated.invalid("stop", "a list of strings")
        penalties = {key: value for key in _PENALTIES if (value := stated.number(key, default=0.0))}
        self.generation = dataclasses.replace(
            self.generation,
            sampling_defaults={**self.generation.sampling_defaults, **penalties},
            stops=tuple(stops),
            ignored=[*self.generation.ignored, *_not_applied(manifest, params)],
        )
        self._system = manifest.text("system")
        template = manifest.text("template") or manifest.text("prompt")
        self._has_own_format = bool(manifest.settings("config").get("renderer")) or not _BARE_TEMPLATE.fullmatch(
            template
        )
        self.has_chat_template = self.has_chat_template or self._has_own_format
        if self._system and not self.has_chat_template:
            self.generation.ignored.append("a system prompt")

    def tokenizer_files(self) -> TokenizerFiles:
        files = super().tokenizer_files()
        templates = files.templates
        if self._has_own_format and "default" in templates:
            log.info("Chats with %s follow the model's own template, not Ollama's.", self.name)
        elif self._has_own_format:  # Without a template, the commands would take it for a base model.
            templates = {"default": f"{{{{ raise_exception({_literal(_NO_CHAT)}) }}}}"}
        if self._system:
            templates = {name: _with_system(source, self._system) for name, source in templates.items()}
        return dataclasses.replace(files, templates=templates)


def _weights_of(manifest: Manifest) -> Path:
    name, layers = manifest.name, manifest.layers
    if "adapter" in layers:
        raise ModelError(f"{name} has a LoRA adapter in GGUF, which cannot be merged; use a model with it merged in")
    if not (files := layers.get("model")):
        raise ModelError(
            f"{name} has no GGUF weights on this machine, as a cloud or MLX model has none; pull another tag"
        )
    if len(files) > 1:
        raise ModelError(f"{name} has its weights in {len(files)} layers; give the GGUF files that it was made from")
    try:
        files[0].stat()
    except FileNotFoundError:
        raise manifest.damaged("model layer", "missing") from None
    except OSError:
        pass  # reading it says what is wrong
    return files[0]


def _not_applied(manifest: Manifest, params: dict[str, Any]) -> Iterator[str]:
    for key, value in params.items():
        known = key in (*_SAMPLING, *_PENALTIES, "stop") or _RESOURCES.fullmatch(key)
        if not known and value not in (None, _NEUTRAL.get(key)):
            yield f"{key:.40}"
    yield from (f"a {kind:.60} layer" for kind in manifest.layers if kind not in _KNOWN_LAYERS)


def _with_system(template: str, system: str) -> str:
    """As in Ollama, a chat that begins with a system message of its own keeps that instead."""
    return (
        "{% if messages[0].role not in ('system', " + _literal("developer") + ") %}"
        "{% set messages = [{'role': 'system', 'content': " + _literal(system) + "}] + messages %}"
        "{% endif %}{{ '' }}" + template
    )


def _literal(text: str) -> str:
    """A Jinja string with every character escaped, since a template's source is searched for words and markers."""
    return "'" + "".join(f"\\U{ord(character):08x}" for character in text) + "'"
