"""The executor that runs a graph on a GPU. A pass is one copy of its inputs, and one replay."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from foredraft.backends.executor import Batch
from foredraft.backends.triton.buffers import Workspace
from foredraft.backends.triton.compiler import Compiler, Resources, room_for_parts
from foredraft.backends.triton.device import Device, Launch
from foredraft.backends.triton.inputs import PassInputs
from foredraft.backends.triton.memory import DevicePages
from foredraft.backends.triton.tiling import FEWEST_ROWS, bucket_for
from foredraft.backends.triton.weights import DeviceWeights
from foredraft.core import Array, Growth
from foredraft.models.graph import Graph

log = logging.getLogger("foredraft")

CHUNK_ROWS = 1024
USUAL_BUCKETS = [
    *((rows, FEWEST_ROWS) for rows in (CHUNK_ROWS, 512, 256, 128, 64, 32, 16)),
    (128, 128),
    (64, 64),
    (32, 32),
]
"""Rows and wanted rows. The largest come first, so that the others fit in their buffers."""

_FREE_ROWS = 64
"""An estimate, from which the planner's learning starts."""
_PROGRESS_SECONDS = 3


@dataclass(frozen=True)
class Recording:
    replay: Callable[[], None]
    logits: torch.Tensor
    launches: Sequence[Launch]
    """They keep alive the buffers that the replay uses."""


class TritonExecutor:
    def __init__(self, graph: Graph, device: Device, weights: DeviceWeights, memory: DevicePages | None = None) -> None:
        self.memory = memory or DevicePages(device, graph, weights.dtype)
        inputs = PassInputs(device, graph, self.memory)
        self.resources = Resources(graph, device, weights, self.memory, inputs, Workspace(device.place))
        read = {m: m.share * sum(piece.bytes for piece in weights.matrices[m]) for m in graph.multiplied}
        self.weight_bytes = round(sum(read.values()))
        self.growth = Growth.of(read, free_rows=_FREE_ROWS)
        self._recordings: dict[tuple[int, int], Recording] = {}
        self._recorded_inputs = inputs.buffer

    def warm_up(self, name: str, most_rows: int) -> None:
        """Compile and record the usual buckets on no rows, so that neither a user nor the planner meets that delay."""
        shown = time.monotonic()
        keys = [key for key in USUAL_BUCKETS if key[0] <= most_rows and key not in self._recordings]
        with self.resources.device.working():
            self.resources.inputs.buffer.zero_()
            for done, key in enumerate(keys):
                compiled = Compiler(self.resources, *key)
                for index, each in enumerate(compiled.launches):
                    if time.monotonic() > shown + _PROGRESS_SECONDS:
                        share, shown = (done + index / len(compiled.launches)) / len(keys), time.monotonic()
                        log.info("Compiling kernels for %s, which later starts reuse: %d%%", name, 100 * share)
                    each()
                self._record(key, compiled)

    def run(self, batch: Batch) -> Array:
        graph, device, inputs = self.resources.graph, self.resources.device, self.resources.inputs
        wanted, key = len(batch.want), (bucket_for(len(batch.tokens)), bucket_for(len(batch.want)))
        with device.working():
            inputs.fill(batch, room_for_parts(graph, key[0]))
            if inputs.buffer is not self._recorded_inputs:
                self._recordings, self._recorded_inputs = {}, inputs.buffer
            compiled = self._recordings.get(key) or Compiler(self.resources, *key)
            if len(batch.shortlist):
                compiled.logits[:wanted].fill_(-torch.inf)
            if isinstance(compiled, Recording):
                compiled.replay()
            else:
                for each in compiled.launches:
                    each()
                self._record(key, compiled)
            return compiled.logits[:wanted].clone()

    def _record(self, key: tuple[int, int], compiled: Compiler) -> None:
        self._recordings[key] = Recording(
            self.resources.device.record(compiled.launches), compiled.logits, compiled.launches
        )
