"""Models on the Hugging Face Hub: every file from one commit, and the cache when the Hub cannot be had."""

from __future__ import annotations

import contextlib
import errno
import os
import queue
import re
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, constants, errors, hf_hub_download, try_to_load_from_cache

from foredraft.checkpoint import layout
from foredraft.checkpoint.folder import Folder, files_in
from foredraft.errors import ModelError

# How long to wait for the Hub's answer: briefly if the cache could serve instead, longer if it could not.
CACHED_WAIT_SECONDS = 0.5
UNCACHED_WAIT_SECONDS = 10.0

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot(Folder):
    """One commit of a repository. The cache names the folder after the commit."""

    revision: str
    hub_failure: ModelError | None = None

    def fetch_weights(self, files: Collection[str]) -> None:
        if missing := [file for file in files if not (self.path / file).is_file()]:
            if self.hub_failure:
                raise self.hub_failure
            if absent := set(missing) - self.files:
                raise ModelError(f"{self.name} has no {min(absent)}; use a model with complete safetensors weights")
            print(f"Downloading the weights of {self.name}", file=sys.stderr)
            _download(self.name, self.path.name, missing)
        self.record_revision()

    def record_revision(self) -> None:
        """Point the cache's branch or tag at this commit, which downloading by commit does not do."""
        commit, ref = self.path.name, self.path.parents[1] / "refs" / self.revision
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            if self.revision == commit or (ref.is_file() and ref.read_text() == commit):
                return
            ref.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parents[1]) as scratch:
                staged = Path(scratch, "ref")
                staged.write_text(commit)
                staged.replace(ref)

    def _remedy(self, file: str) -> str:
        return f"run `hf download {self.name} {file} --revision {self.revision} --force-download`"


def open_snapshot(repo: str, revision: str) -> Snapshot:
    """Fetch a repository's small files, or find them in the cache."""
    cached = _cached_snapshot(repo, revision)
    complete = cached is not None and _has_weights(cached)
    if cached and complete and _COMMIT.fullmatch(revision):
        return cached
    try:
        snapshot = _fetch_small_files(repo, revision, CACHED_WAIT_SECONDS if complete else UNCACHED_WAIT_SECONDS)
    except ModelError as failure:
        if cached is None:
            raise
        return replace(cached, hub_failure=failure)
    if not complete:  # A complete older commit stays in charge of offline runs until this one has its weights.
        snapshot.record_revision()
    return snapshot


def _cached_snapshot(repo: str, revision: str) -> Snapshot | None:
    with _explained(repo, revision):
        config = try_to_load_from_cache(repo, layout.CONFIG, revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        files = files_in(folder)
    return Snapshot(repo, folder, files, revision) if layout.TOKENIZER in files else None


def _has_weights(cached: Snapshot) -> bool:
    with contextlib.suppress(ModelError):  # A bad index is reported when the weights are opened.
        return layout.WEIGHTS in cached.files or cached.files.issuperset(layout.read_index(cached))
    return False


def _fetch_small_files(repo: str, revision: str, wait_seconds: float) -> Snapshot:
    with _explained(repo, revision):
        info = _model_info(repo, revision, wait_seconds)
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ModelError(f"{repo}: {constants.ENDPOINT} named no commit; check HF_ENDPOINT and any proxy")
    files = frozenset(sibling.rfilename for sibling in info.siblings or ())
    layout.check_files(repo, files)
    paths = _download(repo, info.sha, (file for file in layout.SMALL_FILES if file in files))
    return Snapshot(repo, paths[0].parent, files, revision)


def _model_info(repo: str, revision: str, wait_seconds: float) -> ModelInfo:
    """Ask from a thread, as the HTTP client's timeout applies per address and does not cover a stuck name lookup."""
    api = HfApi()
    answers: queue.SimpleQueue[ModelInfo | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(api.model_info(repo, revision=revision, timeout=wait_seconds))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = answers.get(timeout=wait_seconds)
    except queue.Empty:
        raise TimeoutError(f"no answer in {wait_seconds:g} s") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _download(repo: str, commit: str, files: Iterable[str]) -> list[Path]:
    with _explained(repo, commit):
        return [Path(hf_hub_download(repo, file, revision=commit)) for file in files]


@contextlib.contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    # The library's failures share no base class: they come from its HTTP client, which differs by version, and Xet.
    try:
        yield
    except Exception as error:
        raise ModelError(_explain(error, repo, revision)) from error


def _explain(error: BaseException, repo: str, revision: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return f"{repo!r} is neither a folder nor a Hub id; give a path that exists or an id like owner/model"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; accept its licence at {constants.ENDPOINT}/{repo}, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}; give one of its branches, tags or commits"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not fully cached and HF_HUB_OFFLINE is set; unset it to download the model"
    if status in (401, 403, 404):
        what = repo if revision == constants.DEFAULT_REVISION else f"{repo} at revision {revision}"
        remedy = "check the name, or run `hf auth login` if it is private"
        return f"{what} was not found on disk or on the Hub; {remedy if '/' in repo else 'give an id like owner/model'}"
    if status is not None:
        return f"{repo}: the Hub answered with HTTP {status}; try again later"
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return f"{repo}: the disk is full at {constants.HF_HUB_CACHE}; free some space or set HF_HOME to another disk"
    if isinstance(error, OSError) and error.filename:
        return f"{repo}: cannot use the cache at {constants.HF_HUB_CACHE} ({error.strerror}); set HF_HOME to another"
    reason = str(error).strip().partition("\n")[0][:100] or type(error).__name__
    return f"{repo} is not fully cached and cannot be downloaded ({reason}); check the network and try again"
