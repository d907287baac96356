"""Turning the `draft` argument into sources."""

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft import machine
from foredraft.backends import Deployment
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import Checkpoint, open_checkpoint
from foredraft.checkpoint.heads import MTP
from foredraft.core import Array
from foredraft.drafters import (
    DraftSource,
    LookupSource,
    ModelSource,
    PredictionSource,
    RecyclingSource,
    SameVocabulary,
    SelfSource,
    TargetState,
    TranslatedVocabulary,
    UserDrafter,
    UserSource,
)
from foredraft.errors import ModelError, RequestError, shown
from foredraft.loading.heads import AttachedHead, published_head
from foredraft.loading.opened import OpenedModel, UsersModel, read_tokenizer
from foredraft.loading.placement import Backends, Placement
from foredraft.loading.settings import LoadedModel, Settings
from foredraft.loading.siblings import sibling_of, stranger_for
from foredraft.models.heads import has_mtp
from foredraft.sampling import to_host
from foredraft.text import Tokenizer

log = logging.getLogger("foredraft")

_KEYWORDS = ("auto", "none", "lookup", "recycle", "self", "mtp")
_SMALLEST_SELF_DRAFTED = 600_000_000
"""In bytes. A smaller target's step is too much overhead for an int4 copy to be several times faster."""
_LARGEST_SELF_SHARE = 0.4
_MOST_PADDING = 0.02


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


def copy_pays(target: Checkpoint, target_bytes: int, native: CpuBackend) -> bool:
    """Whether an int4 copy is a good draft for a target that reads `target_bytes` in a pass."""
    if target.quantised:
        return False
    needed, available = native.memory_needed(target, "int4", copy=True), machine.available_memory()
    fits = available is None or 2 * needed <= available  # as much again stays free for caches
    return fits and target_bytes >= _SMALLEST_SELF_DRAFTED and needed <= _LARGEST_SELF_SHARE * target_bytes


def _open_draft(name: str | os.PathLike[str]) -> Checkpoint:
    try:
        return open_checkpoint(name)
    except ModelError as error:
        close = difflib.get_close_matches(str(name), _KEYWORDS, 1)
        if not close or "/" in str(name) or Path(name).exists():
            raise
        raise ModelError(f"there is no draft {shown(str(name))}; did you mean {close[0]}?") from error


class _TranslatedOnHost(TranslatedVocabulary):
    def to_target(self, logits: Array) -> Array:
        return super().to_target(to_host(logits))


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
        elif "auto" in self.settings.drafts and "self" not in self.settings.drafts:
            head = self._automatic_head()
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
            elif choice == "auto":
                sources += self._automatic()
        if "recycle" in choices and not any(isinstance(source, RecyclingSource) for source in sources):
            sources.append(RecyclingSource())
        sources.sort(key=lambda source: isinstance(source, RecyclingSource))  # a fixed lookahead takes the first ranker
        if "auto" in choices or "lookup" in choices:
            sources.append(LookupSource())
        return [*sources, PredictionSource()]

    def sibling(self) -> str | None:
        """The draft model that `auto` would choose, if there is one."""
        name = self._published_sibling()
        return name and next((placement.origin.name for placement, _ in self._nearby(name)), name)

    def _published_sibling(self) -> str | None:
        return sibling_of(self.placement.origin, self.target.model.parameters, chat=self.tokenizer.has_chat_template)

    def _automatic_head(self) -> AttachedHead | None:
        """The checkpoint's own MTP layers, or else a published head."""
        origin, backends = self.placement.origin, self.backends
        if self.running.backend != "native" or not isinstance(origin, Checkpoint):
            return None
        published = published_head(origin, chat=self.tokenizer.has_chat_template)
        for name in filter(None, ["mtp" if has_mtp(origin) else None, published]):
            described = "the model's MTP layer" if name == "mtp" else name
            try:
                placement = backends.place_head(MTP, origin, self.placement) if name == "mtp" else self._place(name)
                head = backends.attach(placement, self.placement, self.running) if placement.head else None
            except ModelError as error:
                log.warning("Carrying on without the draft head, %s: %s", described, error)
            else:
                if head:
                    log.info("Drafting with %s and lookup.", described)
                    return head
        return None

    def _automatic(self) -> list[DraftSource]:
        """The first that can be had: a head, a sibling, the int4 copy, a small model of another family, recycling."""
        if self.head:
            return [] if any(placement.head for placement in self.named.values()) else [self.head.source(self.target)]
        choices = self._published_sibling, self._copy_if_it_pays, self._stranger_if_it_pays
        for name in filter(None, (choose() for choose in choices)):
            described = "an int4 copy of the model" if name == "self" else name
            try:
                if name == "self":
                    source = self._self_copy()
                else:
                    placement, tokenizer = next(self._nearby(name), None) or (self._place(name), None)
                    described = name if tokenizer is None else placement.origin.name
                    source = self._model(placement, tokenizer)
            except ModelError as error:
                log.warning("Carrying on without the draft model, %s: %s", described, error)
            else:
                log.info("Drafting with %s and lookup.", described)
                return [source]
        if self.running.device != "cpu":  # it would wait for the device at every row
            log.info("Drafting with lookup alone.")
            return []
        log.info("Drafting with lookup and recycled tokens.")
        return [RecyclingSource()]

    def _place(self, name: str) -> Placement:
        return self.backends.place_draft(open_checkpoint(name), self.placement)

    def _nearby(self, hub_id: str) -> Iterator[tuple[Placement, Tokenizer]]:
        """For a GGUF target, the usable copies of a published model that need no download, the best first."""
        target = self.placement.origin
        if not isinstance(target, Checkpoint) or target.gguf_file is None:
            return
        from foredraft.loading.nearby import copies_of  # it imports the gguf package

        for copy in copies_of(hub_id, target.gguf_file):
            try:
                checkpoint = copy.open()
                tokenizer = checkpoint.tokenizer()
                if hub_id != self._published_sibling() or tokenizer.shares_ids_with(self.tokenizer):
                    yield self.backends.place_draft(checkpoint, self.placement), tokenizer
            except ModelError as error:
                log.warning("Passing over a draft: %s", error)

    def _copy_if_it_pays(self) -> str | None:
        origin = self.placement.origin
        if "self" in self.settings.drafts or self.running.backend != "native" or not isinstance(origin, Checkpoint):
            return None
        return "self" if copy_pays(origin, self.target.model.weight_bytes, self.backends.native) else None

    def _stranger_if_it_pays(self) -> str | None:
        """On a GPU, a deep model's step takes long however small it is."""
        if self.running.device != "cpu" or "self" in self.settings.drafts:
            return None
        stranger = stranger_for(self.target.model.weight_bytes, chat=self.tokenizer.has_chat_template)
        return None if stranger == self._published_sibling() else stranger

    def _self_copy(self) -> DraftSource:
        copy = replace(self.placement, weights="int4", draft=True, copy=True)
        return SelfSource(self.backends.load(copy).model, self.target)

    def _model(self, placement: Placement, tokenizer: Tokenizer | None = None) -> DraftSource:
        origin = placement.origin
        if tokenizer is None:
            tokenizer = read_tokenizer(origin) if isinstance(origin, Checkpoint) else self._borrowed_tokenizer(origin)
        running = self.backends.load(placement)
        model = running.model
        if running.backend != self.running.backend:
            log.info("The draft runs on the %s backend (%s).", running.backend, running.label)
        if tokenizer.shares_ids_with(self.tokenizer):
            return ModelSource(model, SameVocabulary(model.vocab_size), self.target, running.growth)
        log.info("%s has another tokenizer, so its guesses are translated.", origin.name)
        vocabulary = _TranslatedOnHost(self.tokenizer, self.target.model.vocab_size, tokenizer, model.vocab_size)
        return ModelSource(model, vocabulary, self.target, running.growth)

    def _borrowed_tokenizer(self, draft: UsersModel) -> Tokenizer:
        """A loaded draft brings no tokenizer, so it must be made for the target's."""
        own, targets = draft.network.vocab_size, self.target.model.vocab_size
        if abs(own - targets) > _MOST_PADDING * targets:
            raise RequestError(
                f"the draft {draft.name} has {own} tokens and the target {targets}, so their tokenizers differ; "
                "give the draft's Hub id or folder, and its guesses are translated"
            )
        return self.tokenizer
