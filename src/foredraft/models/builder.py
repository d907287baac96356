"""Writing a graph as if running it: each method appends an op and returns its output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from foredraft.models.graph import (
    Activate,
    Activation,
    Attend,
    Carried,
    Convolve,
    Embed,
    Experts,
    Graph,
    Join,
    KeyValues,
    Linear,
    Logits,
    Matrix,
    Naming,
    Norm,
    Op,
    Recur,
    Regroup,
    Role,
    Rope,
    Rotation,
    Scale,
    Sight,
    Steps,
    Store,
    Value,
    Vector,
    inputs_of,
)

_FINEST_SCALE = 128
"""The most columns of a hidden row that share one scale when they are stored."""


class GraphBuilder:
    """A `name` is a module's, as transformers names it. Its tensors are `name.weight` and `name.bias`."""

    def __init__(self, vocab_size: int, max_context: int, naming: Naming) -> None:
        self.vocab_size = vocab_size
        self.max_context = max_context
        self.naming = naming
        self.notices: list[str] = []
        self._ops: list[Op] = []
        self._states = 0
        self._state_options: dict[str, Any] = {}

    def serve(self, target: Graph, *, grafted: bool, start: int = 0) -> None:
        """Build a draft head, whose states follow the target's. A `grafted` graph goes on from the target's ops."""
        self._ops = list(target.ops[:-1]) if grafted else []
        self._states, self._state_options = len(target.states), {"expendable": True, "start": start}
        self.max_context = target.max_context

    def embed(self, name: str, width: int, role: Literal["tokens", "positions"] = "tokens") -> Value:
        rows = self.vocab_size if role == "tokens" else self.max_context
        return self.look_up(Matrix(((f"{name}.weight", rows),), width, role))

    def look_up(self, table: Matrix) -> Value:
        self._ops.append(Embed(out := self._new(table.inputs), table))
        return out

    def rms_norm(
        self, name: str | Vector | None, x: Value, epsilon: float, size: int | None = None, plus: float = 0.0
    ) -> Value:
        """Over each run of `size` columns, by default the whole row. `name` may be the gain itself, or None."""
        size = size or x.width
        gain = Vector(((f"{name}.weight", size),), plus) if isinstance(name, str) else name
        self._ops.append(Norm(out := self._new(x.width), x, size, epsilon, gain))
        return out

    def layer_norm(self, name: str, x: Value, epsilon: float) -> Value:
        gain, bias = (Vector(((f"{name}.{part}", x.width),)) for part in ("weight", "bias"))
        self._ops.append(Norm(out := self._new(x.width), x, x.width, epsilon, gain, bias, centred=True))
        return out

    def linear(
        self, name: str, x: Value, width: int, *, bias: bool = False, transposed: bool = False, role: Role = "layer"
    ) -> Value:
        return self.linears({name: width}, x, bias=bias, transposed=transposed, role=role)[0]

    def linears(
        self, widths: Mapping[str, int], x: Value, *, bias: bool = False, transposed: bool = False, role: Role = "layer"
    ) -> list[Value]:
        """Several layers that read the same input, as one product."""
        weights, biases = (tuple((f"{name}.{part}", n) for name, n in widths.items()) for part in ("weight", "bias"))
        matrix = Matrix(weights, x.width, role, transposed)
        self._ops.append(Linear(out := self._new(matrix.outputs), x, matrix, Vector(biases) if bias else None))
        return out.split(*widths.values())

    def rope(self, x: Value, rotation: Rotation | None, *, at_root: bool = False) -> Value:
        if rotation is None:
            return x
        self._ops.append(Rope(out := self._new(x.width), x, rotation, at_root))
        return out

    def store(self, keys: Value, values: Value, head_dim: int, window: int | None = None) -> KeyValues:
        window = window if window and window < self.max_context else None
        state = KeyValues(self._states, keys.width // head_dim, head_dim, window, **self._state_options)
        self._states += 1
        self._ops.append(Store(keys, values, state))
        return state

    def attend(
        self,
        queries: Value,
        state: KeyValues,
        scale: float | None = None,
        sinks: Vector | None = None,
        sight: Sight = "causal",
    ) -> Value:
        scale = state.head_dim**-0.5 if scale is None else scale
        self._ops.append(Attend(out := self._new(queries.width), queries, state, scale, sinks, sight))
        return out

    def hidden_rows(self, width: int) -> KeyValues:
        """A state for `remember` and `previous`. It is attention with a window of two, so it is paged like any."""
        size = max(size for size in range(1, _FINEST_SCALE + 1) if width % size == 0)
        self._states += 1
        return KeyValues(self._states - 1, width // size, size, window=2, expendable=True)

    def remember(self, x: Value, rows: KeyValues, *, every_row: bool = True) -> None:
        self._ops.append(Store(x, x, rows, every_row))

    def previous(self, rows: KeyValues, like: Value) -> Value:
        """What each row's parent remembered. `like` is any value of that width."""
        return self.attend(like, rows, scale=0.0, sight="earlier")

    def experts(
        self, name: str, x: Value, scores: Value, inner: int, chosen: int, *, bias: bool = False, **options: Any
    ) -> Value:
        """Each expert is `inner` wide. The `options` are the other fields of the op."""
        count, shapes = scores.width, {"gate": (inner, x.width), "up": (inner, x.width), "down": (x.width, inner)}
        for part, (outputs, inputs) in shapes.items():
            options[part] = Matrix(((f"{name}.{part}_proj.weight", outputs),), inputs, experts=count, chosen=chosen)
            options[f"{part}_bias"] = (
                Vector(((f"{name}.{part}_proj.bias", count * outputs),), columns=outputs) if bias else None
            )
        self._ops.append(Experts(out := self._new(x.width), x, scores, **options))
        return out

    def convolve(self, name: str, x: Value, taps: int, activation: Activation, *, bias: bool = False) -> Value:
        weights = Vector(((f"{name}.weight", x.width * taps),), columns=taps)
        biases = Vector(((f"{name}.bias", x.width),)) if bias else None
        self._ops.append(Convolve(out := self._new(x.width), x, Carried(len(self._ops)), weights, biases, activation))
        return out

    def recur(
        self,
        name: str,
        queries: Value,
        keys: Value,
        values: Value,
        times: Value,
        key_dim: int,
        strengths: Value | None = None,
        *,
        tiled: bool = False,
    ) -> Value:
        """The gated delta rule if there are `strengths`, and otherwise Mamba 2."""
        log_rates, time_bias, skips = (Vector(((f"{name}.{part}", times.width),)) for part in ("A_log", "dt_bias", "D"))
        rows, constants = (
            (queries, keys, values, times, strengths),
            (log_rates, time_bias, None if strengths else skips),
        )
        self._ops.append(
            Recur(out := self._new(values.width), *rows, Carried(len(self._ops)), key_dim, *constants, tiled)
        )
        return out

    def regroup(self, x: Value, *widths: int) -> Value:
        self._ops.append(Regroup(out := self._new(x.width), x, widths))
        return out

    def join(self, *parts: Value) -> Value:
        self._ops.append(Join(out := self._new(sum(part.width for part in parts)), parts))
        return out

    def activate(self, x: Value, activation: Activation, gate: Value | None = None) -> Value:
        self._ops.append(Activate(out := self._new((gate or x).width), x, activation, gate))
        return out

    def scale(self, x: Value, factor: float | Vector | Steps) -> Value:
        self._ops.append(Scale(out := self._new(x.width), x, factor, None))
        return out

    def add(self, x: Value, y: Value, factor: float = 1.0) -> Value:
        """x + y * factor"""
        self._ops.append(Scale(out := self._new(x.width), y, factor, x))
        return out

    def logits(self, x: Value, cap: float | None = None, head: Matrix | None = None) -> Graph:
        """Apply the output matrix, which completes the graph."""
        head = head or Matrix((("lm_head.weight", self.vocab_size),), x.width, "tokens")
        ops = (*self._ops, Logits(x, head, cap))
        return Graph(ops, self.max_context, self.naming, tuple(dict.fromkeys(self.notices)))

    def graft_onto(self, target: Graph) -> Graph:
        """The target, with those of the added ops that the added states depend on."""
        added: list[Op] = []
        needed: set[int] = set()
        for op in reversed(self._ops[len(target.ops) - 1 :]):
            if isinstance(op, Store | Logits) or op.out.id in needed:
                added.append(op)
                needed.update(value.id for value in inputs_of(op))
        return replace(target, ops=(*target.ops[:-1], *reversed(added), target.output))

    def _new(self, width: int) -> Value:
        return Value(len(self._ops), width)
