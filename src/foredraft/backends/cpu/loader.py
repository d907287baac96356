"""From a checkpoint to a model that runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeAlias

from foredraft import machine
from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu.executor import CpuExecutor
from foredraft.backends.cpu.formats import WEIGHT_FORMATS, FormatChoice
from foredraft.backends.cpu.packing import Packer
from foredraft.backends.graph_model import GraphModel
from foredraft.backends.tensors import GraphTensors, declared_dtypes
from foredraft.checkpoint import Checkpoint, Config, DType, Weights
from foredraft.errors import ModelError, RequestError
from foredraft.models import Graph, graph_for
from foredraft.models.graph import Matrix
from foredraft.models.heads import Head

CpuModel: TypeAlias = GraphModel[CpuExecutor]


class CpuBackend:
    """Loads models that share one instruction set and one thread pool."""

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        runnable = _kernels.instruction_sets()
        instruction_set = instruction_set or os.environ.get("FOREDRAFT_ISA") or runnable[0]
        if instruction_set not in runnable:
            raise RequestError(f"FOREDRAFT_ISA is {instruction_set!r}; this processor runs {', '.join(runnable)}")
        threads = threads or machine.default_threads()
        try:
            self.runtime = _kernels.Runtime(instruction_set, threads)
        except RuntimeError as error:
            raise RequestError(f"cannot start {threads} threads ({error}); ask for fewer") from None

    def memory_needed(self, checkpoint: Checkpoint, weight_format: str, *, copy: bool = False) -> int:
        """About the size of the loaded weights, judged from the config alone. See `load` for a `copy`."""
        return FormatChoice(graph_for(checkpoint.config), weight_format).packed_bytes(
            declared_dtypes(checkpoint), copy=copy
        )

    def load(
        self,
        checkpoint: Checkpoint,
        weight_format: str = "original",
        *,
        float32: bool = False,
        draft: bool = False,
        copy_of: CpuModel | None = None,
    ) -> CpuModel:
        """`float32` keeps 16-bit weights and their arithmetic in floating point, even where fixed point is faster.

        A quantised `draft` gets exact logits for its likeliest tokens only. A `copy_of` a model that was loaded from
        the same checkpoint reads that model's caches, and borrows its embeddings and output matrix.
        """
        graph, copy = graph_for(checkpoint.config), copy_of is not None
        _check_memory(checkpoint, graph, weight_format, declared_dtypes(checkpoint), copy)
        with checkpoint.weights() as weights:
            tensors = GraphTensors(graph, weights, checkpoint.config, copy=copy)
            tables = {m: pieces for m, pieces in copy_of.executor.packed.items() if m.is_table} if copy_of else {}
            packer = Packer(self.runtime, tensors, FormatChoice(graph, weight_format), tables, float32=float32)
            _check_memory(checkpoint, graph, weight_format, packer.published_dtypes, copy)
            layout = copy_of.executor.layout if copy_of else None
            coarse = draft and (weight_format != "original" or checkpoint.quantised)
            try:
                executor = CpuExecutor(self.runtime, graph, packer, layout, coarse_head=coarse)
            except MemoryError:
                smaller = "a smaller quantisation" if checkpoint.quantised else "int4 weights"
                raise ModelError(f"{checkpoint.name}: ran out of memory; free some, or use {smaller}") from None
        return GraphModel(graph, executor, copy_of.pool if copy_of else None)

    def check_head_fits(self, head: Head, weight_format: str, name: str) -> None:
        """Judged from the config alone, before the head downloads."""
        formats = FormatChoice(head.step, weight_format)
        needed = formats.bytes_of(head.own_matrices, lambda matrix: ["bf16"] * len(matrix.parts))
        if (available := machine.available_memory()) is not None and needed + machine.WORKING_BYTES > available:
            size, free = machine.format_bytes(needed), machine.format_bytes(available)
            raise ModelError(f"{name} needs {size} of memory and {free} is available; free some, or use another draft")

    def attach(
        self, target: CpuModel, head: Head, weights: Weights, config: Config, weight_format: str
    ) -> tuple[CpuModel, CpuModel]:
        """The target with a head's states in its caches, and the head's step. Both borrow the target's matrices."""
        tensors = GraphTensors(head.whole, weights, config, copy=True)
        packer = Packer(
            self.runtime, tensors, FormatChoice(head.step, weight_format), target.executor.packed, float32=False
        )
        coarse = weight_format != "original" and head.step.head != target.graph.head
        try:
            grafted = GraphModel(head.target, CpuExecutor(self.runtime, head.target, packer, None, coarse_head=False))
            step = CpuExecutor(self.runtime, head.step, packer, grafted.executor.layout, coarse_head=coarse)
        except MemoryError:
            raise ModelError(f"{config.source}: ran out of memory; free some, or use another draft") from None
        return grafted, GraphModel(head.step, step, grafted.pool)


def _check_memory(
    checkpoint: Checkpoint, graph: Graph, weight_format: str, stored: Callable[[Matrix], list[DType]], copy: bool
) -> None:
    available = machine.available_memory()
    needs = {
        option: FormatChoice(graph, option).packed_bytes(stored, copy=copy) + machine.WORKING_BYTES
        for option in WEIGHT_FORMATS
    }
    if available is None or needs[weight_format] <= available:
        return
    fitting = [f"{option} weights ({machine.format_bytes(n)})" for option, n in needs.items() if n <= available]
    smaller = "a smaller quantisation or model" if checkpoint.quantised else "a smaller model"
    raise ModelError(
        f"{checkpoint.name} needs {machine.format_bytes(needs[weight_format])} of memory and "
        f"{machine.format_bytes(available)} is available; free some, or use {fitting[0] if fitting else smaller}"
    )
