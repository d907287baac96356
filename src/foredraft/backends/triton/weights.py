"""Putting a checkpoint's tensors on the device, a piece at a time, in the layouts that the kernels read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from foredraft.backends.codebooks import CODEBOOKS, widened
from foredraft.backends.tensors import GraphTensors, row_ranges
from foredraft.backends.triton.blocks import BLOCK_TYPES, WIDENED, BlockType
from foredraft.backends.triton.kernels.matrices import Planes
from foredraft.checkpoint import DType
from foredraft.checkpoint.dtypes import is_quantised
from foredraft.models.graph import Graph, Matrix, Vector

FLOATS: Mapping[DType, torch.dtype] = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
FLOAT_STEP, GROUPS_A_STEP = 64, 4
"""What a product takes in one turn of its loop: so many inputs of a float matrix, or groups of a quantised one."""

_PIECE_VALUES = 1 << 24


@dataclass(frozen=True)
class Piece:
    """Some of a matrix's outputs, in one format."""

    planes: Planes
    outputs: int
    """Of one expert."""
    dtype: torch.dtype
    """What its inputs are rounded to."""

    @property
    def bytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes if isinstance(plane, Tensor))


def arithmetic_type(matrix: Matrix, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if matrix.role in ("gate", "positions") else dtype


def bytes_on_device(matrix: Matrix, stored: Sequence[DType], dtype: torch.dtype) -> int:
    floats = 8 * arithmetic_type(matrix, dtype).itemsize
    bits = [BLOCK_TYPES.get(each, WIDENED).bits if is_quantised(each) else floats for each in stored]
    rows = sum(outputs * each for (_, outputs), each in zip(matrix.parts, bits, strict=True))
    return int((matrix.experts or 1) * rows * matrix.inputs / 8)


class DeviceWeights:
    """Every matrix and vector of a graph. Those that are `borrowed` are on the device already."""

    def __init__(
        self,
        graph: Graph,
        tensors: GraphTensors,
        place: torch.device,
        dtype: torch.dtype,
        borrowed: Mapping[Matrix, list[Piece]],
    ) -> None:
        self.dtype = dtype
        self._place = place
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        self.on_host = {vector: tensors.vector(vector) for vector in graph.vectors}
        self._vectors = {vector: torch.tensor(values, device=place) for vector, values in self.on_host.items()}
        by_names = {tensors.names(matrix): borrowed[matrix] for matrix in graph.matrices if matrix in borrowed}
        for matrix in graph.matrices:
            if (names := tensors.names(matrix)) not in by_names:  # tied matrices have the same
                parts = [(name, outputs) for name, (_, outputs) in zip(names, matrix.parts, strict=True)]
                runs = groupby(parts, lambda part: each if is_quantised(each := tensors.weights.dtype(part[0])) else "")
                by_names[names] = [self._piece(tensors, matrix, list(run), blocks) for blocks, run in runs]
        self.matrices = {matrix: by_names[tensors.names(matrix)] for matrix in graph.matrices}

    def vector(self, vector: Vector | None) -> Tensor | None:
        return self._vectors[vector] if vector else None

    def constant(self, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """A small table, which is kept for as long as the model."""
        if (key := (dtype, *values)) not in self._constants:
            self._constants[key] = torch.tensor(values, dtype=dtype, device=self._place)
        return self._constants[key]

    def _piece(self, tensors: GraphTensors, matrix: Matrix, parts: Sequence[tuple[str, int]], blocks: DType) -> Piece:
        """`blocks` is the parts' type if they are quantised. A stack of experts has only one part."""
        experts, dtype = matrix.experts or 1, arithmetic_type(matrix, self.dtype)
        kind = BLOCK_TYPES.get(blocks, WIDENED) if blocks else None
        outputs, first = sum(outputs for _, outputs in parts), 0
        planes: dict[str, Tensor] = {}
        for name, own in parts:
            stored = tensors.weights.dtype(name)
            ranges = [(0, own)] if matrix.transposed else row_ranges(own, matrix.inputs, _PIECE_VALUES)
            for expert, (start, stop) in product(range(experts), ranges):
                start, stop = expert * own + start, expert * own + stop
                rows = tensors.weights.read_rows(name, *((0, matrix.inputs) if matrix.transposed else (start, stop)))
                if kind:
                    found = _block_planes(self._placed(widened(rows, stored) if kind is WIDENED else rows), kind)
                else:
                    floats = self._placed(rows.T if matrix.transposed else rows).view(FLOATS[stored]).to(dtype)
                    found = {"low": _in_groups(floats, FLOAT_STEP, triton.cdiv(matrix.inputs, FLOAT_STEP))}
                for key, plane in found.items():
                    if key not in planes:
                        planes[key] = plane.new_empty((len(plane), experts * outputs, plane.shape[2]))
                    planes[key][:, first + start : first + stop] = plane
            first += own
        return Piece(self.planes(planes, experts * outputs, blocks, dtype), outputs, dtype)

    def planes(self, found: Mapping[str, Tensor], outputs: int, blocks: DType, dtype: torch.dtype) -> Planes:
        sizes = (0, 0, 0, FLOAT_STEP, 1, 1)
        if blocks:
            kind = BLOCK_TYPES.get(blocks, WIDENED)
            sizes = (
                kind.low_bits,
                kind.high_bits,
                kind.zero,
                kind.group,
                kind.values // kind.group,
                GROUPS_A_STEP,
            )
        codebook = CODEBOOKS.get(blocks)
        entries = codebook and self.constant((*codebook.entries, *[0] * (16 - len(codebook.entries))), dtype)
        planes = map(found.get, ("low", "high", "scales", "subscales", "minimums", "subminimums"))
        return Planes._make([*planes, entries, codebook.unit if codebook else 1.0, outputs, *map(tl.constexpr, sizes)])

    def _placed(self, rows: NDArray[Any]) -> Tensor:
        given: ArrayLike = np.ascontiguousarray(rows).view(np.int16) if rows.dtype == np.uint16 else rows
        return torch.tensor(given, device=self._place).contiguous()


def _block_planes(rows: Tensor, kind: BlockType) -> dict[str, Tensor]:
    fields = kind.fields(rows.reshape(-1, kind.size))
    inputs = rows.shape[1] // kind.size * kind.values
    padded = inputs + -inputs % (GROUPS_A_STEP * kind.group)
    codes = _in_groups(fields.codes.reshape(len(rows), -1), kind.group, padded // kind.group)
    planes = {"low": _packed(codes, kind.low_bits)}
    if kind.high_bits:
        planes["high"] = _packed(codes >> kind.low_bits, kind.high_bits)
    for name, factors in vars(fields).items():
        if name != "codes" and factors is not None:
            factors = factors.reshape(len(rows), -1)
            planes[name] = _in_groups(factors, 1, factors.shape[1] * padded // inputs)
    return planes


def _in_groups(rows: Tensor, size: int, groups: int) -> Tensor:
    """Shaped (group, row, size), and padded with zeros."""
    padded = torch.nn.functional.pad(rows, (0, groups * size - rows.shape[1]))
    return torch.unflatten(padded, 1, (groups, size)).transpose(0, 1)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """The lowest `bits` of each code, with the first code in the lowest bits of its byte."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (torch.unflatten(codes & (1 << bits) - 1, 2, (-1, 8 // bits)) << shifts).sum(3, dtype=torch.uint8)
