"""The one buffer that holds all that changes from pass to pass, so that a recorded pass can be replayed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from foredraft.backends.executor import PAGE_SLOTS, Batch, Integers
from foredraft.backends.triton.device import Device
from foredraft.backends.triton.kernels.common import Section
from foredraft.backends.triton.memory import DevicePages
from foredraft.backends.triton.sights import Sights, View
from foredraft.backends.triton.steps import addressed_steps
from foredraft.models.graph import Attend, Graph, Rope, Store

_FIRST_SIZE = 1 << 17
_PLAIN = ("tokens", "positions", "want", "shortlist")


class PassInputs:
    """The buffer starts with each section's offset and length, and their integers follow. One copy fills it."""

    def __init__(self, device: Device, graph: Graph, memory: DevicePages) -> None:
        self._device = device
        self._memory = memory
        self._views = list(dict.fromkeys(View.of(op) for op in graph.ops if isinstance(op, Attend)))
        self._stored = {op.state.window for op in graph.ops if isinstance(op, Store)}
        self._has_roots = any(isinstance(op, Rope) and op.at_root for op in graph.ops)
        names: list[Hashable] = [*_PLAIN, "roots", "branches", "steps", "step_starts"]
        names += [(kind, window) for kind in ("pages", "slots") for window in memory.windows]
        names += [(kind, view) for kind in ("items", "sights") for view in self._views]
        self._entries = {name: 2 * index for index, name in enumerate(names)}
        self.buffer = torch.zeros(_FIRST_SIZE, dtype=torch.int64, device=device.place)
        """It is replaced by a larger one when a pass needs that."""
        self._scratch: list[torch.Tensor] = []

    def section(self, name: Hashable) -> Section:
        return Section(self.buffer, self.buffer[self._entries[name] :])

    def fill(self, batch: Batch, room: int) -> None:
        """Attention has `room` for so many parts."""
        header, pieces = [0] * (2 * len(self._entries)), []
        size = len(header)
        for name, integers in self._sections(batch, room).items():
            header[self._entries[name] : self._entries[name] + 2] = size, len(integers)
            pieces.append(np.asarray(integers, np.int64))
            size += len(integers)
        if size > len(self.buffer):
            self.buffer = self.buffer.new_zeros(2 * size)
        self._device.upload(np.concatenate([header, *pieces]), self.buffer[:size])

    def _sections(self, batch: Batch, room: int) -> dict[Hashable, Integers | Sequence[int]]:
        memory, sights, rows = self._memory, Sights(batch), np.diff(batch.row_starts)
        sections: dict[Hashable, Integers | Sequence[int]] = {name: getattr(batch, name) for name in _PLAIN}
        sections["branches"] = sights.branches
        if self._has_roots:
            sections["roots"] = batch.lengths.repeat(rows)
        own_pages, places = batch.page_starts[:-1].repeat(rows) + batch.slots // PAGE_SLOTS, batch.slots % PAGE_SLOTS
        for group, (window, table) in enumerate(zip(memory.windows, batch.page_tables, strict=True)):
            sections["pages", window] = pages = memory.addresses[table]
            if window in self._stored:
                sections["slots", window] = pages[own_pages] + places * (memory.page_bytes(group) // PAGE_SLOTS)
        for view in self._views:
            sections["items", view], sections["sights", view] = sights.work(view, room)
        if len(batch.steps):
            self._scratch = []  # the device runs in order, so the last pass will be done with it
            sections["steps"] = addressed_steps(batch, memory.addresses, self._new_scratch)
            sections["step_starts"] = batch.step_starts
        return sections

    def _new_scratch(self) -> int:
        self._scratch.append(torch.empty(self._memory.largest_state, dtype=torch.float32, device=self._device.place))
        return self._scratch[-1].data_ptr()
