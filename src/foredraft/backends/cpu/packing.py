"""Packing a checkpoint's tensors for the kernels, a few rows at a time, so that memory peaks at the packed size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Format
from foredraft.backends.tensors import GraphTensors, row_ranges
from foredraft.checkpoint import to_float32
from foredraft.models.graph import Graph, Matrix

WEIGHT_FORMATS = ("original", "int8", "int4")

_BITS: Mapping[Format, float] = {Format.f32: 32, Format.bf16: 16, Format.f16: 16, Format.int8: 8.5, Format.int4: 4.5}


def packed_format(matrix: Matrix, weight_format: str, stored: Format) -> Format:
    if weight_format == "original" or matrix.role == "positions":
        return stored
    # Four bits in the embedding and head would cost much accuracy and save little.
    return Format.int4 if weight_format == "int4" and matrix.role == "layer" else Format.int8


def packed_bytes(graph: Graph, weight_format: str, stored: Format, *, copy: bool = False) -> int:
    """The memory that the weights will take. A copy borrows its tables, and adds only a coarse output matrix."""
    formats = {m: packed_format(m, weight_format, stored) for m in graph.matrices if m.role == "layer" or not copy}
    if copy:
        formats[graph.head] = Format.int4
    elif graph.naming.tied:
        del formats[graph.head]
    return int(sum(matrix.outputs * matrix.inputs * _BITS[packed] for matrix, packed in formats.items()) / 8)


def _suits_fixed16(matrix: Matrix) -> bool:
    """Whether it is multiplied at all, is wide enough for the speed to matter, and needs little padding."""
    padding = -matrix.inputs % _kernels.FIXED16_GROUP
    return matrix.role != "positions" and matrix.inputs >= 4 * _kernels.FIXED16_GROUP and padding <= matrix.inputs / 14


class Packer:
    """Packs each of a graph's matrices once. Those in `borrowed` are packed already."""

    def __init__(
        self,
        runtime: _kernels.Runtime,
        tensors: GraphTensors,
        weight_format: str,
        borrowed: Mapping[Matrix, _kernels.Matrix],
        *,
        float32: bool,
    ) -> None:
        self.tensors = tensors
        self._runtime = runtime
        self._weights = tensors.weights
        self._weight_format = weight_format
        self._float32 = float32
        self._packed = {tensors.names(matrix): packed for matrix, packed in borrowed.items()}

    def published_format(self, matrix: Matrix) -> Format:
        """What its size in memory follows, even where an adapter's sums come as float32."""
        return _holding(map(self._weights.published_dtype, self.tensors.names(matrix)))

    def matrix(self, matrix: Matrix) -> _kernels.Matrix:
        names = self.tensors.names(matrix)
        if names not in self._packed:
            self._packed[names] = self.pack(matrix, self._target(matrix))
        return self._packed[names]

    def pack(self, matrix: Matrix, target: Format) -> _kernels.Matrix:
        packed, first = _kernels.Matrix(self._runtime, target, matrix.outputs, matrix.inputs), 0
        for name, (_, outputs) in zip(self.tensors.names(matrix), matrix.parts, strict=True):
            dtype = self._weights.dtype(name)
            given = target if target in (Format.f32, Format.f16) else Format[dtype]
            for start, stop in [(0, matrix.inputs)] if matrix.transposed else row_ranges(outputs, matrix.inputs):
                rows = self._weights.read_rows(name, start, stop)
                if given.name != dtype:
                    rows = to_float32(rows, dtype).astype(np.float32 if given == Format.f32 else np.float16)
                packed.fill(first + start, given, np.ascontiguousarray(rows.T if matrix.transposed else rows))
            first += outputs
        return packed

    def _target(self, matrix: Matrix) -> Format:
        target = packed_format(matrix, self._weight_format, self.published_format(matrix))
        if target not in (Format.bf16, Format.f16):
            return target
        worth_halving = _suits_fixed16(matrix) and not self._float32
        if worth_halving and self._runtime.fixed16_is_faster:
            return Format.fixed16
        if _holding(map(self._weights.dtype, self.tensors.names(matrix))) == target:
            return target
        # An adapter's changes are small, and bf16 would round much of them away.
        return Format.f16 if worth_halving else Format.f32


def _holding(dtypes: Iterable[str]) -> Format:
    """The format that holds all of these exactly."""
    first, *others = set(dtypes)
    return Format.f32 if others else Format[first]
