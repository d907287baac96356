"""Looking into the Hub's cache, without the network. `scan_cache_dir` would visit every file of every repository."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from foredraft.checkpoint.quantisations import Quantisation, gguf_files_in, quantisations_among

_PREFIX = "models--"


def cached_repositories() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob(f"{_PREFIX}*")
    return sorted(folder.name.removeprefix(_PREFIX).replace("--", "/") for folder in folders)


def snapshot_folder(repo: str, commit: str) -> Path:
    return _folder(repo) / "snapshots" / commit


def cached_commit(repo: str, revision: str) -> str:
    return _refs(repo).get(revision, revision)


def cached_quantisations(repo: str, revision: str) -> dict[Quantisation, Path]:
    """Those that are whole in the cache, each with the latest snapshot that holds it."""
    folders: dict[str, Path] = {}
    for folder in _snapshots_of(repo, revision):
        with suppress(OSError):
            files = set(gguf_files_in(folder))
            for choice in quantisations_among(files):
                if files.issuperset(choice.parts):
                    folders.setdefault(choice.parts[0], folder)
    return {choice: folders[choice.parts[0]] for choice in quantisations_among(folders)}


def _snapshots_of(repo: str, revision: str) -> list[Path]:
    """The revision's folder. The default branch's earlier ones follow, as each holds only the files fetched then."""
    with suppress(OSError):
        commit, named = cached_commit(repo, revision), set(_refs(repo).values())
        folders = sorted(_folder(repo).glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        earlier = [folder for folder in folders if folder.name not in named and revision == constants.DEFAULT_REVISION]
        return [folder for folder in folders if folder.name == commit] + earlier
    return []


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, _PREFIX + repo.replace("/", "--"))


def _refs(repo: str) -> dict[str, str]:
    with suppress(OSError, ValueError):
        folder = _folder(repo) / "refs"
        files = [path for path in folder.rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_text().strip() for path in files}
    return {}
