"""Loading a target and its drafts, and putting them together as a session."""

from __future__ import annotations

import logging
import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from foredraft import machine
from foredraft.backends import Deployment
from foredraft.checkpoint import Checkpoint, open_checkpoint
from foredraft.drafters import Drafter, DraftSource, TargetState
from foredraft.engine.costs import PassCosts
from foredraft.engine.loop import Engine
from foredraft.engine.options import checked_lookahead
from foredraft.engine.scheduler import Scheduler
from foredraft.engine.session import Session
from foredraft.errors import RequestError, shown
from foredraft.loading.drafts import DraftLoader, place_named_drafts
from foredraft.loading.opened import OpenedModel, check_tokenizer, end_tokens, read_tokenizer
from foredraft.loading.placement import Backends
from foredraft.loading.settings import LoadedModel, ModelChoice, Settings
from foredraft.sampling import VERIFIERS
from foredraft.text import Tokenizer

log = logging.getLogger("foredraft")

_DEFAULT_PREFIX_BYTES = 2_000_000_000
"""Unless the user sets a budget, an idle process keeps no more than this."""


def load(model: ModelChoice, settings: Settings) -> Session:
    return start(load_target(model, settings, Backends(settings)))


def load_target(model: ModelChoice, settings: Settings, backends: Backends) -> DraftLoader:
    """Check whatever can be checked without weights, then load the target's.

    Of the ranks that share a model, only the first returns. The others follow it until it has finished, and then exit.
    """
    if not isinstance(model, (str, os.PathLike, LoadedModel)) or isinstance(model, type):
        raise RequestError(
            f"model is {shown(model)}; it must be a Hub id, a folder, a GGUF file or a transformers model"
        )
    check_tokenizer(model, settings.tokenizer)
    origin: OpenedModel
    if not isinstance(model, LoadedModel):
        origin = open_checkpoint(model, settings.revision, adapter=settings.adapter)
    elif settings.adapter is None:
        origin = backends.adopt(model)
    else:
        raise RequestError("adapter is merged as a model loads; give the model's Hub id or folder, or pass a PeftModel")
    placement = backends.place_target(origin)
    if settings.shards > 1 and machine.job().rank:
        assert isinstance(origin, Checkpoint)
        backends.transformers.follow(origin, settings.shards)
        raise SystemExit(0)
    if settings.max_context is not None and settings.max_context > placement.max_context:
        raise RequestError(
            f"max_context is {settings.max_context}, but {origin.name} takes at most {placement.max_context} tokens"
        )
    if origin.generation.ignored:
        log.warning("%s sets %s, which Foredraft does not apply.", origin.name, ", ".join(origin.generation.ignored))
    named_drafts = place_named_drafts(settings, backends, placement)
    tokenizer = read_tokenizer(origin, settings.tokenizer)

    running = backends.load(placement)
    if settings.backend != "native":
        log.info("Running on the %s backend (%s).", running.backend, running.label)
    return DraftLoader(settings, backends, placement, running, tokenizer, TargetState(running.model), named_drafts)


def start(loader: DraftLoader, *, sampling_defaults: bool = True) -> Session:
    """Load the drafts, and make the session. `sampling_defaults` says whether the checkpoint's own apply."""
    loader = loader.with_head()
    running = loader.running
    running.warm_up()
    target = replace(loader.target, costs=PassCosts(running.growth), accelerator=running.accelerator)
    loader = replace(loader, target=target)
    generation, tokenizer = loader.placement.origin.generation, loader.tokenizer
    eos_ids = end_tokens(loader.placement.origin, tokenizer)
    defaults = generation.sampling_defaults if sampling_defaults else {}
    return assemble(target, loader.sources(), tokenizer, loader.settings, eos_ids, defaults, running)


def assemble(
    target: TargetState,
    sources: Sequence[DraftSource],
    tokenizer: Tokenizer,
    settings: Settings,
    eos_ids: frozenset[int],
    sampling_defaults: Mapping[str, Any] | None = None,
    running: Deployment | None = None,
) -> Session:
    """A session over models that are already loaded, with the longest context that its memory budget allows."""
    target.prefixes.end_tokens = eos_ids
    drafter = Drafter(sources, target.costs, trees=running is None or running.scores_trees)
    available = running.free_memory() if running else machine.available_memory()
    budget = settings.cache_budget(available)
    wanted = settings.max_context or target.model.max_context
    max_context = bisect_right(range(1, wanted + 1), budget, key=target.model.cache_bytes)
    if max_context < 2:
        least = machine.format_bytes(target.model.cache_bytes(2))
        raise RequestError(f"{machine.format_bytes(budget)} holds no KV cache; set cache_bytes to more than {least}")
    if max_context < wanted:
        size = machine.format_bytes(budget)
        if settings.max_context:
            raise RequestError(f"{size} of KV cache holds {max_context} tokens; lower max_context or raise cache_bytes")
        log.warning("The context is %d tokens, not %d: that is what %s of KV cache holds.", max_context, wanted, size)
    prefix_budget = settings.cache_bytes or _DEFAULT_PREFIX_BYTES
    chunk = running.chunk if running else 0
    scheduler = Scheduler(target, drafter, budget=budget, prefix_budget=prefix_budget, chunk=chunk)
    return Session(
        Engine(target, drafter, scheduler),
        tokenizer,
        max_context=max_context,
        eos_ids=eos_ids,
        sampling_defaults=sampling_defaults or {},
        lookahead=checked_lookahead(settings.lookahead),
        verifier=VERIFIERS["coupled" if settings.verifier == "auto" else settings.verifier],
    )
