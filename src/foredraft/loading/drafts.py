"""Turning the `draft` argument into sources."""

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from foredraft.backends import Deployment
from foredraft.checkpoint import Checkpoint, open_checkpoint
from foredraft.checkpoint.heads import MTP
from foredraft.drafters import (
    DraftSource,
    LookupSource,
    ModelSource,
    PredictionSource,
    RecyclingSource,
    RespellingSource,
    SameVocabulary,
    SelfSource,
    TargetState,
    TranslatedVocabulary,
    UserDrafter,
    UserSource,
)
from foredraft.errors import ModelError, RequestError, shown
from foredraft.loading.automatic import Candidates
from foredraft.loading.heads import AttachedHead
from foredraft.loading.opened import OpenedModel, UsersModel, read_tokenizer
from foredraft.loading.placement import Backends, Placement
from foredraft.loading.settings import LoadedModel, Settings
from foredraft.models.heads import has_mtp
from foredraft.text import Tokenizer

log = logging.getLogger("foredraft")

_KEYWORDS = ("auto", "none", "lookup", "recycle", "self", "mtp")
_DESCRIPTIONS = {"mtp": "the model's MTP layer", "self": "an int4 copy of the model"}
_MOST_PADDING = 0.02

Loaded = TypeVar("Loaded")


def place_named_drafts(settings: Settings, backends: Backends, target: Placement) -> dict[object, Placement]:
    """Find the draft models that the user named, so that an unusable one fails before the target is downloaded."""
    if "self" in settings.drafts and isinstance(target.origin, Checkpoint) and target.origin.quantised:
        raise RequestError(
            f"draft 'self' is an int4 copy, and {target.origin.name} is quantised already; use auto, or a smaller model"
        )
    if "self" in settings.drafts and settings.weights == "int4":
        raise RequestError("draft 'self' is an int4 copy, so it cannot speed up int4 weights; choose another draft")
    origins: dict[object, OpenedModel] = {}
    for draft in settings.drafts:
        if isinstance(draft, (str, os.PathLike)) and draft not in _KEYWORDS:
            origins[draft] = _open_draft(draft)
        elif isinstance(draft, LoadedModel) and not isinstance(draft, UserDrafter):
            origins[draft] = backends.adopt(draft)
    named = {choice: backends.place_draft(origin, target) for choice, origin in origins.items()}
    if "mtp" in settings.drafts:
        named["mtp"] = backends.place_head(MTP, target.origin, target)
    heads = sum(bool(placement.head) for placement in named.values())
    if heads and heads + ("self" in settings.drafts) > 1:
        raise RequestError("a head shares the target's cache, so it goes with no other head, nor with 'self'; give one")
    return named


def _open_draft(name: str | os.PathLike[str]) -> Checkpoint:
    try:
        return open_checkpoint(name)
    except ModelError as error:
        close = difflib.get_close_matches(str(name), _KEYWORDS, 1)
        if not close or "/" in str(name) or Path(name).exists():
            raise
        raise ModelError(f"there is no draft {shown(str(name))}; did you mean {close[0]}?") from error


def _first_that_loads(kind: str, names: Iterable[str], load: Callable[[str], tuple[Loaded, str]]) -> Loaded | None:
    """`load` also gives the name of what it found, which may be a local copy."""
    for name in names:
        try:
            loaded, found = load(name)
        except ModelError as error:
            log.warning("Carrying on without the draft %s, %s: %s", kind, _DESCRIPTIONS.get(name, name), error)
        else:
            log.info("Drafting with %s and lookup.", _DESCRIPTIONS.get(found, found))
            return loaded
    return None


@dataclass(frozen=True)
class DraftLoader:
    settings: Settings
    backends: Backends
    placement: Placement
    running: Deployment
    tokenizer: Tokenizer
    target: TargetState
    named: dict[object, Placement]
    head: AttachedHead | None = None

    def with_head(self) -> DraftLoader:
        """The loader with the head that is named, or that `auto` finds, and a target that keeps its states."""
        origin, head = self.placement.origin, None
        if named := next((placement for placement in self.named.values() if placement.head), None):
            if named.origin is origin and isinstance(origin, Checkpoint) and not has_mtp(origin):
                raise ModelError(f"{origin.name} has no MTP layers; give their own GGUF file as the draft, or use auto")
            head = self.backends.attach(named, self.placement, self.running)
        elif "auto" in self.settings.drafts:
            head = _first_that_loads("head", self._candidates.heads(), self._automatic_head)
        if head is None:
            return self
        return replace(self, head=head, running=head.target, target=replace(self.target, model=head.target.model))

    def sources(self) -> list[DraftSource]:
        sources: list[DraftSource] = []
        choices = self.settings.drafts
        if reason := self.running.cannot_speculate:
            if choices != ["none"]:
                log.warning("%s decodes without drafts: %s.", self.placement.origin.name, reason)
            return []
        recycles = "recycle" in choices
        for choice in [choice for index, choice in enumerate(choices) if choice not in choices[:index]]:
            if isinstance(choice, UserDrafter):
                sources.append(UserSource(choice, self.target))
            elif choice in self.named:
                is_head = self.named[choice].head
                sources.append(
                    self.head.source(self.target) if self.head and is_head else self._model(self.named[choice])
                )
            elif choice == "self":
                sources.append(self._self_copy())
            elif choice == "auto" and self.head:
                sources += [] if any(each.head for each in self.named.values()) else [self.head.source(self.target)]
            elif choice == "auto":
                found = _first_that_loads("model", self._candidates.models(), self._automatic_model)
                sources += [found] if found else []
                recycles |= not found and self._falls_back_on_recycling()
        if recycles:  # after the other rankers, since a fixed lookahead takes the first
            sources.append(RecyclingSource())
        if "auto" in choices or "lookup" in choices:
            sources += [LookupSource(), RespellingSource(self.tokenizer, self.target.model.vocab_size)]
        return [*sources, PredictionSource()]

    def sibling(self) -> str | None:
        """The draft model that `auto` would choose, if there is one."""
        name = self._candidates.sibling()
        return nearby[0].origin.name if name and (nearby := self._candidates.nearby(name)) else name

    @property
    def _candidates(self) -> Candidates:
        return Candidates(self.backends, self.placement, self.running, self.tokenizer, "self" in self.settings.drafts)

    def _automatic_head(self, name: str) -> tuple[AttachedHead, str]:
        target = self.placement
        placement = self.backends.place_head(MTP, target.origin, target) if name == "mtp" else self._place(name)
        if not placement.head:
            raise ModelError("it is not a head")
        return self.backends.attach(placement, target, self.running), name

    def _automatic_model(self, name: str) -> tuple[DraftSource, str]:
        if name == "self":
            return self._self_copy(), name
        if nearby := self._candidates.nearby(name):
            return self._model(*nearby), nearby[0].origin.name
        return self._model(self._place(name)), name

    def _falls_back_on_recycling(self) -> bool:
        on_host = (
            self.running.device == "cpu" and not self.running.accelerator
        )  # elsewhere it would wait for the device at every row
        log.info("Drafting with lookup and recycled tokens." if on_host else "Drafting with lookup alone.")
        return on_host

    def _place(self, name: str) -> Placement:
        return self.backends.place_draft(open_checkpoint(name), self.placement)

    def _self_copy(self) -> DraftSource:
        copy = replace(self.placement, weights="int4", draft=True, copy=True)
        return SelfSource(self.backends.load(copy).model, self.target)

    def _model(self, placement: Placement, tokenizer: Tokenizer | None = None) -> DraftSource:
        origin = placement.origin
        if tokenizer is None:
            tokenizer = read_tokenizer(origin) if isinstance(origin, Checkpoint) else self._borrowed_tokenizer(origin)
        running = self.backends.load(placement)
        running.warm_up()
        model = running.model
        if running.backend != self.running.backend:
            log.info("The draft runs on the %s backend (%s).", running.backend, running.label)
        if tokenizer.shares_ids_with(self.tokenizer):
            return ModelSource(
                model, SameVocabulary(model.vocab_size), self.target, running.growth, running.accelerator
            )
        log.info("%s has another tokenizer, so its guesses are translated.", origin.name)
        vocabulary = TranslatedVocabulary(self.tokenizer, self.target.model.vocab_size, tokenizer, model.vocab_size)
        return ModelSource(model, vocabulary, self.target, running.growth, running.accelerator)

    def _borrowed_tokenizer(self, draft: UsersModel) -> Tokenizer:
        """A loaded draft brings no tokenizer, so it must be made for the target's."""
        own, targets = draft.network.vocab_size, self.target.model.vocab_size
        if abs(own - targets) > _MOST_PADDING * targets:
            raise RequestError(
                f"the draft {draft.name} has {own} tokens and the target {targets}, so their tokenizers differ; "
                "give the draft's Hub id or folder, and its guesses are translated"
            )
        return self.tokenizer
