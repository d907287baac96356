"""One GGUF model of a repository on the Hub. Its settings are inside the file, so opening it downloads it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from foredraft import machine
from foredraft.checkpoint import hub, hub_cache, layout
from foredraft.checkpoint.gguf import GgufCheckpoint
from foredraft.checkpoint.quantisations import DEFAULT_TAG, Quantisation, choose, quantisations_among
from foredraft.errors import ModelError


def open_gguf(repo: str, tag: str | None, revision: str) -> GgufCheckpoint:
    """If the Hub does not answer, use the cache."""
    cached = _find_cached(repo, tag, revision)
    if cached and hub.COMMIT.fullmatch(revision):
        return GgufCheckpoint(*cached)
    try:
        commit, sizes = hub.list_files(repo, revision, retry=cached is None)
        choices = quantisations_among(sizes)
        chosen = choose(repo, choices, tag)
        path = _fetch(repo, commit, chosen, choices, sizes)
    except hub.HubError as failure:
        return open_cached_gguf(repo, tag, revision, failure)
    # Only a download by branch moves the cache's branch, which cached safetensors need to stay where it is.
    before = hub_cache.cached_commit(repo, revision)
    if before != commit and not (hub_cache.snapshot_folder(repo, before) / layout.CONFIG).exists():
        with contextlib.suppress(ModelError):
            hub.download(repo, revision, chosen.parts[:1])
    return GgufCheckpoint(path, f"{repo}:{chosen.tag}")


def open_cached_gguf(repo: str, tag: str | None, revision: str, failure: hub.HubError) -> GgufCheckpoint:
    """What to do after the Hub's `failure`. Another quantisation in the cache is only suggested."""
    if cached := _find_cached(repo, tag, revision):
        return GgufCheckpoint(*cached)
    if other := next(iter(hub_cache.cached_quantisations(repo, revision)), None):
        raise hub.HubError(f"{failure}, or use {repo}:{other.tag}, which is cached") from failure
    raise failure


def _find_cached(repo: str, tag: str | None, revision: str) -> tuple[Path, str] | None:
    cached = hub_cache.cached_quantisations(repo, revision)
    with contextlib.suppress(ModelError):
        chosen = choose(repo, list(cached), tag or DEFAULT_TAG)
        return cached[chosen] / chosen.parts[0], f"{repo}:{chosen.tag}"
    return None


def _fetch(
    repo: str, commit: str, chosen: Quantisation, choices: Sequence[Quantisation], sizes: Mapping[str, int]
) -> Path:
    name, folder = f"{repo}:{chosen.tag}", hub_cache.snapshot_folder(repo, commit)
    if absent := [part for part in chosen.parts if part not in sizes]:
        raise ModelError(f"{repo} has no {absent[0]}; choose another quantisation")
    if missing := [part for part in chosen.parts if not (folder / part).is_file()]:
        whole = [choice for choice in choices if sizes.keys() >= set(choice.parts)]
        totals = {choice.tag: sum(sizes[part] for part in choice.parts) for choice in whole}
        _check_memory(repo, chosen.tag, totals)
        size = f" ({machine.format_bytes(totals[chosen.tag])})" if totals[chosen.tag] else ""
        print(f"Downloading {name}{size}", file=sys.stderr)
        hub.download(repo, commit, missing)
    return folder / chosen.parts[0]


def _check_memory(repo: str, tag: str, sizes: Mapping[str, int]) -> None:
    """`sizes` are by tag, and 0 where the Hub gave none."""
    available = machine.available_memory()
    if available is None or sizes[tag] + machine.WORKING_BYTES <= available:
        return
    remedy = "a smaller model"
    if fitting := [other for other, size in sizes.items() if 0 < size <= available - machine.WORKING_BYTES]:
        largest = max(fitting, key=sizes.__getitem__)
        remedy = f"{repo}:{largest} ({machine.format_bytes(sizes[largest])})"
    raise ModelError(
        f"{repo}:{tag} needs {machine.format_bytes(sizes[tag] + machine.WORKING_BYTES)} of memory and "
        f"{machine.format_bytes(available)} is available; free some, or use {remedy}"
    )
