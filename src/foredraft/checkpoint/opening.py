"""Opening a model by Hub id or folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from foredraft.checkpoint import layout
from foredraft.checkpoint.folder import Folder, files_in
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.checkpoint.protocols import Checkpoint
from foredraft.errors import ModelError

_PATH_LIKE = re.compile(r"^[./~]|\\|/.*/|/$")
_REVISION = re.compile(r"\w[\w.+@-]*(/\w[\w.+@-]*)*")


def open_checkpoint(
    name: str | os.PathLike[str], revision: str | None = None, adapter: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Open a local folder or, if there is none of that name, a Hub repository. No weights are downloaded."""
    if adapter is not None:
        raise ModelError("adapters are not supported yet; merge the adapter into its base model")
    text = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(text, str) or not text or not text.isprintable():
        raise ModelError(f"{name!r:.100} names no model; give a Hub id like owner/model, or a folder")
    if "://" in text:
        raise ModelError(f"{text} is a URL; give a Hub id like owner/model, or a folder")
    if source := _local_folder(text):
        if revision is not None:
            raise ModelError(f"{text} is a local folder, which has no revisions; leave the revision out")
        return FolderCheckpoint(source)
    if isinstance(name, os.PathLike) or _PATH_LIKE.search(text):
        raise ModelError(f"{text}: no such folder; check the path, or give a Hub id like owner/model")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ModelError(f"{revision!r:.100} is not a revision; give a branch, tag or commit of {text}")

    from foredraft.checkpoint.hub import open_snapshot  # huggingface_hub is slow to import, and folders do without.

    return FolderCheckpoint(open_snapshot(text, revision or "main"))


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
    layout.check_files(name, files)
    return Folder(name, path.absolute(), files)
