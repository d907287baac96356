"""A model that the operator named: checked and sized when the server starts, and loaded when it is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from foredraft import machine
from foredraft.checkpoint import open_checkpoint
from foredraft.engine.session import Session
from foredraft.loading import Settings
from foredraft.loading.assembly import load_target, start
from foredraft.loading.drafts import place_named_drafts
from foredraft.loading.placement import Backends
from foredraft.models import graph_for
from foredraft.server.hosting import Details, Listing

_LEAST_CONTEXT = 16_384
"""The tokens that a model needs cache for, unless `max_context` says otherwise."""
_CACHE_WITH_DRAFTS = 1.25
"""Drafts keep their caches in the target's budget."""


@dataclass(frozen=True)
class Footprint:
    """The memory that a loaded model may take."""

    fixed: int
    """Its weights, its drafts' and its working memory."""
    cache: int


@dataclass(frozen=True, kw_only=True)
class _BudgetedSettings(Settings):
    """Settings whose cache budget is worked out by the caller, once the drafts have taken their memory."""

    budget: Callable[[int | None], int]

    def cache_budget(self, available: int | None) -> int:
        return self.budget(available)


@dataclass(frozen=True, eq=False)
class Offer:
    listing: Listing
    source: str | Path
    settings: Settings
    device: str
    """Whose memory it takes. Apple's GPUs take the CPU's."""
    prepare: Callable[[Session], None] = field(repr=False)
    """Called with each session before it is used."""

    def free_memory(self) -> int | None:
        if self.device == "cpu":
            return machine.available_memory()
        import torch

        from foredraft.backends.cuda import free_gpu_memory

        return free_gpu_memory(torch.device(self.device))

    def load(self, capacity: int, share: int) -> tuple[Session, Footprint]:
        """Load the model and its drafts, with `share` bytes of cache, or more if its context needs that.

        The cache is never larger than it would be if the model had all of `capacity` to itself.
        """
        before, fixed, working = self.free_memory() or 0, 0, machine.working_bytes(self.device)
        loader = load_target(self.source, self.settings, Backends(self.settings))
        tokens = self.settings.max_context or min(loader.placement.max_context, _LEAST_CONTEXT)
        least = int(_CACHE_WITH_DRAFTS * loader.running.model.cache_bytes(tokens))

        def budget(available: int | None) -> int:
            nonlocal fixed
            fixed = max(self.listing.weight_bytes, before - (available or 0)) + working
            alone = self.settings.cache_budget(max(capacity - fixed + working, 0))
            return self.settings.cache_bytes or min(alone, max(share, least))

        session = start(replace(loader, settings=_BudgetedSettings(**vars(self.settings), budget=budget)))
        self.prepare(session)
        return session, Footprint(fixed, session.occupancy().cache_budget)


def offer(source: str, names: tuple[str, ...], settings: Settings, prepare: Callable[[Session], None]) -> Offer:
    """Check, place and size a model without reading its weights."""
    backends = Backends(settings)
    checkpoint = open_checkpoint(source, settings.revision, adapter=settings.adapter)
    placement = backends.place_target(checkpoint)
    place_named_drafts(settings, backends, placement)
    device = placement.device or "cpu"
    if placement.triton:
        device, weight_bytes = str(backends.triton.device.place), backends.triton.memory_needed(checkpoint)
        parameters = graph_for(checkpoint.config).parameters
    elif placement.device is None:
        weight_bytes = backends.native.memory_needed(checkpoint, placement.weights)
        parameters = graph_for(checkpoint.config).parameters
    else:
        from foredraft.backends.transformers.library import outline

        weight_bytes = outline(checkpoint, settings.dtype or "auto").weight_bytes
        parameters = weight_bytes // 2
    context = min(settings.max_context or placement.max_context, placement.max_context)
    # Left to itself, a model would go to the CPU whenever others had filled the GPU.
    settings = replace(settings, device=device, max_context=settings.max_context and context)
    listing = Listing(names, context, parameters, weight_bytes, Details.of(placement))
    return Offer(listing, _pinned(source), settings, device if "cuda" in device else "cpu", prepare)


def load_now(source: str, settings: Settings) -> tuple[Session, Details]:
    """Load a server's only model, which has all the memory to itself."""
    loader = load_target(source, settings, Backends(settings))
    return start(loader), Details.of(loader.placement)


def _pinned(source: str) -> str | Path:
    """A local model as a path, so that its name is not looked up on the Hub should it be deleted."""
    places = (source, source.rpartition(":")[0] or source)
    return Path(source) if any(Path(os.path.expanduser(place)).exists() for place in places) else source  # noqa: PTH111
