"""The device as the engine sees it: a queue of passes and picks, which the host waits for once a round."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch
import triton

from foredraft.backends.triton.device import Device, Launch, launch
from foredraft.backends.triton.kernels import picks
from foredraft.core import Array, PickRule, drawn_token

_BLOCK = 4096

_Timing: TypeAlias = tuple[torch.cuda.Event, torch.cuda.Event, Callable[[float], None]]


class DeviceQueue:
    """Implements `Accelerator`, for all the models on one device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._drawn = 0
        self._timings: list[_Timing] = []
        self._finished: list[_Timing] = []

    def place(self, ids: Array) -> Array:
        with self._device.working():
            placed = torch.tensor(ids, dtype=torch.int64, device=self._device.place)
        if self._device.is_gpu:  # a pick among these is another kernel
            self.warm_up(len(placed), placed)
        return placed

    def pick(
        self, rows: Sequence[Array], rules: Sequence[tuple[PickRule, int]], count: int, ids: Array | None = None
    ) -> list[list[int]]:
        first, device = self._drawn, self._device
        if first + len(rows) * count >= len(device.drawn):
            raise MemoryError
        if rows:
            jobs = np.empty((len(rows), picks.JOB_FIELDS), np.int64)
            jobs[:, :3] = [(row.data_ptr(), key, rule.top_k) for row, (rule, key) in zip(rows, rules, strict=True)]
            jobs.view(np.float64)[:, 3:] = [(rule.temperature, rule.top_p, rule.min_p) for rule, _ in rules]
            with device.working():
                device.upload(jobs, placed := torch.empty(jobs.shape, dtype=torch.int64, device=device.place))
                self.pick_launch(placed, len(rows[0]), count, ids)()
        self._drawn += len(rows) * count
        return [[*map(drawn_token, range(start, start + count))] for start in range(first, self._drawn, count)]

    def warm_up(self, width: int, ids: Array | None = None) -> None:
        """Compile the pick for rows of this width."""
        with self._device.working():
            self.pick([torch.zeros(width, dtype=torch.float32, device=self._device.place)], [(PickRule(), 0)], 1, ids)
        self.wait()

    def pick_launch(self, jobs: torch.Tensor, width: int, count: int, ids: Array | None) -> Launch:
        block = min(triton.next_power_of_2(width), _BLOCK)
        arguments = jobs, self._device.drawn, self._drawn, ids, width, count
        return launch(picks.pick, (len(jobs),), *arguments, BLOCK=block, num_warps=max(block // 256, 1))

    @contextmanager
    def timed(self, report: Callable[[float], None]) -> Iterator[None]:
        if not self._device.is_gpu:
            began = time.perf_counter()
            yield
            report(time.perf_counter() - began)
            return
        start = self._mark()
        yield
        self._timings.append((start, self._mark(), report))

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device.place))
        return event

    def wait(self) -> list[int]:
        while self._finished:  # learning from the last round's times costs nothing while the device is busy
            start, stop, report = self._finished.pop(0)
            report(start.elapsed_time(stop) / 1e3)
        tokens: list[int] = self._device.drawn[: self._drawn + 1].tolist()  # copying nothing would not wait
        self._finished, self._timings, self._drawn = self._timings, [], 0
        return tokens[:-1]
