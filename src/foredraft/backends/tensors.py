"""Finding a graph's tensors in a checkpoint, for any executor."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import product

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint import Checkpoint, Config, DType, Weights
from foredraft.checkpoint.dtypes import SUPPORTED
from foredraft.checkpoint.experts import StackedExperts
from foredraft.checkpoint.layout import has_mxfp4_experts
from foredraft.errors import ModelError
from foredraft.models.graph import Graph, Matrix, Vector

log = logging.getLogger("foredraft")

_PIECE_VALUES = 1 << 20
_IN_A_LAYER = re.compile(r"(.+?\.\d+)\.(.+)")


def row_ranges(rows: int, width: int, values: int = _PIECE_VALUES) -> Iterator[tuple[int, int]]:
    """Pieces of about so many `values`, which by default stay in the processor's cache. Most are whole panels."""
    step = max(values // width // 128, 1) * 128
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def declared_dtypes(checkpoint: Checkpoint) -> Callable[[Matrix], list[DType]]:
    """Only the size matters here. A config that says nothing gets the benefit of the doubt until the files are read."""
    declared = checkpoint.config.text("dtype", "torch_dtype", default="")
    dtype = "f32" if declared == "float32" else declared if declared in SUPPORTED else "bf16"
    experts = "mxfp4" if has_mxfp4_experts(checkpoint.config) else dtype
    return lambda matrix: [experts if matrix.experts else dtype] * len(matrix.parts)


class GraphTensors:
    """A checkpoint's weights, checked against a graph. A `copy` of a model that is loaded repeats no notice."""

    def __init__(self, graph: Graph, weights: Weights, config: Config, *, copy: bool = False) -> None:
        weights = StackedExperts(weights) if any(matrix.experts for matrix in graph.matrices) else weights
        model_name, shapes = config.source, _shapes(graph)
        naming = graph.naming
        stored: dict[str, str] = {}
        for name, shape in shapes.items():
            spellings = dict.fromkeys([name, *(name.replace(*alias) for alias in naming.aliases)])
            for found in filter(weights.__contains__, map("".join, product(naming.prefixes, spellings))):
                if stored.setdefault(name, found) != found:
                    raise _inconsistent(model_name, f"the weights hold both {stored[name]} and {found}")
                if _squeezed(actual := weights.shape(found)) != _squeezed(shape):
                    raise _inconsistent(model_name, f"{found} has shape {actual}, but {config.file} implies {shape}")
        used = set(stored.values())

        # A checkpoint that says "tied" but stores two different tables is run with both, as transformers runs it.
        tables = [stored[name] for name in naming.tied or () if name in stored]
        if naming.tied and tables and (len(tables) == 1 or _equal(weights, *tables)):
            stored.update(dict.fromkeys(naming.tied, tables[0]))
        for name in shapes:
            if name not in stored:
                raise _inconsistent(model_name, f"the weights lack {name}, which {config.file} calls for")
        if not copy:
            check_unused(
                model_name, used, set(weights.names) - used, weights.misindexed - used, naming.unused, config.file
            )
        self.weights = weights
        self._stored = stored

    def names(self, tensors: Matrix | Vector) -> tuple[str, ...]:
        """Its parts' names in the checkpoint. Tied matrices have the same."""
        return tuple(self._stored[name] for name, _ in tensors.parts)

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        values = np.concatenate([self.weights.read(name).ravel() for name in self.names(vector)])
        with np.errstate(invalid="ignore"):  # a NaN is reported once it reaches the logits
            return values + np.float32(vector.plus)


def _shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for vector in graph.vectors:
        shapes |= {
            name: (size // vector.columns, vector.columns) if vector.columns else (size,) for name, size in vector.parts
        }
    for matrix in graph.matrices:
        for name, outputs in matrix.parts:
            shape = (matrix.inputs, outputs) if matrix.transposed else (outputs, matrix.inputs)
            shapes[name] = (matrix.experts, *shape) if matrix.experts else shape
    return shapes


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A convolution's weights have a middle size of one, which GGUF drops."""
    return (shape[0], shape[2]) if len(shape) == 3 and shape[1] == 1 else shape


def check_unused(
    model_name: str,
    used: Set[str],
    unused: Set[str],
    misindexed: Set[str],
    usual: str = "$^",
    file: str = "config.json",
) -> None:
    """Give one notice for the tensors that a model does not use, leaving out those that match `usual`.

    A whole layer more, with the same tensors as one that is used, means that the config belongs to other weights.
    """
    layers, used_layers = _by_layer(used | unused), _by_layer(used)
    complete = {frozenset(layers[layer]) for layer in used_layers}
    unusual = {name for name in unused if not re.search(usual, name)}
    if extra := [layer for layer in _by_layer(unusual) if layer not in used_layers and layers[layer] in complete]:
        raise _inconsistent(model_name, f"the weights hold {min(extra)!r:.150}, a layer that {file} does not have")
    if names := sorted(unusual | misindexed):
        others = f" and {len(names) - 1} more" if names[1:] else ""
        log.warning("%s lists tensors that the model does not use: %.150r%s.", model_name, names[0], others)


def _by_layer(names: Iterable[str]) -> dict[str, set[str]]:
    """Group "layers.3.mlp.weight" as "mlp.weight" under "layers.3"."""
    layers = defaultdict(set)
    for match in filter(None, map(_IN_A_LAYER.fullmatch, names)):
        layers[match[1]].add(match[2])
    return layers


def _inconsistent(model_name: str, problem: str) -> ModelError:
    return ModelError(f"{model_name}: {problem}; the files do not belong together, so fetch or export the model again")


def _equal(weights: Weights, first: str, second: str) -> bool:
    return weights.dtype(first) == weights.dtype(second) and all(
        np.array_equal(weights.read_rows(first, *rows), weights.read_rows(second, *rows))
        for rows in row_ranges(*weights.shape(first))
    )
