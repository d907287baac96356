"""Finding a graph's tensors in a checkpoint, for any executor."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint import Weights
from foredraft.errors import ModelError
from foredraft.models.graph import Graph, Matrix, Vector

_PIECE_VALUES = 1 << 20


def row_ranges(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Pieces that are small enough to stay in the processor's cache, and are whole panels where they can be."""
    step = max(_PIECE_VALUES // width // 128, 1) * 128
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


class GraphTensors:
    """A checkpoint's weights, checked against a graph. A missing, misshapen or left-over tensor is an error."""

    def __init__(self, graph: Graph, weights: Weights, model_name: str) -> None:
        def inconsistent(problem: str) -> ModelError:
            remedy = "the files do not belong together, so fetch or export the model again"
            return ModelError(f"{model_name}: {problem}; {remedy}")

        shapes: dict[str, tuple[int, ...]] = {name: (size,) for vector in graph.vectors for name, size in vector.parts}
        for matrix in graph.matrices:
            for name, outputs in matrix.parts:
                shapes[name] = (matrix.inputs, outputs) if matrix.transposed else (outputs, matrix.inputs)

        naming = graph.naming
        stored = {name: prefix + name for name in shapes for prefix in naming.prefixes if prefix + name in weights}
        for name, found in stored.items():
            if weights.shape(found) != shapes[name]:
                raise inconsistent(f"{found} has shape {weights.shape(found)}, but config.json implies {shapes[name]}")
        for found in sorted(set(weights.names) - set(stored.values())):
            if not re.search(naming.unused, found):
                raise inconsistent(f"the weights hold {found!r}, which config.json does not describe")

        # A checkpoint that says "tied" but stores two different tables is run with both, as transformers runs it.
        tables = [stored[name] for name in naming.tied or () if name in stored]
        if naming.tied and tables and (len(tables) == 1 or _equal(weights, *tables)):
            stored.update(dict.fromkeys(naming.tied, tables[0]))
        for name in shapes:
            if name not in stored:
                raise inconsistent(f"the weights lack {name}, which config.json calls for")
        self.weights = weights
        self._stored = stored

    def names(self, tensors: Matrix | Vector) -> tuple[str, ...]:
        """Its parts' names in the checkpoint. Tied matrices have the same."""
        return tuple(self._stored[name] for name, _ in tensors.parts)

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        return np.concatenate([self.weights.read(name) for name in self.names(vector)]) + np.float32(vector.plus)


def _equal(weights: Weights, first: str, second: str) -> bool:
    return weights.dtype(first) == weights.dtype(second) and all(
        np.array_equal(weights.read_rows(first, *rows), weights.read_rows(second, *rows))
        for rows in row_ranges(*weights.shape(first))
    )
