"""Several settings over one copy of the weights, so that they can take turns on equal terms."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

from foredraft.backends import Deployment
from foredraft.checkpoint import Checkpoint
from foredraft.core import Array, Feed, Model
from foredraft.drafters import TargetState
from foredraft.engine.session import Session
from foredraft.loading import Settings
from foredraft.loading.assembly import load_target, start
from foredraft.loading.drafts import place_named_drafts
from foredraft.loading.heads import AttachedHead
from foredraft.loading.placement import Backends, Placement
from foredraft.loading.settings import ModelName


class CountedModel:
    """A model that counts its passes by their number of rows."""

    def __init__(self, model: Model, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.checkpoint = checkpoint
        self.passes: Counter[int] = Counter()
        self.vocab_size = model.vocab_size
        self.max_context = model.max_context
        self.parameters = model.parameters
        self.weight_bytes = model.weight_bytes
        self.cache_bytes = model.cache_bytes
        self.new_cache = model.new_cache
        self._forward = model.forward

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        if rows := sum(feed.rows for feed in feeds):
            self.passes[rows] += 1
        return self._forward(feeds)


class _SharingBackends(Backends):
    """Loads each model once, however often it is asked for."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.loaded: dict[tuple[str, bool], Deployment] = {}
        self._heads: dict[str, AttachedHead] = {}

    def use(self, settings: Settings) -> None:
        """Change the drafting arguments for the models that are loaded next."""
        self._settings = settings

    def load(self, placement: Placement) -> Deployment:
        assert isinstance(placement.origin, Checkpoint)
        float32 = placement.device is None and self._settings.dtype == "float32"
        kind = (
            f"transformers, {placement.device}"
            if placement.device
            else "triton"
            if placement.triton
            else placement.weights
        )
        name = f"{placement.origin.name} ({'draft, ' * placement.draft}{kind}{', float32' * float32})"
        if (key := (name, placement.copy)) not in self.loaded:
            running = super().load(placement)
            self.loaded[key] = dataclasses.replace(running, model=CountedModel(running.model, name, placement.origin))
        return self.loaded[key]

    def attach(self, placement: Placement, target: Placement, running: Deployment) -> AttachedHead:
        assert isinstance(placement.origin, Checkpoint) and isinstance(target.origin, Checkpoint)
        if (name := f"{placement.origin.name} ({placement.head} head, {placement.weights})") not in self._heads:
            head = super().attach(placement, target, running)
            grafted = CountedModel(head.target.model, f"{target.origin.name} (with {name})", target.origin)
            step = CountedModel(head.step, name, placement.origin)
            for model in (grafted, step):
                self.loaded[model.name, False] = dataclasses.replace(running, model=model)
            self._heads[name] = dataclasses.replace(head, target=self.loaded[grafted.name, False], step=step)
        return self._heads[name]


class Contenders:
    """Makes sessions that share their weights and threads and nothing else. `arguments` are those of `LLM`."""

    def __init__(self, model: ModelName, **arguments: Any) -> None:
        settings = Settings(**arguments)
        self._backends = _SharingBackends(settings)
        self._opened = ExitStack()
        self._loader = load_target(model, settings, self._backends)
        running = self._loader.running
        self.threads = running.threads
        self.instruction_set = running.label if running.backend == "native" else f"{running.backend}: {running.label}"
        """Whatever does the target's arithmetic."""

    @property
    def models(self) -> list[CountedModel]:
        """The target, then each draft model that has been loaded."""
        return [cast(CountedModel, running.model) for running in self._backends.loaded.values()]

    def sibling(self) -> str | None:
        """The draft model that `auto` would choose, if there is one."""
        return self._loader.sibling()

    def session(self, **changes: Any) -> Session:
        """A session with other drafting arguments, which has learnt nothing yet.

        It ignores the checkpoint's sampling defaults, so that a workload is sampled the same way on every model.
        """
        settings, target = dataclasses.replace(self._loader.settings, **changes), TargetState(self._loader.target.model)
        self._backends.use(settings)
        named = place_named_drafts(settings, self._backends, self._loader.placement)
        loader = dataclasses.replace(self._loader, settings=settings, target=target, named=named)
        return self._opened.enter_context(start(loader, sampling_defaults=False))

    def close(self) -> None:
        """Close every session that was made."""
        self._opened.close()
