"""Packing a checkpoint's tensors for the kernels, a few rows at a time, so that memory peaks at the packed size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft.backends.codebooks import CODEBOOKS, Codebook, widened
from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Format
from foredraft.backends.cpu.formats import FormatChoice, format_of
from foredraft.backends.tensors import GraphTensors, row_ranges
from foredraft.checkpoint import DType, to_float32
from foredraft.checkpoint.dtypes import is_quantised
from foredraft.models.graph import Matrix, Vector

_UNSCALED = (Format.f32, Format.bf16, Format.f16, Format.fixed16)
_OWN_ROUNDING = Codebook((), unit=2**-8)
"""With this unit, an f16 scale suits weights from about 1e-7 to 30,000."""


class _Part(NamedTuple):
    name: str
    outputs: int
    format: Format
    codebook: Codebook


def padded_outputs(matrix: Matrix) -> int:
    """Each expert of a stack starts a panel of its own."""
    return matrix.outputs + -matrix.outputs % _kernels.EXPERT_PADDING


def _suits_fixed16(matrix: Matrix) -> bool:
    """Whether it may be rounded, is wide enough for the speed to matter, and needs little padding."""
    padding = -matrix.inputs % _kernels.FIXED16_GROUP
    return (
        matrix.role in ("layer", "tokens")
        and matrix.inputs >= 4 * _kernels.FIXED16_GROUP
        and padding <= matrix.inputs / 14
    )


class Packer:
    """Packs each of a graph's matrices once. Those in `borrowed` are packed already."""

    def __init__(
        self,
        runtime: _kernels.Runtime,
        tensors: GraphTensors,
        formats: FormatChoice,
        borrowed: Mapping[Matrix, list[_kernels.Matrix]],
        *,
        float32: bool,
    ) -> None:
        self.tensors = tensors
        self._runtime = runtime
        self._weights = tensors.weights
        self._formats = formats
        self._float32 = float32
        self._packed = {tensors.names(matrix): pieces for matrix, pieces in borrowed.items()}

    def published_dtypes(self, matrix: Matrix) -> list[DType]:
        """What its size in memory follows, even where an adapter's sums come as float32."""
        return _alike(map(self._weights.published_dtype, self.tensors.names(matrix)))

    def pieces(self, matrix: Matrix, gain: Vector | None = None) -> list[_kernels.Matrix]:
        """The matrix's outputs in order, split wherever the format changes. `gain` is that of the norm before it."""
        names = self.tensors.names(matrix)
        if names not in self._packed:
            runs = groupby(self._parts(matrix), lambda part: (part.format, part.codebook))
            self._packed[names] = [self._pack(matrix, list(parts), gain) for _, parts in runs]
        return self._packed[names]

    def table(self, matrix: Matrix) -> _kernels.Matrix:
        (whole,) = self.pieces(matrix)
        return whole

    def head_format(self, head: Matrix) -> Format:
        return self._parts(head)[0].format

    def rounded(self, head: Matrix, target: Format) -> _kernels.Matrix:
        """A copy of an output matrix, which only ever shortlists a draft's tokens."""
        return self._pack(head, [_Part(self.tensors.names(head)[0], head.outputs, target, _OWN_ROUNDING)], None)

    def _parts(self, matrix: Matrix) -> list[_Part]:
        names, parts = self.tensors.names(matrix), []
        targets = self._formats.of_parts(matrix, self.published_dtypes(matrix))
        for name, (_, outputs), target, dtype in zip(
            names, matrix.parts, targets, _alike(map(self._weights.dtype, names)), strict=True
        ):
            if target in (Format.bf16, Format.f16):
                target = self._sixteen_bit_format(matrix, target, dtype)
            is_rounded = target != format_of(dtype) and target not in _UNSCALED
            parts.append(
                _Part(name, outputs, target, _OWN_ROUNDING if is_rounded else CODEBOOKS.get(dtype, Codebook(())))
            )
        return parts

    def _sixteen_bit_format(self, matrix: Matrix, published: Format, given: DType) -> Format:
        worth_halving = _suits_fixed16(matrix) and not self._float32
        if worth_halving and self._runtime.fixed16_is_faster:
            return Format.fixed16
        if Format[given] == published:
            return published
        # An adapter's changes are small, and bf16 would round much of them away.
        return Format.f16 if worth_halving else Format.f32

    def _pack(self, matrix: Matrix, parts: Sequence[_Part], gain: Vector | None) -> _kernels.Matrix:
        _, _, target, codebook = parts[0]
        stride = padded_outputs(matrix) if matrix.experts else sum(part.outputs for part in parts)
        outputs = stride * (matrix.experts or 1)
        packed = _kernels.Matrix(self._runtime, target, outputs, matrix.inputs, codebook.unit, codebook.entries)
        importance = _importance(self.tensors.vector(gain)) if gain and codebook == _OWN_ROUNDING else None
        for expert in range(matrix.experts or 1):
            first = expert * stride
            for part in parts:
                for start, stop in (
                    [(0, matrix.inputs)] if matrix.transposed else row_ranges(part.outputs, matrix.inputs)
                ):
                    given, rows = self._rows(part, expert * part.outputs + start, expert * part.outputs + stop)
                    rows = np.ascontiguousarray(rows.T if matrix.transposed else rows)
                    packed.fill(first + start, given, rows, importance)
                first += part.outputs
        return packed

    def _rows(self, part: _Part, start: int, stop: int) -> tuple[Format, NDArray[np.generic]]:
        """Rows in a format that the part's own takes."""
        rows, dtype = self._weights.read_rows(part.name, start, stop), self._weights.dtype(part.name)
        if part.format == Format.coded:
            return part.format, widened(rows, dtype)
        if part.format == Format.f16 and dtype != "f16":
            return part.format, to_float32(rows, dtype).astype(np.float16)
        if part.format == Format.f32 or (is_quantised(dtype) and part.codebook == _OWN_ROUNDING):
            return Format.f32, to_float32(rows, dtype)
        return Format[dtype], rows


def _alike(dtypes: Iterable[DType]) -> list[DType]:
    """The same types, except that floats of several types all become float32, so that they stay one product."""
    given = list(dtypes)
    mixed = len({dtype for dtype in given if not is_quantised(dtype)}) > 1
    return ["f32" if mixed and not is_quantised(dtype) else dtype for dtype in given]


def _importance(gain: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """An input's size follows its gain, and so does the harm of an error in the weights that multiply it."""
    with np.errstate(all="ignore"):
        relative = np.square(gain) / np.square(gain).mean() + np.float32(0.1)
    return relative if np.isfinite(relative).all() else None
