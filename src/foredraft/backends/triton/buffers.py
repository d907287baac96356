"""The memory for a graph's values."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import count

import torch
import triton.language as tl
from torch import Tensor

from foredraft.backends.triton.kernels.common import Rows
from foredraft.models.graph import Value

_ALIGNMENT = 16


class Workspace:
    """Named buffers, which all of a model's buckets share, since only one runs at a time."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self.buffers: dict[Hashable, Tensor] = {}

    def take(self, name: Hashable, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A buffer that is too small is replaced, and stays only with the launches that use it."""
        if (key := (name, dtype)) not in self.buffers or len(self.buffers[key]) < size:
            self.buffers[key] = torch.empty(size, dtype=dtype, device=self._place)
        return self.buffers[key][:size]


def rows_of(data: Tensor, width: int) -> Rows:
    return Rows(data, width, 0, tl.constexpr(1))


class ValueBuffers:
    """Gives each value a buffer for one bucket of rows, and takes it back after the value's last use."""

    def __init__(self, workspace: Workspace, bucket: int) -> None:
        self._workspace = workspace
        self._bucket = bucket
        self._live: dict[int, tuple[Hashable, Rows]] = {}

    def write(self, value: Value, dtype: torch.dtype, parts: int = 1, *, added: bool = False) -> Rows:
        """A product may leave several `parts`. If it has `added` them, only one takes memory."""
        taken, stride = {name for name, _ in self._live.values()}, value.width + -value.width % _ALIGNMENT
        name = next(name for number in count() if (name := (stride, dtype, parts, number)) not in taken)
        part_stride = 0 if added or parts == 1 else self._bucket * stride
        data = self._workspace.take(name, self._bucket * stride + (parts - 1) * part_stride, dtype)
        self._live[value.id] = name, Rows(data, stride, part_stride, tl.constexpr(parts))
        return self.read(value)

    def read(self, value: Value) -> Rows:
        rows = self._live[value.id][1]
        return rows._replace(data=rows.data[value.offset :])

    def release(self, value_id: int) -> None:
        self._live.pop(value_id, None)
