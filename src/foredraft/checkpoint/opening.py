"""Opening a model or an adapter by Hub id or folder."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path
from typing import TypeAlias

from foredraft.checkpoint import layout
from foredraft.checkpoint.adapters import AdaptedCheckpoint, Adapter
from foredraft.checkpoint.folder import FileCheck, Folder, files_in
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.checkpoint.protocols import Checkpoint
from foredraft.errors import ModelError

_PATH_LIKE = re.compile(r"^[./~]|\\|/.*/|/$")
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")


Name: TypeAlias = str | os.PathLike[str]

log = logging.getLogger("foredraft")


def open_checkpoint(name: Name, revision: str | None = None, adapter: Name | None = None) -> Checkpoint:
    """Open a model, with a LoRA `adapter` if one is given. Of the weights, only an adapter's are downloaded.

    Each name is a local folder or, if there is none, a Hub id. An adapter given as the model finds its own base.
    """
    if str(name).lower().endswith(".gguf") and Path(name).is_file():
        from foredraft.checkpoint.gguf import GgufCheckpoint

        return GgufCheckpoint(Path(name).absolute(), str(name))
    folder = _find(name, revision, layout.check_files)
    if adapter is not None:
        base, opened = _base_model(folder), Adapter(_find(adapter, None, layout.check_adapter_files))
        return AdaptedCheckpoint(base, opened, f"{base.name}+{opened.name}")
    if layout.is_adapter(folder.files):
        opened = Adapter(folder)
        return AdaptedCheckpoint(_base_of(opened), opened, opened.name)
    if layout.ADAPTER_CONFIG in folder.files:  # its weights may have been merged already
        log.warning("%s also holds an adapter, which is applied only if it is given as the adapter.", folder.name)
    return FolderCheckpoint(folder)


def _base_model(folder: Folder) -> Checkpoint:
    if layout.is_adapter(folder.files):
        raise ModelError(f"{folder.name} is itself an adapter, and adapters do not stack; merge it with peft first")
    return FolderCheckpoint(folder)


def _base_of(adapter: Adapter) -> Checkpoint:
    remedy = "give the base as the model, and this as the adapter"
    name = adapter.settings.text("base_model_name_or_path", default="")
    if not name:
        raise ModelError(f"{adapter.name} is an adapter that names no base model; {remedy}")
    try:
        return _base_model(_find(name, adapter.settings.text("revision", default=None), layout.check_files))
    except ModelError as error:
        raise ModelError(f"cannot open the base of the adapter {adapter.name}: {error}, or {remedy}") from error


def _find(name: Name, revision: str | None, check: FileCheck) -> Folder:
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str) or not text or not text.isprintable():
        raise ModelError(f"{name!r:.100} names no model; give a Hub id like owner/model, or a folder")
    if "://" in text:
        raise ModelError(f"{text} is a URL; give a Hub id like owner/model, or a folder")
    if folder := _local_folder(text):
        if revision is not None:
            raise ModelError(f"{text} is a local folder, which has no revisions; leave the revision out")
        check(text, folder.files)
        return folder
    if isinstance(name, os.PathLike) or _PATH_LIKE.search(text):
        raise ModelError(f"{text}: no such folder; check the path, or give a Hub id like owner/model")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ModelError(f"{revision!r:.100} is not a revision; give a branch, tag or commit of {text}")

    from foredraft.checkpoint.hub import open_snapshot  # huggingface_hub is slow to import, and folders do without.

    return open_snapshot(text, revision or "main", check)


def _local_folder(name: str) -> Folder | None:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if not path.exists():
            return None
        if path.is_file():
            if path.suffix.lower() == ".gguf":
                layout.check_files(name, [path.name])
            raise ModelError(f"{name} is a file; give the folder that holds {layout.CONFIG} and the weights")
        files = files_in(path)
    except OSError as error:
        raise ModelError(f"{name:.200}: {error.strerror}; check the path and its permissions") from error
    return Folder(name, path.absolute(), files)
