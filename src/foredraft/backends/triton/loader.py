"""From a checkpoint to a model that runs on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
import triton

from foredraft import machine
from foredraft.backends import Deployment
from foredraft.backends.graph_model import GraphModel
from foredraft.backends.tensors import GraphTensors, declared_dtypes
from foredraft.backends.triton.device import Device
from foredraft.backends.triton.executor import CHUNK_ROWS, TritonExecutor
from foredraft.backends.triton.queue import DeviceQueue
from foredraft.backends.triton.sights import QUERIES, View
from foredraft.backends.triton.weights import FLOATS, DeviceWeights, bytes_on_device
from foredraft.checkpoint import Checkpoint, Config, DType, Weights
from foredraft.errors import ModelError, RequestError
from foredraft.models import Graph, graph_for
from foredraft.models.graph import Attend, Matrix
from foredraft.models.heads import Head

TritonModel: TypeAlias = GraphModel[TritonExecutor]

_WIDEST_HEAD = 512
_MOST_DRAFT_ROWS = 256


class TritonBackend:
    """Loads models that share one device. `dtype` is that of weights, keys and values, unless they are quantised."""

    def __init__(self, device: str = "auto", dtype: str = "auto") -> None:
        with _memory_for("the triton backend"):
            self.device = Device.named(device)
        self.queue = DeviceQueue(self.device)
        if dtype == "bfloat16" and not self.device.is_gpu:
            raise RequestError("Triton's interpreter cannot multiply bfloat16; use the dtype float16 or float32")
        self._dtype: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)

    def load(self, checkpoint: Checkpoint) -> TritonModel:
        graph = graph_for(checkpoint.config)
        _check_attention(graph, checkpoint.name)
        self._dtype_that_fits(checkpoint.name, graph, declared_dtypes(checkpoint))
        with checkpoint.weights() as stored, _memory_for(checkpoint.name), self.device.working():
            tensors = GraphTensors(graph, stored, checkpoint.config)
            dtype = self._dtype_that_fits(
                checkpoint.name, graph, lambda matrix: [*map(tensors.weights.published_dtype, tensors.names(matrix))]
            )
            weights = DeviceWeights(graph, tensors, self.device.place, dtype, {})
            return GraphModel(graph, TritonExecutor(graph, self.device, weights))

    def memory_needed(self, checkpoint: Checkpoint) -> int:
        """The bytes that a model's weights will take, judged from its config alone."""
        return self._sized(graph_for(checkpoint.config), declared_dtypes(checkpoint))[1]

    def check_head_fits(self, head: Head, name: str) -> None:
        """Judged from the config alone, before the head downloads."""
        _check_attention(head.whole, name)
        dtype = self._dtype or torch.bfloat16
        self._check_fits(name, sum(bytes_on_device(m, ["bf16"] * len(m.parts), dtype) for m in head.own_matrices))

    def attach(
        self, target: TritonModel, head: Head, stored: Weights, config: Config
    ) -> tuple[TritonModel, TritonModel]:
        """The target with a head's states in its caches, and the head's step. Both borrow the target's matrices."""
        tensors, own = GraphTensors(head.whole, stored, config, copy=True), target.executor.resources.weights
        with _memory_for(config.source), self.device.working():
            weights = DeviceWeights(head.whole, tensors, self.device.place, own.dtype, own.matrices)
            grafted = GraphModel(head.target, TritonExecutor(head.target, self.device, weights))
            step = TritonExecutor(head.step, self.device, weights, grafted.executor.memory)
        return grafted, GraphModel(head.step, step, grafted.pool)

    def deploy(self, model: TritonModel, name: str, *, draft: bool = False) -> Deployment:
        """Its kernels are compiled, and its passes recorded, only once it is known to be the model that will run."""

        def warm_up() -> None:
            if self.device.is_gpu:
                with _memory_for(name):
                    model.executor.warm_up(name, _MOST_DRAFT_ROWS if draft else CHUNK_ROWS)
                    self.queue.warm_up(model.vocab_size)

        device, dtype = self.device, str(model.executor.memory.dtype).removeprefix("torch.")
        return Deployment(
            model,
            backend="triton",
            device=str(device.place),
            label=f"{device.label}, {dtype}",
            threads=1,
            free_memory=device.free_memory,
            growth=model.executor.growth,
            chunk=CHUNK_ROWS if device.is_gpu else 0,
            accelerator=self.queue,
            warm_up=warm_up,
        )

    def _dtype_that_fits(self, name: str, graph: Graph, stored: Callable[[Matrix], Sequence[DType]]) -> torch.dtype:
        dtype, weight_bytes = self._sized(graph, stored)
        self._check_fits(name, weight_bytes)
        return dtype

    def _sized(self, graph: Graph, stored: Callable[[Matrix], Sequence[DType]]) -> tuple[torch.dtype, int]:
        """The type that a model will run in, and the bytes of its weights."""
        dtype = self._dtype or self._own_dtype(
            each for m in graph.multiplied if m.role == "layer" for each in stored(m)
        )
        own = [matrix for matrix in graph.matrices if not (matrix is graph.head and graph.naming.tied)]
        return dtype, sum(bytes_on_device(matrix, stored(matrix), dtype) for matrix in own)

    def _own_dtype(self, stored: Iterable[DType]) -> torch.dtype:
        """The type that all the layers are stored in. Otherwise bfloat16, in which no value can overflow."""
        kinds = set(stored)
        dtype = FLOATS.get(kinds.pop(), torch.bfloat16) if len(kinds) == 1 else torch.bfloat16
        return torch.float32 if dtype == torch.bfloat16 and not self.device.is_gpu else dtype

    def _check_fits(self, name: str, weight_bytes: int) -> None:
        needed = weight_bytes + machine.working_bytes(self.device.place.type)
        if (free := self.device.free_memory()) is not None and needed > free:
            raise ModelError(
                f"{name} needs {machine.format_bytes(needed)} of memory on {self.device.place} and "
                f"{machine.format_bytes(free)} is available; free some, or use a smaller model or GGUF file"
            )


@contextmanager
def _memory_for(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelError(f"{name}: the device ran out of memory; free some, or use a smaller model") from None
    except triton.OutOfResources as error:
        raise ModelError(
            f"{name}: a kernel needs more {error.name} than this GPU has ({error.required} against {error.limit}); "
            "use a 16-bit dtype, or another backend"
        ) from None


def _check_attention(graph: Graph, name: str) -> None:
    for op in graph.ops:
        if isinstance(op, Attend) and (View.of(op).group > QUERIES or op.state.head_dim > _WIDEST_HEAD):
            raise ModelError(
                f"{name}: the triton backend takes heads of up to {_WIDEST_HEAD} dimensions, and up to {QUERIES} query "
                "heads for each head of keys; use another backend"
            )
