"""Packing a checkpoint's tensors for the kernels, a few rows at a time, so that memory peaks at the packed size."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Format
from foredraft.backends.cpu.plan import Matrix, Plan, Vector
from foredraft.backends.cpu.tensors import match_tensors, row_ranges
from foredraft.checkpoint import Weights

WEIGHT_FORMATS = ("original", "int8", "int4")

_BITS: Mapping[Format, float] = {Format.f32: 32, Format.bf16: 16, Format.f16: 16, Format.int8: 8.5, Format.int4: 4.5}


def packed_format(matrix: Matrix, weight_format: str, stored: Format) -> Format:
    if weight_format == "original" or matrix.role == "positions":
        return stored
    # Four bits in the embedding and head would cost much accuracy and save little.
    return Format.int4 if weight_format == "int4" and matrix.role == "layer" else Format.int8


def packed_bytes(plan: Plan, weight_format: str, stored: Format) -> int:
    """The memory that the plan's weights will take."""
    matrices = plan.matrices[:-1] if plan.tied else plan.matrices
    return int(sum(m.outputs * m.inputs * _BITS[packed_format(m, weight_format, stored)] for m in matrices) / 8)


def _suits_fixed16(matrix: Matrix) -> bool:
    """Whether it is multiplied at all, is wide enough for the speed to matter, and needs little padding."""
    padding = -matrix.inputs % _kernels.FIXED16_GROUP
    return matrix.role != "positions" and matrix.inputs >= 4 * _kernels.FIXED16_GROUP and padding <= matrix.inputs / 14


class Packer:
    """Makes each of a plan's matrices and vectors once."""

    def __init__(
        self, runtime: _kernels.Runtime, plan: Plan, weights: Weights, source: str, weight_format: str, fixed16: bool
    ) -> None:
        self._runtime = runtime
        self._weights = weights
        self._weight_format = weight_format
        self._fixed16 = fixed16
        self._stored = match_tensors(plan, weights, source)
        self._packed: dict[tuple[str, ...], _kernels.Matrix] = {}

    def stored_format(self, matrix: Matrix) -> Format:
        """Its parts' format, or the one that holds them all exactly."""
        dtypes = {self._weights.dtype(self._stored[name]) for name, _ in matrix.parts}
        return Format[dtypes.pop()] if len(dtypes) == 1 else Format.f32

    def vector(self, vector: Vector) -> list[float]:
        return [value for name, _ in vector.parts for value in self._weights.read(self._stored[name]).tolist()]

    def matrix(self, matrix: Matrix) -> _kernels.Matrix:
        names = self._names(matrix)
        if names not in self._packed:
            target = packed_format(matrix, self._weight_format, self.stored_format(matrix))
            if self._fixed16 and target in (Format.bf16, Format.f16) and _suits_fixed16(matrix):
                target = Format.fixed16
            self._packed[names] = self.pack(matrix, target)
        return self._packed[names]

    def pack(self, matrix: Matrix, target: Format) -> _kernels.Matrix:
        names, stored = self._names(matrix), self.stored_format(matrix)
        packed = _kernels.Matrix(self._runtime, target, matrix.outputs, matrix.inputs)
        first = 0
        for name, (_, outputs) in zip(names, matrix.parts, strict=True):
            widen = self._weights.dtype(name) != stored.name
            if widen or matrix.transposed:
                whole = self._weights.read(name) if widen else self._weights.read_rows(name, 0, matrix.inputs)
                packed.fill(first, stored, np.ascontiguousarray(whole.T if matrix.transposed else whole))
            else:
                for start, stop in row_ranges(outputs, matrix.inputs):
                    packed.fill(first + start, stored, self._weights.read_rows(name, start, stop))
            first += outputs
        return packed

    def _names(self, matrix: Matrix) -> tuple[str, ...]:
        return tuple(self._stored[name] for name, _ in matrix.parts)
