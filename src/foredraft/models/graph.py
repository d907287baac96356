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

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu_erf", "relu", "sigmoid", "identity"]
Sight: TypeAlias = Literal["causal", "earlier", "text", "block"]
"""What a row attends to: itself and its ancestors; its ancestors alone; the committed text; or every slot in use."""
Role: TypeAlias = Literal["layer", "gate", "tokens", "positions"]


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
    role: Role = "layer"
    """A layer's weights; a small matrix that routes or gates, never rounded; or a table of tokens or positions."""
    transposed: bool = False
    """Whether the checkpoint stores it as (inputs, outputs)."""
    experts: int = 0
    """If it is a stack of matrices of this shape, how many. A token is multiplied by the `chosen` number of them."""
    chosen: int = 0

    @property
    def is_table(self) -> bool:
        return self.role in ("tokens", "positions")

    @property
    def share(self) -> float:
        """Of its weights, how much one token uses."""
        return self.chosen / self.experts if self.experts else 1.0

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


@dataclass(frozen=True)
class Vector:
    """One-dimensional checkpoint tensors of (name, size), end to end."""

    parts: tuple[tuple[str, int], ...]
    plus: float = 0.0
    """Added to every entry, for a gain that is stored as its difference from one."""
    columns: int = 0
    """If the checkpoint stores it as rows, their length."""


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
    expendable: bool = False
    """Whether only guesses depend on it, so that zeros may stand in for what a window has given back."""
    start: int = 0
    """The first position that has keys. A head that reads the row before has none at position 0."""


@dataclass(frozen=True)
class Carried:
    """A state: what a recurrent layer carries from each row to the next. It cannot be taken back to an earlier row."""

    index: int


@dataclass(frozen=True)
class Embed:
    """Looks each row up in a table, by its token or its position as the table's role says."""

    out: Value
    table: Matrix


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `size` columns: a layer norm if `centred`, or else an RMS norm. The gain repeats."""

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
    at_root: bool = False
    """Whether a tentative row takes the position of its tree's first."""


@dataclass(frozen=True)
class Store:
    keys: Value
    values: Value
    state: KeyValues
    every_row: bool = True
    """If not, only the rows whose logits are wanted need to be stored."""


@dataclass(frozen=True)
class Attend:
    """Neighbouring query heads share a head of keys and values. A row that sees nothing gets zeros."""

    out: Value
    queries: Value
    state: KeyValues
    scale: float
    sinks: Vector | None = None
    """For each head, one more score, which takes its share of the weight and has no value."""
    sight: Sight = "causal"


@dataclass(frozen=True)
class Experts:
    """A weighted sum of the gated MLPs with a row's best `scores`. Ties go to the lower index.

    The weights are a softmax of all the scores, or each score's `sigmoid`. If `normalized`, the chosen ones are scaled
    to sum to one. Then all are multiplied by `factor`, which may have an entry for each expert.
    """

    out: Value
    x: Value
    scores: Value
    gate: Matrix
    up: Matrix
    down: Matrix
    gate_bias: Vector | None
    up_bias: Vector | None
    down_bias: Vector | None
    activation: Activation
    clamp: tuple[float, float] | None = None
    """gpt-oss's (slope, limit), for its activation: gate * sigmoid(slope * gate) * (up + 1), within the limit."""
    sigmoid: bool = False
    normalized: bool = True
    factor: float | Vector = 1.0
    choice_bias: Vector | None = None
    """Added to the sigmoids for choosing, but not for weighing."""


@dataclass(frozen=True)
class Convolve:
    """A causal convolution of each column with its own few taps, and then an activation."""

    out: Value
    x: Value
    state: Carried
    weights: Vector
    bias: Vector | None
    activation: Activation


@dataclass(frozen=True)
class Recur:
    """Linear attention. Each head carries a matrix S of keys by values, and returns its query times S.

    With t = softplus(time + time_bias), a row first multiplies S by exp(-exp(log_rate) * t). The gated delta rule then
    adds key x (value - key . S) * sigmoid(strength). Mamba 2 adds key x value * t, and returns skip * value as well.
    """

    out: Value
    queries: Value
    keys: Value
    values: Value
    times: Value
    strengths: Value | None
    state: Carried
    key_dim: int
    log_rates: Vector
    time_bias: Vector
    skips: Vector | None
    tiled: bool
    """Whether head h uses key head h % key_heads. Otherwise neighbouring heads share one."""

    @property
    def heads(self) -> int:
        return self.times.width


@dataclass(frozen=True)
class Regroup:
    """A row repeats runs of these widths. The result has all the first runs, then all the second, and so on."""

    out: Value
    x: Value
    widths: tuple[int, ...]


@dataclass(frozen=True)
class Join:
    """The parts side by side."""

    out: Value
    parts: tuple[Value, ...]


@dataclass(frozen=True)
class Activate:
    """activation(x) * gate, where x may be a single column."""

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


Op: TypeAlias = (
    Embed
    | Norm
    | Linear
    | Rope
    | Store
    | Attend
    | Experts
    | Convolve
    | Recur
    | Regroup
    | Join
    | Activate
    | Scale
    | Logits
)


def inputs_of(op: Op) -> list[Value]:
    if isinstance(op, Join):
        return list(op.parts)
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
    aliases: tuple[tuple[str, str], ...] = ()
    """Pieces of names, each with what later versions of transformers may save in its place."""


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    max_context: int
    naming: Naming
    notices: tuple[str, ...] = ()
    """What a user should know about how this model runs. Each follows the model's name in a sentence."""

    @property
    def output(self) -> Logits:
        last = self.ops[-1]
        assert isinstance(last, Logits)
        return last

    @property
    def head(self) -> Matrix:
        return self.output.weights

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @cached_property
    def states(self) -> tuple[KeyValues, ...]:
        return tuple(op.state for op in self.ops if isinstance(op, Store))

    @cached_property
    def recurrent(self) -> tuple[Convolve | Recur, ...]:
        return tuple(op for op in self.ops if isinstance(op, Convolve | Recur))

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
        """The matrices that every pass reads: whole, or some experts of each."""
        return (*(matrix for matrix in self.matrices if not matrix.is_table), self.head)

    @property
    def parameters(self) -> int:
        """The number of weights that a token is multiplied by."""
        return sum(matrix.outputs * matrix.inputs * (matrix.chosen or 1) for matrix in self.multiplied)
