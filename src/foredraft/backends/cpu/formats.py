"""The format that each matrix takes in memory, and what that comes to."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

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


def format_of(dtype: DType) -> Format:
    """The format that holds a stored type's values exactly."""
    return Format.coded if dtype in RARE_BLOCKS else Format[dtype]


def part_format(matrix: Matrix, part: str, stored: DType, weight_format: str, *, copy: bool = False) -> Format:
    """What is quantised already stays as it is. A `copy` only drafts, so its speed matters more than its precision."""
    if weight_format == "original" or matrix.role == "positions" or is_quantised(stored):
        return format_of(stored)
    if weight_format == "int8":
        return Format.q8_0
    if matrix.role != "layer":
        return Format.q6_k
    import os

    for rule in os.environ.get("RULES", "").split():
        pattern, _, name = rule.partition("=")
        if re.search(pattern, part):
            return Format[name]
    return Format.q4_k


def packed_bytes(graph: Graph, weight_format: str, stored: Callable[[Matrix], list[DType]], *, copy: bool) -> int:
    """The memory that the weights will take. A copy borrows its tables, and adds only a coarse output matrix."""

    def bits(matrix: Matrix) -> float:
        if matrix.role != "layer" and (copy or (matrix == graph.head and graph.naming.tied)):
            return matrix.outputs * BITS[COARSE_HEAD] if copy and matrix == graph.head else 0
        parts = zip(matrix.parts, stored(matrix), strict=True)
        return sum(
            rows * BITS[part_format(matrix, name, dtype, weight_format, copy=copy)] for (name, rows), dtype in parts
        )

    return int(sum(matrix.inputs * bits(matrix) for matrix in set(graph.matrices)) / 8)
