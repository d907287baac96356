"""One view of the several ways in which checkpoints store a layer's experts.

Whatever is stored, `X.experts.gate_proj.weight` has the shape (experts, outputs, inputs), and so have `up_proj` and
`down_proj`. A bias has the shape (experts, outputs). That is also how GGUF stores them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint.dtypes import DType, is_quantised, to_float32
from foredraft.checkpoint.protocols import Weights

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_STACKED = re.compile(r"(.*)\.(?:experts\.(gate_up|down)_proj(_bias)?|(input|output)_linear\.weight)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True)
class _Stack:
    sources: list[str]
    shape: tuple[int, ...]
    dtype: DType
    rows: Callable[[int, int, int], NDArray[Any]]
    """Takes an expert, and a start and a stop among its outputs."""


class StackedExperts(Weights):
    """Other tensors pass through. `read_rows` of a stack counts rows through all its experts, and stays inside one."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.misindexed = weights.misindexed
        self._transposed = lru_cache(1)(self._read_transposed)
        self._stacks = dict([*self._joined(), *self._unfused()])
        self._sources = {name for stack in self._stacks.values() for name in stack.sources}

    def close(self) -> None:
        self._weights.close()

    def __contains__(self, name: str) -> bool:
        return name in self._stacks or name in self._weights

    @property
    def names(self) -> list[str]:
        return [*(name for name in self._weights.names if name not in self._sources), *self._stacks]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stacks[name].shape if name in self._stacks else self._weights.shape(name)

    def dtype(self, name: str) -> DType:
        return self._stacks[name].dtype if name in self._stacks else self._weights.dtype(name)

    def published_dtype(self, name: str) -> DType:
        return self._weights.published_dtype(self._stacks[name].sources[0] if name in self._stacks else name)

    def read(self, name: str) -> NDArray[np.float32]:
        if (stack := self._stacks.get(name)) is None:
            return self._weights.read(name)
        return to_float32(
            np.stack([stack.rows(each, 0, stack.shape[1]) for each in range(stack.shape[0])]), stack.dtype
        )

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        if (stack := self._stacks.get(name)) is None:
            return self._weights.read_rows(name, start, stop)
        expert, first = divmod(start, stack.shape[1])
        return stack.rows(expert, first, first + stop - start)

    def _joined(self) -> Iterator[tuple[str, _Stack]]:
        """Experts that have a tensor each. If those do not match, the stack is missing, and is reported so."""
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for match in filter(None, map(_ONE_EXPERT.fullmatch, self._weights.names)):
            found[f"{match[1]}.{_PROJECTIONS.get(match[3], match[3])}.weight"][int(match[2])] = match[0]
        for name, by_index in found.items():
            sources = [by_index[index] for index in range(len(by_index)) if index in by_index]
            shapes, dtypes = {*map(self._weights.shape, sources)}, {*map(self._weights.dtype, sources)}
            if len(sources) == len(by_index) and len(shapes) == 1:
                dtype = dtypes.pop() if len(dtypes) == 1 else "f32"  # as when an adapter changes only some
                yield (
                    name,
                    _Stack(sources, (len(sources), *shapes.pop()), dtype, partial(self._own_rows, sources, dtype)),
                )

    def _unfused(self) -> Iterator[tuple[str, _Stack]]:
        """Experts in one tensor, with the gate and the up projection together.

        gpt-oss, which alone has biases, interleaves those two, and stores floats as (inputs, outputs).
        """
        for match in filter(None, map(_STACKED.fullmatch, self._weights.names)):
            source, shape, is_bias = match[0], self._weights.shape(match[0]), bool(match[3])
            if len(shape) != (2 if is_bias else 3):
                continue
            dtype, is_gpt_oss = self._weights.dtype(source), is_bias or f"{source}_bias" in self._weights
            transposed = is_gpt_oss and not is_bias and not is_quantised(dtype)
            experts, outputs, *inputs = (shape[0], shape[2], shape[1]) if transposed else shape
            parts = ["gate", "up"] if "gate_up" in match.groups() or "input" in match.groups() else ["down"]
            size = outputs // len(parts)
            for index, part in enumerate(parts if size * len(parts) == outputs else []):
                own = range(index, outputs, len(parts)) if is_gpt_oss else range(index * size, (index + 1) * size)
                read = self._bias_rows if is_bias else self._transposed_rows if transposed else self._stacked_rows
                stack = _Stack([source], (experts, size, *inputs), dtype, partial(read, source, own))
                yield f"{match[1]}.experts.{part}_proj.{'bias' if is_bias else 'weight'}", stack

    def _own_rows(self, sources: list[str], dtype: DType, expert: int, start: int, stop: int) -> NDArray[Any]:
        rows, stored = self._weights.read_rows(sources[expert], start, stop), self._weights.dtype(sources[expert])
        return rows if stored == dtype else to_float32(rows, stored)

    def _stacked_rows(self, source: str, own: range, expert: int, start: int, stop: int) -> NDArray[Any]:
        first, wanted = expert * self._weights.shape(source)[1], own[start:stop]
        return self._weights.read_rows(source, first + wanted[0], first + wanted[-1] + 1)[:: own.step]

    def _bias_rows(self, source: str, own: range, expert: int, start: int, stop: int) -> NDArray[Any]:
        return self._weights.read_rows(source, expert, expert + 1).ravel().take(own[start:stop])

    def _transposed_rows(self, source: str, own: range, expert: int, start: int, stop: int) -> NDArray[Any]:
        return self._transposed(source, expert).take(own[start:stop], axis=0)

    def _read_transposed(self, source: str, expert: int) -> NDArray[Any]:
        inputs = self._weights.shape(source)[1]
        return np.ascontiguousarray(self._weights.read_rows(source, expert * inputs, (expert + 1) * inputs).T)
