"""Models on the Hugging Face Hub. The cache, retries and timeouts are those of `huggingface_hub`."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from foredraft.checkpoint import layout
from foredraft.checkpoint.folder import FileCheck, Folder, files_in
from foredraft.errors import ModelError

COMMIT = re.compile(r"[0-9a-f]{40}")


class HubError(ModelError):
    """The Hub could not be asked, or did not give what it was asked for."""


@dataclass(frozen=True)
class Snapshot(Folder):
    """One commit of a repository in the Hub's cache, which names the folder after the commit."""

    revision: str
    hub_failure: ModelError | None = None
    """Why the Hub could not be asked, if the snapshot was found in the cache instead."""

    def fetch_weights(self, files: Collection[str]) -> None:
        if missing := [file for file in files if not (self.path / file).is_file()]:
            if self.hub_failure:
                raise self.hub_failure
            if absent := set(missing) - self.files:
                raise ModelError(f"{self.name} has no {min(absent)}; use a model with complete safetensors weights")
            print(f"Downloading the weights of {self.name}", file=sys.stderr)
            download(self.name, self.path.name, missing)
        # Only a download by branch moves the cache's branch, so offline runs keep the older commit until now.
        if _cached_path(self.name, self.revision) != self.path:
            with contextlib.suppress(ModelError):
                download(self.name, self.revision, layout.small_files(self.files)[:1])

    def _remedy(self, file: str) -> str:
        return f"run `hf download {self.name} {file} --revision {self.revision} --force-download`"


def open_snapshot(repo: str, revision: str, check: FileCheck) -> Snapshot:
    """Download a repository's small files, all from one commit. If the Hub does not answer, use the cache."""
    cached = _cached_snapshot(repo, revision, check)
    if cached and COMMIT.fullmatch(revision) and _has_weights(cached):
        return cached
    try:
        commit, sizes = list_files(repo, revision, retry=cached is None)
        files = frozenset(sizes)
        check(repo, files)
        paths = download(repo, commit, layout.small_files(files))
    except ModelError as failure:
        if cached is None:
            raise
        return replace(cached, hub_failure=failure)
    return Snapshot(repo, paths[0].parent, files, revision)


def _cached_path(repo: str, revision: str) -> Path | None:
    with _explained(repo, revision):
        found = [
            try_to_load_from_cache(repo, file, revision=revision) for file in (layout.CONFIG, layout.ADAPTER_CONFIG)
        ]
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def _cached_snapshot(repo: str, revision: str, check: FileCheck) -> Snapshot | None:
    if (path := _cached_path(repo, revision)) is None:
        return None
    try:
        snapshot = Snapshot(repo, path, files_in(path), revision)
        check(repo, snapshot.files)
        if layout.ADAPTER_CONFIG not in snapshot.files:
            layout.check_tokenizer(snapshot)
    except (ModelError, OSError):  # only partly downloaded
        return None
    return snapshot


def _has_weights(cached: Snapshot) -> bool:
    with contextlib.suppress(ModelError):  # A bad index is reported when the weights are opened.
        whole = cached.files & {layout.WEIGHTS, layout.ADAPTER_WEIGHTS}
        return bool(whole) or cached.files.issuperset(layout.read_index(cached))
    return False


def list_files(repo: str, revision: str, *, retry: bool) -> tuple[str, dict[str, int]]:
    """The revision's commit, and its files' sizes. This is `model_info`, which would not retry a 429 or a 503."""
    with _explained(repo, revision):
        response = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}",
            params={"blobs": "true"},
            headers=build_hf_headers(),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            retry_on_exceptions=(),  # with no network, each start would wait for a draft that cannot come
            **({} if retry else {"retry_on_status_codes": ()}),  # type: ignore[arg-type]
        )
        hf_raise_for_status(response)
        listing = response.json()
        commit = str(listing.get("sha"))
        sizes = {str(file["rfilename"]): int(file.get("size") or 0) for file in listing.get("siblings", ())}
    if not COMMIT.fullmatch(commit):
        raise HubError(f"{repo}: {constants.ENDPOINT} named no commit; check HF_ENDPOINT and any proxy")
    return commit, sizes


def download(repo: str, revision: str, files: Iterable[str]) -> list[Path]:
    with _explained(repo, revision):
        return [Path(hf_hub_download(repo, file, revision=revision)) for file in files]


@contextlib.contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    # The library's failures share no base class: they come from its HTTP client, which differs by version, and Xet.
    try:
        yield
    except Exception as error:
        raise HubError(_explain(error, repo, revision)) from error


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
