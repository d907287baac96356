"""The transformers backend's entry point: checks devices and memory, and loads a model, whole or sharded."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable

import torch

from foredraft import machine
from foredraft.backends import Deployment
from foredraft.backends.cuda import free_gpu_memory
from foredraft.backends.transformers import library, mirror
from foredraft.backends.transformers.compiled import CompiledModel
from foredraft.backends.transformers.library import Network
from foredraft.backends.transformers.packed import PackedModel
from foredraft.backends.transformers.ranks import Ranks
from foredraft.backends.transformers.replay import ReplayModel, Resumes
from foredraft.backends.transformers.trial import best_model
from foredraft.checkpoint import Checkpoint
from foredraft.checkpoint.adapters import AdaptedCheckpoint
from foredraft.core import TYPICAL_GROWTH, Growth
from foredraft.errors import ModelError, RequestError, one_line

log = logging.getLogger("foredraft")

_CHUNK_ROWS = 512
"""Prompt rows in one pass. PyTorch needs about this many to reach its full speed."""
_GROWTH = {"cpu": Growth(free_rows=64, surcharge=1.6), "cuda": Growth(free_rows=64)}
"""On a CPU, one row is a matrix-vector product and two take a far slower routine. CUDA's figure is an estimate."""


class TransformersBackend:
    def __init__(self, threads: int | None = None, dtype: str = "auto") -> None:
        self._threads = threads
        self._dtype = dtype
        self._outlines: dict[Checkpoint, library.Outline] = {}
        if threads:
            torch.set_num_threads(threads)

    def max_context(self, checkpoint: Checkpoint) -> int:
        """The longest context, from the config alone. Raises if this backend cannot run the model."""
        return self._outline(checkpoint).max_context

    def fits(self, checkpoint: Checkpoint, device: str) -> bool:
        free = _free_memory(torch.device(device))
        return free is None or self._needed(checkpoint, torch.device(device)) <= free

    def has_cuda(self) -> bool:
        return torch.cuda.is_available()

    def check_device(self, name: str) -> None:
        kind, _, index = name.partition(":")
        count = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}[kind]
        if int(index or 0) >= count:
            found = f"only {count}" if count else "no such device"
            raise RequestError(f"device is {name!r}, but PyTorch finds {found}; check its build, or use another device")

    def rank_device(self, asked: str) -> str:
        """The device of this rank. transformers shards over GPUs whenever it sees any."""
        name = f"cuda:{machine.job().local_rank}" if self.has_cuda() else "cpu"
        if asked not in ("auto", name.partition(":")[0]):
            raise RequestError(
                f"device is {asked!r}, but this rank gets {name}; drop device, and choose with CUDA_VISIBLE_DEVICES"
            )
        if name != "cpu" and machine.job().local_size > (count := torch.cuda.device_count()):
            raise RequestError(f"each rank needs a GPU of its own, and this machine has {count}; start fewer here")
        return name

    def describe(self, module: object) -> Network:
        return Network(module)

    def load(self, origin: Checkpoint | Network, device: str, *, compiled: bool = False) -> Deployment:
        if isinstance(origin, Checkpoint):
            self._prepare(origin, torch.device(device))
            origin = library.load(origin, self._dtype, torch.device(device))
        return _running(origin, compiled=compiled)

    def lead(self, checkpoint: Checkpoint, shards: int) -> Deployment:
        """Load rank 0's shard. The returned model tells the other ranks to run each pass with it."""
        running, ranks = self._shard(checkpoint, shards)
        model, label = mirror.Leader(running.model, ranks), f"{running.label}, {shards} ranks"
        return dataclasses.replace(running, model=model, label=label)

    def follow(self, checkpoint: Checkpoint, shards: int) -> None:
        """Load another rank's shard, and run the passes that rank 0 asks for until it finishes."""
        running, ranks = self._shard(checkpoint, shards)
        mirror.follow(running.model, ranks)

    def _shard(self, checkpoint: Checkpoint, shards: int) -> tuple[Deployment, Ranks]:
        job, device = machine.job(), torch.device(self.rank_device("auto"))
        self._check_shards(checkpoint, shards)
        neighbours = job.local_size if device.type == "cpu" else 1
        self._prepare(checkpoint, device, shards, neighbours)
        if not self._threads:  # torchrun would leave each rank one
            torch.set_num_threads(max(machine.default_threads() // job.local_size, 1))
        ranks = Ranks(device)
        checkpoint.weights().close()
        ranks.meet()
        network = library.load(checkpoint, self._dtype, device, shards)
        ranks.meet()
        return _running(network, agree=ranks.share, neighbours=neighbours), ranks

    def _check_shards(self, checkpoint: Checkpoint, shards: int) -> None:
        """Refuse what cannot be sharded, which transformers would find out only after the download."""
        if isinstance(checkpoint, AdaptedCheckpoint):
            raise RequestError(
                "an adapter cannot be used with tensor_parallel; merge it with peft, and load the result"
            )
        outline = self._outline(checkpoint)
        if not outline.has_sharding_plan:
            raise ModelError(f"transformers has no plan for sharding {checkpoint.name}; drop tensor_parallel")
        if outline.sharded_heads % shards:
            raise RequestError(
                f"{shards} ranks cannot share the {outline.sharded_heads} key-value heads of {checkpoint.name}; "
                "choose a tensor_parallel that divides them"
            )

    def _prepare(self, checkpoint: Checkpoint, device: torch.device, shards: int = 1, neighbours: int = 1) -> None:
        needed, free = self._needed(checkpoint, device, shards) * neighbours, _free_memory(device)
        if free is not None and needed > free:
            raise ModelError(
                f"{checkpoint.name} needs {machine.format_bytes(needed)} of memory on {device} and "
                f"{machine.format_bytes(free)} is available; free some, or use more devices or a smaller model"
            )
        if not self._threads and torch.get_num_threads() > machine.default_threads():
            torch.set_num_threads(machine.default_threads())  # torch overlooks a container's quota

    def _outline(self, checkpoint: Checkpoint) -> library.Outline:
        if checkpoint not in self._outlines:
            self._outlines[checkpoint] = library.outline(checkpoint, self._dtype)
        return self._outlines[checkpoint]

    def _needed(self, checkpoint: Checkpoint, device: torch.device, shards: int = 1) -> int:
        return self._outline(checkpoint).weight_bytes // shards + machine.working_bytes(device.type)


def _running(
    network: Network, *, compiled: bool = False, agree: Callable[[bool], bool] = bool, neighbours: int = 1
) -> Deployment:
    """Choose the fastest way to run a loaded model. `neighbours` processes share the device's memory."""
    model, device = best_model(network, agree), network.device
    if compiled:
        if not isinstance(model, PackedModel):
            raise ModelError(f"{network.name} has no static cache to compile; drop compile_draft")
        try:
            with library.quiet():
                model = CompiledModel(network)
        except Exception as error:  # torch.compile's errors share no base class
            raise ModelError(f"cannot compile {network.name} ({one_line(error)}); drop compile_draft") from error
    resumes = model.resumes if isinstance(model, ReplayModel) else Resumes.FREELY
    if resumes is Resumes.NEVER and not machine.job().rank:
        log.warning("%s has no cache that Foredraft can use, so each pass reads the whole text.", network.name)
    if network.max_context < network.stated_context and not machine.job().rank:
        message = "%s takes %d tokens, not %d: LongRoPE switches there."
        log.warning(message, network.name, network.max_context, network.stated_context)
    place = f"{device}, {torch.cuda.get_device_name(device)}" if device.type == "cuda" else str(device)
    stepwise = resumes is Resumes.BY_SINGLE_TOKENS
    return Deployment(
        model,
        backend="transformers",
        device=str(device),
        label=f"{place}, {str(network.dtype).removeprefix('torch.')}",
        threads=torch.get_num_threads(),
        free_memory=lambda: None if (free := _free_memory(device)) is None else free // neighbours,
        growth=_GROWTH.get(device.type, TYPICAL_GROWTH),
        scores_trees=isinstance(model, PackedModel),
        chunk=_CHUNK_ROWS,
        cannot_speculate="its state goes on by only one token a pass, so a draft cannot be scored" if stepwise else "",
    )


def _free_memory(device: torch.device) -> int | None:
    return free_gpu_memory(device) if device.type == "cuda" else machine.available_memory()
