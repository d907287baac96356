"""Pages on the device. Each is its own allocation, so memory grows with the tokens in use, and nothing moves."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.backends.executor import PAGE_SLOTS
from foredraft.backends.triton.device import Device
from foredraft.models.graph import Carried, Convolve, Graph, KeyValues, Recur

_ALIGNMENT = 16


def _sizes(op: Convolve | Recur) -> tuple[int, int]:
    """The floats in a layer's state, and in its record of one row."""
    if isinstance(op, Convolve):
        return (op.weights.columns - 1) * op.x.width, op.x.width
    return op.key_dim * op.values.width, 2 * op.keys.width + op.values.width + 2 * op.heads


class DevicePages:
    """A page is shaped (slot, the keys and values of each layer in its group). Recurrent layers' pages are float32."""

    def __init__(self, device: Device, graph: Graph, dtype: torch.dtype) -> None:
        self._device = device
        self.dtype = dtype
        self.windows = graph.windows
        self.slot_sizes = dict.fromkeys(graph.windows, 0)
        self.offsets: dict[KeyValues, int] = {}
        for state in graph.states:
            self.offsets[state] = self.slot_sizes[state.window]
            self.slot_sizes[state.window] += -(-2 * state.heads * state.head_dim // _ALIGNMENT) * _ALIGNMENT
        self.carried_offsets: dict[Carried, tuple[int, int]] = {}
        """In a state page, and in a row page."""
        self.largest_state, states, records = 0, 0, 0
        for op in graph.recurrent:
            self.carried_offsets[op.state] = states, records
            state_size, record_size = (size + -size % _ALIGNMENT for size in _sizes(op))
            self.largest_state = max(self.largest_state, state_size)
            states, records = states + state_size, records + record_size
        self._layouts = [((PAGE_SLOTS, size), dtype) for size in self.slot_sizes.values()]
        self._layouts += [((1, max(states, 1)), torch.float32), ((1, records), torch.float32)]
        self._pages: dict[int, torch.Tensor] = {}
        self.addresses = np.zeros(1, np.int64)
        """By page. The last entry stays zero, for NO_PAGE."""

    def page_bytes(self, group: int) -> int:
        (slots, size), dtype = self._layouts[group]
        return slots * size * dtype.itemsize

    def open(self, page: int, group: int) -> None:
        shape, dtype = self._layouts[group]
        allocate = torch.zeros if group < len(self.windows) else torch.empty  # zeros may stand in for a head's keys
        with self._device.working():
            self._pages[page] = allocate(shape, dtype=dtype, device=self._device.place)
        if page + 1 >= len(self.addresses):
            self.addresses = np.pad(self.addresses, (0, page + 2))
        self.addresses[page] = self._pages[page].data_ptr()

    def drop(self, page: int) -> None:
        del self._pages[page]
        self.addresses[page] = 0

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target].copy_(self._pages[source])

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            slot = self._pages[source // PAGE_SLOTS][source % PAGE_SLOTS]
            self._pages[target // PAGE_SLOTS][target % PAGE_SLOTS].copy_(slot)
