"""A forward pass as typed, frozen data.

A graph is a list of ops in the order that they run. Each op writes one new value, with a row for each token of the
pass, and no value is written twice. It is made from the config alone, so a model's size is known, and its features
are checked, before any weights are downloaded.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu_erf", "relu"]


@dataclass(frozen=True)
class Value:
    """An op's output, or a run of its columns."""

    id: int
    width: int
    offset: int = 0

    def split(self, *widths: int) -> list[Value]:
        offsets = accumulate(widths, initial=self.offset)
        return [Value(self.id, width, offset) for width, offset in zip(widths, offsets, strict=False)]


@dataclass(frozen=True)
class Matrix:
    """Checkpoint tensors of (name, outputs), stacked so that they run as one product."""

    parts: tuple[tuple[str, int], ...]
    inputs: int
    role: Literal["layer", "tokens", "positions"] = "layer"
    """A layer's weights, or a table with a row for each token or position."""
    transposed: bool = False
    """Whether the checkpoint stores it as (inputs, outputs)."""

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


@dataclass(frozen=True)
class Vector:
    """One-dimensional checkpoint tensors of (name, size), end to end."""

    parts: tuple[tuple[str, int], ...]
    plus: float = 0.0
    """Added to every entry, for a gain that is stored as its difference from one."""


@dataclass(frozen=True)
class Steps:
    """A factor that depends on the position. Each holds for `period` positions, and the last for all that follow."""

    factors: tuple[float, ...]
    period: int


@dataclass(frozen=True)
class Rotation:
    """A rotary position embedding. Dimension i of a head pairs with i + len(frequencies), and any beyond stay put."""

    head_dim: int
    frequencies: tuple[float, ...]
    """Each pair's angle per position, in float32 as the models were trained."""
    scale: float = 1.0
    """Of the rotated dimensions."""


@dataclass(frozen=True)
class KeyValues:
    """A state: the paged keys and values that one layer stores, and that later layers may read too."""

    index: int
    heads: int
    head_dim: int
    window: int | None
    """The positions that a row attends to, its own included. None is all of them."""


@dataclass(frozen=True)
class Embed:
    """Looks each row up in a table, by its token or its position as the table's role says."""

    out: Value
    table: Matrix


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `size` columns: a layer norm if `centred`, or else an RMS norm."""

    out: Value
    x: Value
    size: int
    epsilon: float
    gain: Vector | None
    bias: Vector | None = None
    centred: bool = False


@dataclass(frozen=True)
class Linear:
    out: Value
    x: Value
    weights: Matrix
    bias: Vector | None


@dataclass(frozen=True)
class Rope:
    out: Value
    x: Value
    rotation: Rotation


@dataclass(frozen=True)
class Store:
    keys: Value
    values: Value
    state: KeyValues


@dataclass(frozen=True)
class Attend:
    """Causal attention. Neighbouring query heads share a head of keys and values."""

    out: Value
    queries: Value
    state: KeyValues
    scale: float


@dataclass(frozen=True)
class Activate:
    """activation(x) * gate"""

    out: Value
    x: Value
    activation: Activation
    gate: Value | None


@dataclass(frozen=True)
class Scale:
    """x * factor + plus, which is also how a residual is added. A Vector holds one learnt number."""

    out: Value
    x: Value
    factor: float | Vector | Steps
    plus: Value | None


@dataclass(frozen=True)
class Logits:
    """The last op: the output matrix on the wanted rows, then cap * tanh(logits / cap) if there is a cap."""

    x: Value
    weights: Matrix
    cap: float | None


Op: TypeAlias = Embed | Norm | Linear | Rope | Store | Attend | Activate | Scale | Logits


def inputs_of(op: Op) -> list[Value]:
    return [value for name, value in vars(op).items() if isinstance(value, Value) and name != "out"]


@dataclass(frozen=True)
class Naming:
    """How checkpoints may name the graph's tensors."""

    prefixes: tuple[str, ...]
    """What may come before a name."""
    unused: str
    """A regular expression for the tensors that checkpoints usually hold and no op needs. These get no notice."""
    tied: tuple[str, str] | None
    """The embedding's and the output matrix's names, if a checkpoint may store only one of them."""


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    max_context: int
    naming: Naming
    notices: tuple[str, ...] = ()
    """What a user should know about how this model runs. Each follows the model's name in a sentence."""

    @property
    def head(self) -> Matrix:
        last = self.ops[-1]
        assert isinstance(last, Logits)
        return last.weights

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @cached_property
    def states(self) -> tuple[KeyValues, ...]:
        return tuple(op.state for op in self.ops if isinstance(op, Store))

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """One for each page group. States with the same window share pages, as they need them equally long."""
        return tuple(dict.fromkeys(state.window for state in self.states))

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(field for op in self.ops for field in vars(op).values() if isinstance(field, Matrix))

    @cached_property
    def vectors(self) -> tuple[Vector, ...]:
        return tuple(field for op in self.ops for field in vars(op).values() if isinstance(field, Vector))

    @cached_property
    def multiplied(self) -> tuple[Matrix, ...]:
        """The matrices that every pass reads whole."""
        return tuple(op.weights for op in self.ops if isinstance(op, Linear | Logits))

    @property
    def parameters(self) -> int:
        """The number of weights that a token is multiplied by."""
        return sum(matrix.outputs * matrix.inputs for matrix in self.multiplied)
