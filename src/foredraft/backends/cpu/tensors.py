"""Matching a plan's tensors to a checkpoint's."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from foredraft.backends.cpu.plan import Plan
from foredraft.checkpoint import Weights
from foredraft.errors import ModelError

_PIECE_VALUES = 1 << 20


def row_ranges(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Pieces that are small enough to stay in the processor's cache, and are whole panels where they can be."""
    step = max(_PIECE_VALUES // width // 128, 1) * 128
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def match_tensors(plan: Plan, weights: Weights, source: str) -> dict[str, str]:
    """The stored name of each of the plan's tensors. A missing, misshapen or left-over one is an error."""

    def inconsistent(problem: str) -> ModelError:
        return ModelError(f"{source}: {problem}; the files do not belong together, so fetch or export the model again")

    shapes: dict[str, tuple[int, ...]] = {name: (size,) for vector in plan.vectors for name, size in vector.parts}
    for matrix in plan.matrices:
        for name, outputs in matrix.parts:
            shapes[name] = (matrix.inputs, outputs) if matrix.transposed else (outputs, matrix.inputs)

    stored = {name: found for name in shapes for found in (name, plan.prefix + name) if found in weights}
    for name, found in stored.items():
        if weights.shape(found) != shapes[name]:
            raise inconsistent(f"{found} has shape {weights.shape(found)}, but config.json implies {shapes[name]}")
    for found in sorted(set(weights.names) - set(stored.values())):
        if not found.endswith(plan.ignored):
            raise inconsistent(f"the weights hold {found!r}, which config.json does not describe")

    # A checkpoint that says "tied" but stores two different tables is run with both, as transformers runs it.
    tables = [stored[name] for name in plan.tied or () if name in stored]
    if plan.tied and tables and (len(tables) == 1 or _equal(weights, *tables)):
        stored.update(dict.fromkeys(plan.tied, tables[0]))
    for name in shapes:
        if name not in stored:
            raise inconsistent(f"the weights lack {name}, which config.json calls for")
    return stored


def _equal(weights: Weights, first: str, second: str) -> bool:
    return weights.dtype(first) == weights.dtype(second) and all(
        np.array_equal(weights.read_rows(first, *rows), weights.read_rows(second, *rows))
        for rows in row_ranges(*weights.shape(first))
    )
