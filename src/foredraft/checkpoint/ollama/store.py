"""Ollama's store. `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, and each is a file in `blobs/`."""

from __future__ import annotations

import difflib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from foredraft.checkpoint.layout import OLLAMA_PREFIX
from foredraft.errors import ModelError

_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
"""The user's own, and that of the service on Linux."""
_DEFAULT_PLACE = ("registry.ollama.ai", "library")
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MEDIA_TYPE = "application/vnd.ollama.image."
_MOST_BYTES = 16_000_000
"""Of a manifest, and of any layer but the weights."""


@dataclass(frozen=True)
class Manifest:
    store: Path
    place: tuple[str, ...]
    """The host, namespace, model and tag."""

    @property
    def short_name(self) -> str:
        """As `ollama list` shows it."""
        host, namespace, model, tag = self.place
        prefix = [host, namespace] if host != _DEFAULT_PLACE[0] else [namespace] * (namespace != _DEFAULT_PLACE[1])
        return "/".join([*prefix, f"{model}:{tag}"])

    @property
    def name(self) -> str:
        return OLLAMA_PREFIX + self.short_name

    @cached_property
    def layers(self) -> dict[str, list[Path]]:
        """The files by kind, such as "model" or "params". The manifest's own "config" is among them."""
        manifest = self._object(self.store.joinpath("manifests", *self.place), "manifest")
        listed, config = manifest.get("layers") or [], manifest.get("config")
        if not isinstance(listed, list) or not all(isinstance(layer, dict) for layer in listed):
            raise self.damaged("manifest")
        layers = {"config": [self._blob(config)]} if isinstance(config, dict) and config.get("digest") else {}
        for layer in listed:
            layers.setdefault(str(layer.get("mediaType")).removeprefix(_MEDIA_TYPE), []).append(self._blob(layer))
        return layers

    def text(self, kind: str) -> str:
        """A layer's text, which is empty if there is no such layer."""
        return self._text(self.layers[kind][-1], f"{kind} layer") if kind in self.layers else ""

    def settings(self, kind: str) -> dict[str, Any]:
        return self._object(self.layers[kind][-1], f"{kind} layer") if kind in self.layers else {}

    def damaged(self, what: str, problem: str = "damaged") -> ModelError:
        return ModelError(f"{self.name}: its {what} is {problem}; run `ollama pull {self.short_name}`")

    def _blob(self, layer: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise self.damaged("manifest", "damaged: a layer has no valid digest")
        return self.store / "blobs" / f"sha256-{digest[1]}"

    def _object(self, path: Path, what: str) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(self._text(path, what)), dict):
                return value
        raise self.damaged(what)

    def _text(self, path: Path, what: str) -> str:
        try:
            if not path.is_file():
                raise self.damaged(what, "missing")
            if path.stat().st_size > _MOST_BYTES:
                raise self.damaged(what, f"over the limit of {_MOST_BYTES // 10**6} MB")
            return path.read_bytes().decode(errors="replace")
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read {path} ({error.strerror}); check its permissions") from error


def manifests() -> list[Manifest]:
    """Every model. A name that is in two stores means the first."""
    found: dict[str, Manifest] = {}
    for store in _stores():
        with suppress(OSError):
            for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
                manifest = Manifest(store, path.parts[-4:])
                found.setdefault(manifest.name, manifest)
    return list(found.values())


def find_manifest(name: str) -> Manifest:
    """`name` is `[[HOST/]NAMESPACE/]MODEL[:TAG]`, in any case."""
    *place, last = name.split("/")
    model, _, tag = last.partition(":")
    if not model or len(place) > len(_DEFAULT_PLACE):
        raise ModelError(f"{name!r:.100} is not a name of Ollama's; give one like {OLLAMA_PREFIX}llama3.2:3b")
    wanted = "/".join([*_DEFAULT_PLACE[: len(_DEFAULT_PLACE) - len(place)], *place, model, tag or "latest"]).lower()
    stored = manifests()
    for manifest in stored:
        if "/".join(manifest.place).lower() == wanted:
            return manifest
    for store in _stores():
        try:
            os.listdir(store / "manifests")  # noqa: PTH208 (iterdir is lazy)
        except PermissionError as error:
            raise ModelError(f"cannot read Ollama's store at {store}; join the group that owns it") from error
        except OSError:
            continue
    names = [manifest.name for manifest in stored if manifest.place[2].lower() == model.lower()]
    names = names or difflib.get_close_matches(OLLAMA_PREFIX + name, [manifest.name for manifest in stored], 1, 0.8)
    other = f"use {' or '.join(names[:4])}" if names else "set OLLAMA_MODELS to the store that has it"
    where = " or ".join(map(str, _stores()))
    raise ModelError(f"Ollama has no {name:.100} in {where}; run `ollama pull {name:.100}`, or {other}")


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(store)).absolute() for store in ([chosen] if chosen else _STORES)]  # noqa: PTH111
