"""Choosing a backend and a device for each model, and loading it there."""

from __future__ import annotations

import importlib.util
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from foredraft import machine
from foredraft.backends import Deployment
from foredraft.backends.cpu import CpuBackend, CpuModel
from foredraft.backends.graph_model import GraphModel
from foredraft.checkpoint import Checkpoint
from foredraft.checkpoint.heads import JoinedWeights, head_kind
from foredraft.errors import ModelError, RequestError, how_to_install
from foredraft.loading.heads import AttachedHead, vocabulary_of
from foredraft.loading.opened import OpenedModel, UsersModel
from foredraft.loading.settings import Settings
from foredraft.models import Unsupported, graph_for
from foredraft.models.heads import Target, head_for

if TYPE_CHECKING:
    from foredraft.backends.transformers import TransformersBackend
    from foredraft.backends.triton import TritonBackend, TritonModel

log = logging.getLogger("foredraft")

_INSTALL = how_to_install("transformers")
_USE_SAFETENSORS = "give the model's safetensors checkpoint"


@dataclass(frozen=True)
class Placement:
    """Where and how a model will run, decided before its weights are fetched."""

    origin: OpenedModel
    max_context: int
    device: str | None = None
    """Of the transformers backend. None is one of our own executors: the native one, unless `triton`."""
    weights: str = "original"
    draft: bool = False
    copy: bool = False
    """Whether this draft is the native target again, sharing its caches and tables."""
    head: str = ""
    """The kind of head that this draft is, if it is one."""
    triton: bool = False


class Backends:
    """Starts each backend when it is first needed, so that the native one never waits for torch."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._native_target: CpuModel | None = None
        self._triton_target: TritonModel | None = None

    @cached_property
    def native(self) -> CpuBackend:
        return CpuBackend(self._settings.threads)

    @cached_property
    def triton(self) -> TritonBackend:
        try:
            from foredraft.backends.triton import TritonBackend
        except (ImportError, OSError) as error:
            raise ModelError(f"the triton backend cannot start ({error!s:.100}); {how_to_install('gpu')}") from error
        return TritonBackend(self._settings.device or "auto", self._settings.dtype or "auto")

    @cached_property
    def transformers(self) -> TransformersBackend:
        if not has_transformers():
            cause = self._settings.needs_transformers or "this model"
            raise ModelError(f"{cause} needs the transformers backend; {_INSTALL}")
        try:
            from foredraft.backends.transformers import TransformersBackend
        except (ImportError, OSError) as error:
            raise ModelError(f"the transformers backend cannot start ({error!s:.100}); {_INSTALL}") from error
        return TransformersBackend(self._settings.threads, self._settings.dtype or "auto")

    def adopt(self, module: object) -> UsersModel:
        return UsersModel(self.transformers.describe(module))

    def place_target(self, origin: OpenedModel) -> Placement:
        """Judged without fetching any weights."""
        settings = self._settings
        if isinstance(origin, UsersModel):
            _check_users_model(settings, origin)
            return Placement(origin, origin.network.max_context, str(origin.network.device))
        if kind := head_kind(origin.config):
            raise ModelError(
                f"{origin.name} is a draft head ({kind}); give it as the draft of the model that it is for"
            )
        if settings.backend == "triton":
            self.triton  # noqa: B018 (starting it checks the device)
            instead = _USE_SAFETENSORS if origin.gguf_file else "drop backend 'triton'"
            return replace(self._natively(origin, "original", instead=instead), triton=True)
        if origin.gguf_file:
            _check_gguf_target(settings, origin)
            return self._natively(origin, _kept_weights(origin, "weights", settings.weights), instead=_USE_SAFETENSORS)
        if settings.needs_native:
            return self._natively(origin, settings.weights, instead=f"drop {settings.needs_native}")
        device = self._target_device(origin)
        if device == "cpu" and not settings.needs_transformers:
            try:
                return self._natively(origin, settings.weights)
            except Unsupported as error:
                return self._falling_back(origin, error)
        return Placement(origin, self.transformers.max_context(origin), device)

    def place_draft(self, origin: OpenedModel, target: Placement) -> Placement:
        """Beside a target on a GPU. Otherwise natively if possible, which is the quicker on a CPU."""
        settings = self._settings
        if isinstance(origin, UsersModel):
            if settings.draft_weights not in ("auto", "original"):
                raise RequestError("a draft that is already loaded keeps its weights; drop draft_weights")
            return Placement(origin, origin.network.max_context, str(origin.network.device), draft=True)
        if kind := head_kind(origin.config):
            return self.place_head(kind, origin, target)
        weights, device = settings.draft_weights, target.device or "cpu"
        if target.triton and weights in ("auto", "original") and not settings.compile_draft:
            with suppress(Unsupported):
                return Placement(origin, graph_for(origin.config).max_context, draft=True, triton=True)
        if origin.gguf_file:
            if settings.compile_draft:
                raise ModelError(f"{origin.name} is GGUF, which transformers does not run; drop compile_draft")
            weights = ("original" if origin.quantised else "int8") if weights == "auto" else weights
            weights = _kept_weights(origin, "draft_weights", weights)
            return self._natively(origin, weights, draft=True, instead=_USE_SAFETENSORS)
        if weights not in ("auto", "original"):
            return self._natively(origin, weights, draft=True, instead="drop draft_weights")
        if device == "cpu" and not settings.compile_draft:
            try:
                return self._natively(origin, "int8" if weights == "auto" else weights, draft=True)
            except Unsupported as error:
                return self._falling_back(origin, error, draft=True)
        return Placement(origin, self.transformers.max_context(origin), device, draft=True)

    def place_head(self, kind: str, origin: OpenedModel, target: Placement) -> Placement:
        """A head follows its target: four bits beside a quantised one, and otherwise eight."""
        if target.device is not None or not isinstance(target.origin, Checkpoint):
            raise ModelError(
                f"{origin.name} is a head, which needs its target on the native backend or on triton; use another draft"
            )
        head = head_for(kind, origin.config, Target(target.origin.config))
        weights = self._settings.draft_weights
        if target.triton:
            if weights not in ("auto", "original"):
                raise RequestError(
                    "the triton backend runs a head in the type that it is stored in; drop draft_weights"
                )
            self.triton.check_head_fits(head, origin.name)
            return Placement(origin, target.max_context, draft=True, head=kind, triton=True)
        if weights == "auto":
            weights = "int4" if target.origin.quantised or target.weights == "int4" else "int8"
        self.native.check_head_fits(head, weights, origin.name)
        return Placement(origin, target.max_context, None, weights, draft=True, head=kind)

    def attach(self, placement: Placement, target: Placement, running: Deployment) -> AttachedHead:
        """Load a head. The target that is `running` stays as it is, and lends its matrices."""
        origin, base = placement.origin, target.origin
        assert isinstance(origin, Checkpoint) and isinstance(base, Checkpoint)
        with origin.weights() as own, base.weights() as targets:
            weights = JoinedWeights(targets, own)
            head = head_for(placement.head, origin.config, Target(base.config), set(weights.names))
            vocabulary = vocabulary_of(head, weights, origin.name)
            grafted: GraphModel[Any]
            step: GraphModel[Any]
            if self._triton_target:
                grafted, step = self.triton.attach(self._triton_target, head, weights, origin.config)
                self.triton.deploy(step, origin.name, draft=True).warm_up()
                running = self.triton.deploy(grafted, base.name)
            else:
                assert self._native_target
                grafted, step = self.native.attach(self._native_target, head, weights, origin.config, placement.weights)
        grafted.pool.fit_snapshots(self._settings.cache_budget(running.free_memory()))
        return AttachedHead(replace(running, model=grafted), step, head, vocabulary)

    def load(self, placement: Placement) -> Deployment:
        origin, settings = placement.origin, self._settings
        compiled = placement.draft and settings.compile_draft
        if isinstance(origin, UsersModel):
            return self.transformers.load(origin.network, str(placement.device), compiled=compiled)
        if placement.triton:
            on_gpu = self.triton.load(origin)
            self._triton_target = self._triton_target if placement.draft else on_gpu
            on_gpu.pool.fit_snapshots(settings.cache_budget(self.triton.device.free_memory()))
            return self.triton.deploy(on_gpu, origin.name, draft=placement.draft)
        if placement.device is None:
            float32, runtime = settings.dtype == "float32", self.native.runtime
            copy_of = self._native_target if placement.copy else None
            model = self.native.load(origin, placement.weights, float32=float32, draft=placement.draft, copy_of=copy_of)
            self._native_target = self._native_target if placement.draft else model
            if not placement.copy:
                model.pool.fit_snapshots(settings.cache_budget(machine.available_memory()))
            label, threads = runtime.instruction_set, runtime.threads
            return Deployment(model, "native", "cpu", label, threads, machine.available_memory, model.executor.growth)
        if settings.shards > 1 and not placement.draft:
            return self.transformers.lead(origin, settings.shards)
        return self.transformers.load(origin, placement.device, compiled=compiled)

    def _natively(self, checkpoint: Checkpoint, weights: str, *, draft: bool = False, instead: str = "") -> Placement:
        """Unsupported gets out only if transformers can take over. `instead` says what keeps it from doing so."""
        try:
            graph = graph_for(checkpoint.config)
        except Unsupported as error:
            if instead or not has_transformers():
                steps = ", and ".join(filter(None, [instead, "" if has_transformers() else _INSTALL]))
                cause = f"{checkpoint.name}: {error.feature} is not supported by the native backend"
                raise ModelError(f"{cause}; to use transformers, {steps}") from None
            raise
        for notice in () if draft else graph.notices:
            log.warning("%s %s.", checkpoint.name, notice)
        return Placement(checkpoint, graph.max_context, None, weights, draft)

    def _falling_back(self, checkpoint: Checkpoint, cause: Unsupported, *, draft: bool = False) -> Placement:
        placement = Placement(checkpoint, self.transformers.max_context(checkpoint), "cpu", draft=draft)
        log.warning(
            "%s runs on transformers, which is slower: Foredraft's own kernels do not support %s.",
            checkpoint.name,
            cause.feature,
        )
        return placement

    def _target_device(self, checkpoint: Checkpoint) -> str:
        settings, asked = self._settings, self._settings.device or "auto"
        if settings.shards > 1:
            _check_job(settings)
            return self.transformers.rank_device(asked)
        if asked == "auto":
            return "cuda" if machine.has_gpu_driver() and self._fits_on_gpu(checkpoint) else "cpu"
        if asked != "cpu":
            self.transformers.check_device(asked)
        return asked

    def _fits_on_gpu(self, checkpoint: Checkpoint) -> bool:
        try:
            return self.transformers.has_cuda() and self.transformers.fits(checkpoint, "cuda")
        except ModelError:  # the native backend may manage, and if not, what is wrong will be said then
            return False


def has_transformers() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers", "accelerate"))


def _check_gguf_target(settings: Settings, checkpoint: Checkpoint) -> None:
    if asked := settings.needs_transformers:
        cause = f"{checkpoint.name} is GGUF, which runs only on the native backend, or on a GPU with backend 'triton'"
        raise RequestError(f"{cause}; drop {asked}, or {_USE_SAFETENSORS}")


def _kept_weights(checkpoint: Checkpoint, argument: str, weights: str) -> str:
    """Quantising twice would add the errors of both."""
    if not checkpoint.quantised or weights == "original":
        return weights
    log.warning(
        "%s is quantised already, so it keeps its values and %s %r is ignored.", checkpoint.name, argument, weights
    )
    return "original"


def _check_users_model(settings: Settings, model: UsersModel) -> None:
    if asked := settings.needs_native or ("backend 'triton'" if settings.backend == "triton" else ""):
        raise RequestError(f"a loaded model runs on the transformers backend; drop {asked}")
    if settings.shards > 1 or settings.revision is not None:
        raise RequestError("tensor_parallel and revision apply to loading; give the model's Hub id or folder instead")
    network = model.network
    own = {"device": (str(network.device), network.device.type), "dtype": (str(network.dtype).removeprefix("torch."),)}
    for name, values in own.items():
        if (given := getattr(settings, name)) not in (None, "auto", *values):
            raise RequestError(f"{name} is {given!r}, but the model's is {values[0]}; convert it first, or drop {name}")


def _check_job(settings: Settings) -> None:
    if (size := machine.job().size) != settings.shards:
        raise RequestError(
            f"tensor_parallel is {settings.shards}, but the job has {size} process{'es' * (size > 1)}; "
            f"start it with `torchrun --nproc-per-node {settings.shards}`, or as many over several machines"
        )
