"""One GPU, or the CPU under Triton's interpreter: launching kernels, recording them, and moving numbers there."""

from __future__ import annotations

import gc
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from foredraft import machine
from foredraft.backends.cuda import free_gpu_memory
from foredraft.errors import ModelError, RequestError, one_line

_MOST_DRAWN = 1 << 16
"""Tokens in one round. A full batch of the largest trees draws about a third as many."""
_CAPTURING = threading.Lock()


@dataclass(frozen=True)
class Launch:
    """A kernel with all its arguments. None of them depends on a batch."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    """Its compile-time constants, and Triton's own options."""

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Launch:
    return Launch(kernel, grid, arguments, {"enable_fp_fusion": False, **options})


class Device:
    def __init__(self, place: torch.device, processors: int, generation: int = 0) -> None:
        """`generation` is the major part of a GPU's compute capability."""
        self.place = place
        self.processors = processors
        self.generation = generation
        self.is_gpu = place.type == "cuda"
        with self.working():
            self.drawn = torch.zeros(_MOST_DRAWN, dtype=torch.int64, device=place)
        """The tokens that this round's picks have drawn, where any model's pass can read them."""

    @classmethod
    def named(cls, name: str) -> Device:
        if triton.knobs.runtime.interpret:
            if name not in ("auto", "cpu"):
                raise RequestError(
                    f"device is {name!r}, but TRITON_INTERPRET runs kernels on the CPU; drop one of them"
                )
            return cls(torch.device("cpu"), processors=1)
        index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
        if name.partition(":")[0] not in ("auto", "cuda"):
            raise RequestError(f"device is {name!r}, but the triton backend runs on CUDA; drop one of them")
        if index >= count or torch.version.hip:
            found = f"only {count}" if count and not torch.version.hip else "none"
            raise RequestError(
                f"the triton backend needs NVIDIA GPU {index}, and PyTorch finds {found}; "
                "check PyTorch's build and the driver, or drop backend"
            )
        facts = torch.cuda.get_device_properties(index)
        if facts.major < 8:
            raise RequestError(f"the triton backend needs an Ampere GPU or a later one, not {facts.name}; drop backend")
        _start_driver()
        return cls(torch.device("cuda", index), facts.multi_processor_count, facts.major)

    @property
    def label(self) -> str:
        return f"{self.place}, {torch.cuda.get_device_name(self.place)}" if self.is_gpu else "Triton's interpreter"

    def free_memory(self) -> int | None:
        return free_gpu_memory(self.place) if self.is_gpu else machine.available_memory()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Kernels go to this device, and running out of its memory is a MemoryError.

        A tensor that was made in a caller's inference mode could not be written outside it, so that mode is left.
        """
        try:
            place = torch.cuda.device(self.place) if self.is_gpu else np.errstate(all="ignore")
            with place, torch.inference_mode(False):
                yield
        except RuntimeError as error:
            # Only tensors have an error of their own. A context, a kernel's code and a graph take memory too.
            if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
                raise MemoryError from error
            raise

    def upload(self, integers: NDArray[np.int64], target: torch.Tensor) -> None:
        """Without waiting. PyTorch keeps the pinned copy until the device has read it."""
        source = torch.from_numpy(integers)
        target.copy_(source.pin_memory() if self.is_gpu else source, non_blocking=True)

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that repeats the launches, which must each have run once. Recording runs none of them."""

        def run() -> None:
            for each in launches:
                each()

        if not self.is_gpu:
            return run
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        with _undisturbed(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


def _start_driver() -> None:
    """Triton builds its bridge to CUDA from C source, when it is first used."""
    try:
        triton.runtime.driver.active.get_current_device  # noqa: B018
    except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        raise ModelError(
            f"Triton cannot start ({one_line(error)}); it needs a C compiler, Python's headers and libcuda.so.1"
        ) from error


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A capture fails if the collector frees a dropped model's graph, or if another capture waits for the device."""
    with _CAPTURING:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
