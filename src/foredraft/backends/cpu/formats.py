"""The format that each matrix takes in memory, and what that comes to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from foredraft.backends.cpu._kernels import Format
from foredraft.checkpoint import DType
from foredraft.checkpoint.dtypes import RARE_BLOCKS, is_quantised
from foredraft.models.graph import Graph, Matrix

WEIGHT_FORMATS = ("original", "int8", "int4")
COARSE_HEAD = Format.q4_k

BITS: Mapping[Format, float] = {
    **dict.fromkeys([Format.bf16, Format.f16, Format.fixed16], 16),
    **dict.fromkeys([Format.q4_0, Format.q4_k, Format.iq4_nl], 4.5),
    **dict.fromkeys([Format.q5_0, Format.q5_k], 5.5),
    Format.f32: 32,
    Format.q4_1: 5,
    Format.q5_1: 6,
    Format.q8_0: 8.5,
    Format.q2_k: 2.625,
    Format.q3_k: 3.5625,
    Format.q6_k: 6.5625,
    Format.iq4_xs: 4.3125,
    Format.mxfp4: 4.25,
    Format.coded: 4.5625,
}

_LAYER = re.compile(r"\.(\d+)\.")
_VALUES = re.compile(r"\.v_proj\.")
_MLP_OUTPUTS = re.compile(r"\.(down_proj|output_linear|mlp\.c_proj|w2)\.")


def format_of(dtype: DType) -> Format:
    """The format that holds a stored type's values exactly."""
    return Format.coded if dtype in RARE_BLOCKS else Format[dtype]


class FormatChoice:
    """The formats of one graph's matrices under one of WEIGHT_FORMATS."""

    def __init__(self, graph: Graph, weight_format: str) -> None:
        self._graph = graph
        self._weight_format = weight_format
        self._layers = 1 + max(_layer_of(name) for matrix in graph.matrices for name, _ in matrix.parts)

    def of_parts(self, matrix: Matrix, stored: Sequence[DType]) -> list[Format]:
        """What is quantised already stays as it is."""
        return [
            format_of(dtype) if is_quantised(dtype) or self._keeps(matrix) else self._rounded(matrix, name)
            for (name, _), dtype in zip(matrix.parts, stored, strict=True)
        ]

    def packed_bytes(self, stored: Callable[[Matrix], Sequence[DType]], *, copy: bool) -> int:
        """The memory that the weights will take. A copy borrows its tables, and adds only a coarse output matrix."""
        head = self._graph.head
        own = [
            m for m in self._graph.matrices if not m.is_table or not (copy or (m is head and self._graph.naming.tied))
        ]
        return self.bytes_of(own, stored) + int(copy * head.outputs * head.inputs * BITS[COARSE_HEAD] / 8)

    def bytes_of(self, matrices: Iterable[Matrix], stored: Callable[[Matrix], Sequence[DType]]) -> int:
        bits = 0.0
        for matrix in matrices:
            for (_, rows), packed in zip(matrix.parts, self.of_parts(matrix, stored(matrix)), strict=True):
                bits += (matrix.experts or 1) * rows * matrix.inputs * BITS[packed]
        return int(bits / 8)

    def _keeps(self, matrix: Matrix) -> bool:
        return self._weight_format == "original" or matrix.role in ("positions", "gate")

    def _rounded(self, matrix: Matrix, name: str) -> Format:
        """int4 spends six bits where they do the most good: on tables, values, and the outer layers' MLP outputs."""
        if self._weight_format == "int8":
            return Format.q8_0
        is_outer = min(_layer_of(name), self._layers - 1 - _layer_of(name)) < self._layers // 8
        matters = matrix.is_table or _VALUES.search(name) or (is_outer and _MLP_OUTPUTS.search(name))
        return Format.q6_k if matters else Format.q4_k


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := _LAYER.search(name)) else 0
