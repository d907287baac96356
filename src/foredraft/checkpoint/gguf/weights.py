"""A GGUF file's tensors under their Hugging Face names, with the converter's changes undone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint.dtypes import STORED_AS, DType, to_float32
from foredraft.checkpoint.gguf.files import TensorReader
from foredraft.checkpoint.gguf.header import Tensor
from foredraft.checkpoint.protocols import Weights
from foredraft.errors import ModelError


@dataclass(frozen=True)
class View:
    """How to get one of transformers' tensors from a stored one."""

    tensor: Tensor
    outputs: range
    """Those of the stored tensor's rows, or of a vector's entries, that it has."""
    interleaved: int = 0
    """The size of a head, if the two halves of each were interleaved so that rope turns neighbouring rows."""
    plus: float = 0.0
    is_rate: bool = False
    """Whether the file has -exp(x) for x."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.outputs), *self.tensor.shape[1:]

    def stored_order(self, start: int, stop: int) -> NDArray[np.intp]:
        outputs = np.arange(start, stop)
        if half := self.interleaved // 2:
            within = outputs % self.interleaved
            outputs += within % half * 2 + within // half - within
        return outputs + self.outputs.start


class GgufWeights(Weights):
    def __init__(self, views: Mapping[str, View], reader: TensorReader, model_name: str) -> None:
        self._views = views
        self._reader = reader
        self._model_name = model_name

    def close(self) -> None:
        self._reader.close()

    def __contains__(self, name: str) -> bool:
        return name in self._views

    @property
    def names(self) -> list[str]:
        return list(self._views)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._view(name).shape

    def dtype(self, name: str) -> DType:
        return self._view(name).tensor.dtype

    def published_dtype(self, name: str) -> DType:
        return self.dtype(name)

    def read(self, name: str) -> NDArray[np.float32]:
        view = self._view(name)
        if view.tensor.dtype == "i64":  # a head's token ids, which safetensors hold as offsets
            return np.asarray(self._reader.rows(view.tensor, 0, 1).view(np.int64)[0] - view.outputs, np.float32)
        values = read_floats(self._reader, view.tensor).take(view.stored_order(0, len(view.outputs)), axis=0)
        if view.is_rate:
            with np.errstate(all="ignore"):  # a NaN is reported once it reaches the logits
                return np.log(-values)
        return values + np.float32(view.plus) if view.plus else values

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        view = self._view(name)
        stored_as = STORED_AS.get(view.tensor.dtype, np.uint8)
        if len(view.shape) > 2:  # rows are counted through a whole stack of experts
            return self._reader.rows(view.tensor, start, min(stop, math.prod(view.shape[:-1]))).view(stored_as)
        order = view.stored_order(start, min(stop, len(view.outputs)))
        first = int(order.min())
        rows = self._reader.rows(view.tensor, first, int(order.max()) + 1)
        return (rows[order - first] if view.interleaved else rows).view(stored_as)

    def _view(self, name: str) -> View:
        if name not in self._views:
            raise ModelError(f"{self._model_name} has no tensor for {name}; convert the model again")
        return self._views[name]


def read_floats(reader: TensorReader, tensor: Tensor) -> NDArray[np.float32]:
    rows = reader.rows(tensor, 0, math.prod(tensor.shape[:-1])).view(STORED_AS.get(tensor.dtype, np.uint8))
    return to_float32(rows, tensor.dtype).reshape(tensor.shape)
