"""Opening a model or an adapter by its name.

What reads GGUF or the Hub is imported only when a name calls for it, as both are slow to import.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from foredraft.checkpoint import layout
from foredraft.checkpoint.adapters import AdaptedCheckpoint, Adapter
from foredraft.checkpoint.folder import Folder, files_in
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.checkpoint.protocols import Checkpoint
from foredraft.errors import ModelError

_PATH_LIKE = re.compile(r"^[./~]|\\|/.*/|/$")
_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/(?=[^/]+/)")
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")


Name: TypeAlias = str | os.PathLike[str]

log = logging.getLogger("foredraft")


def open_checkpoint(name: Name, revision: str | None = None, adapter: Name | None = None) -> Checkpoint:
    """Open a model, with a LoRA `adapter` if one is given. Of the weights, only GGUF and an adapter's are downloaded.

    A name is a local path or, if there is none, one of Ollama's or a Hub id. An adapter given as the model finds its
    own base.
    """
    found = _find_model(name, revision)
    if adapter is not None:
        base, opened = _base_model(found), Adapter(_find_adapter(adapter))
        return AdaptedCheckpoint(base, opened, f"{base.name}+{opened.name}")
    if not isinstance(found, Folder):
        return found
    if layout.is_adapter(found.files):
        opened = Adapter(found)
        return AdaptedCheckpoint(_base_of(opened), opened, opened.name)
    if layout.ADAPTER_CONFIG in found.files:  # its weights may have been merged already
        log.warning("%s also holds an adapter, which is applied only if it is given as the adapter.", found.name)
    return FolderCheckpoint(found)


def _base_model(found: Folder | Checkpoint) -> Checkpoint:
    if not isinstance(found, Folder):
        return found
    if layout.is_adapter(found.files):
        raise ModelError(f"{found.name} is itself an adapter, and adapters do not stack; merge it with peft first")
    return FolderCheckpoint(found)


def _base_of(adapter: Adapter) -> Checkpoint:
    remedy = "give the base as the model, and this as the adapter"
    name = adapter.settings.text("base_model_name_or_path", default="")
    if not name:
        raise ModelError(f"{adapter.name} is an adapter that names no base model; {remedy}")
    try:
        return _base_model(_find_model(name, adapter.settings.text("revision", default=None)))
    except ModelError as error:
        raise ModelError(f"cannot open the base of the adapter {adapter.name}: {error}, or {remedy}") from error


def _find_model(name: Name, revision: str | None) -> Folder | Checkpoint:
    text = _checked(name)
    with _reading(text):
        if _expanded(text).exists():
            return _on_disk(text, None, revision)
        if isinstance(name, str) and text.startswith(layout.OLLAMA_PREFIX):
            return _in_ollama(text, revision)
        source, _, tag = text.rpartition(":") if ":" in text else (text, "", "")
        if source and tag and _expanded(source).is_dir():
            return _on_disk(source, tag, revision)
        # A few repositories' names end as a file's does.
        if layout.is_gguf(source) and (
            source.count("/") != 1 or _PATH_LIKE.search(source) or _expanded(source).parent.is_dir()
        ):
            raise ModelError(f"{text}: no such file; check the path, or name a file on the Hub as owner/model:FILE")
    source = _HUB_HOST.sub("", source)
    _check_hub_id(name, source, revision)
    return _on_hub(source, None if tag.lower() in ("", "latest") else tag, revision or "main")


def _find_adapter(name: Name) -> Folder:
    text = _checked(name)
    with _reading(text):
        path = _expanded(text)
        if path.is_file() or text.startswith(layout.OLLAMA_PREFIX):
            raise ModelError(f"{text} is not a folder; give the folder or Hub id of a LoRA that was saved by peft")
        if path.exists():
            folder = Folder(text, path, files_in(path))
            layout.check_adapter_files(text, folder.files)
            return folder
    _check_hub_id(name, text, None)
    from foredraft.checkpoint.hub import open_snapshot

    return open_snapshot(text, "main", layout.check_adapter_files)


def _on_disk(name: str, tag: str | None, revision: str | None) -> Folder | Checkpoint:
    path = _expanded(name)
    if revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise ModelError(f"{name} is a local {kind}, which has no revisions; leave the revision out")
    if path.is_file():
        return _gguf_file(name, path)
    files = files_in(path)
    is_other = layout.has_safetensors(files) or layout.is_adapter(files)
    if tag or (not is_other and (any(map(layout.is_gguf, files)) or any(path.glob("*/*.gguf")))):
        return _gguf_in_folder(name, path, tag)
    layout.check_files(name, files)
    return Folder(name, path, files)


def _gguf_file(name: str, path: Path) -> Checkpoint:
    with path.open("rb") as file:
        if not layout.is_gguf(name) and file.read(4) != b"GGUF":  # Ollama's files have no suffix
            raise ModelError(f"{name} is a file, but not GGUF; give the folder with {layout.CONFIG} and the weights")
    from foredraft.checkpoint.gguf import GgufCheckpoint

    return GgufCheckpoint(path, name)


def _gguf_in_folder(name: str, path: Path, tag: str | None) -> Checkpoint:
    from foredraft.checkpoint.quantisations import choose, gguf_files_in, quantisations_among

    choices = quantisations_among(gguf_files_in(path))
    chosen = choices[0] if len(choices) == 1 and not tag else choose(name, choices, tag)
    if len(choices) > 1 and not tag:
        log.info("Using %s.", chosen.parts[0])
    return _gguf_file(str(Path(name, chosen.parts[0])), path / chosen.parts[0])


def _in_ollama(name: str, revision: str | None) -> Checkpoint:
    if revision is not None:
        raise ModelError(f"{name} is in Ollama's store, which has no revisions; leave the revision out")
    from foredraft.checkpoint.ollama import OllamaCheckpoint, find_manifest

    return OllamaCheckpoint(find_manifest(name.removeprefix(layout.OLLAMA_PREFIX)))


def _on_hub(repo: str, tag: str | None, revision: str) -> Folder | Checkpoint:
    from foredraft.checkpoint.hub import HubError, open_snapshot

    failure = None
    if tag is None:
        try:
            return open_snapshot(repo, revision, layout.check_files)
        except layout.OnlyGguf:
            pass
        except HubError as error:
            failure = error
    from foredraft.checkpoint.hub_gguf import open_cached_gguf, open_gguf

    checkpoint = open_cached_gguf(repo, tag, revision, failure) if failure else open_gguf(repo, tag, revision)
    if tag is None:
        log.info("Using %s.", checkpoint.name)
    return checkpoint


def _checked(name: Name) -> str:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str) or not text or not text.isprintable():
        raise ModelError(f"{name!r:.100} names no model; give a Hub id like owner/model, a folder or a GGUF file")
    if "://" in text:
        raise ModelError(f"{text} is a URL; give a Hub id like owner/model, a folder or a GGUF file")
    return text


def _check_hub_id(name: Name, repo: str, revision: str | None) -> None:
    if isinstance(name, os.PathLike) or _PATH_LIKE.search(repo):
        raise ModelError(f"{name}: no such folder; check the path, or give a Hub id like owner/model")
    if ":" in name and "/" not in repo:
        raise ModelError(
            f"{name} is neither a path nor a Hub id; for Ollama's model, give {layout.OLLAMA_PREFIX}{name}"
        )
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ModelError(f"{revision!r:.100} is not a revision; give a branch, tag or commit of {repo}")


def _expanded(name: str) -> Path:
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{name:.200}: {error.strerror}; check the path and its permissions") from error
