"""The models that are already on this machine, found by their names alone and without the network."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from foredraft.checkpoint import hub_cache, layout
from foredraft.checkpoint.folder import Folder, files_in
from foredraft.checkpoint.gguf import GgufCheckpoint
from foredraft.checkpoint.ollama import OllamaCheckpoint, manifests
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.checkpoint.quantisations import quantisations_among
from foredraft.errors import ModelError

Wanted: TypeAlias = Callable[[str], bool]
"""Takes a repository's id, Ollama's name for a model, or a file's name up to its quantisation."""


@dataclass(frozen=True)
class Installed:
    name: str
    """What `LLM` takes."""
    kind: str
    """Such as Q4_K_M or "safetensors", or empty if its name does not say."""
    files: list[Path]
    """Those that hold the weights."""
    open: Callable[[], GgufCheckpoint | FolderCheckpoint]
    """Opens this very copy, without asking the Hub for a newer one."""

    @property
    def size(self) -> int:
        with suppress(OSError):
            return sum(file.stat().st_size for file in self.files)
        return 0


def installed(wanted: Wanted = bool, beside: Path | None = None) -> Iterator[Installed]:
    """Those `beside` a file, then those of the Hub's cache, Ollama, llama.cpp and LM Studio."""
    if beside:
        yield from _gguf_files(beside.parent, "*", wanted)
    for repo in filter(wanted, hub_cache.cached_repositories()):
        yield from _safetensors(repo)
        for model, folder in hub_cache.cached_quantisations(repo, "main").items():
            yield _gguf(f"{repo}:{model.tag}", model.kind, folder, model.parts)
    for manifest in manifests():
        if wanted(manifest.name):
            files = []
            with suppress(ModelError):  # opening it says what is wrong
                files = manifest.layers.get("model", [])
            yield Installed(manifest.name, "", files, partial(OllamaCheckpoint, manifest))
    for folder in _download_folders():
        yield from _gguf_files(folder, "**/*", wanted)


def _safetensors(repo: str) -> Iterator[Installed]:
    path = hub_cache.snapshot_folder(repo, hub_cache.cached_commit(repo, "main"))
    with suppress(OSError, ModelError):
        folder = Folder(repo, path, files_in(path))
        shards = layout.shards_of(folder)
        if folder.files >= {layout.CONFIG, *shards}:
            yield Installed(repo, "safetensors", [path / shard for shard in shards], partial(_open_folder, folder))


def _open_folder(folder: Folder) -> FolderCheckpoint:
    layout.check_files(folder.name, folder.files)
    return FolderCheckpoint(folder)


def _gguf_files(folder: Path, pattern: str, wanted: Wanted) -> Iterator[Installed]:
    with suppress(OSError):
        files = [path.relative_to(folder).as_posix() for path in folder.glob(pattern) if layout.is_gguf(path.name)]
        for model in quantisations_among(files):
            if wanted(model.title):
                yield _gguf(str(folder / model.parts[0]), model.kind, folder, model.parts)


def _gguf(name: str, kind: str, folder: Path, parts: Iterable[str]) -> Installed:
    files = [folder / part for part in parts]
    return Installed(name, kind, files, partial(GgufCheckpoint, files[0], name))


def _download_folders() -> list[Path]:
    """llama.cpp's and LM Studio's. Recent releases of llama.cpp use the Hub's cache instead."""
    caches = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folders = (os.environ.get("LLAMA_CACHE") or f"{caches}/llama.cpp", "~/.lmstudio/models")
    return [Path(os.path.expanduser(folder)).absolute() for folder in folders]  # noqa: PTH111 (Path's can raise)
