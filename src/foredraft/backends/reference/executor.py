"""The reference executor. It is written to be read, not to be fast: float32 throughout, and one function an op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, singledispatchmethod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from foredraft.backends.executor import EARLIER_ROW, NO_PAGE, PAGE_SLOTS, Batch, rule_out_unlisted
from foredraft.backends.graph_model import GraphModel
from foredraft.backends.tensors import GraphTensors
from foredraft.checkpoint import Checkpoint, Config, Weights
from foredraft.core import ROOT, Array
from foredraft.models import graph as ops
from foredraft.models import graph_for
from foredraft.models.graph import Activation, Carried, Graph, KeyValues, Matrix, Steps, Value, Vector
from foredraft.models.heads import Head

_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


def load(checkpoint: Checkpoint) -> GraphModel[ReferenceExecutor]:
    graph = graph_for(checkpoint.config)
    with checkpoint.weights() as weights:
        return GraphModel(graph, ReferenceExecutor(graph, GraphTensors(graph, weights, checkpoint.config)))


def attach(head: Head, weights: Weights, config: Config) -> tuple[GraphModel[ReferenceExecutor], ...]:
    """The target with a head's states in its caches, and the head's step."""
    tensors = GraphTensors(head.whole, weights, config, copy=True)
    target = GraphModel(head.target, ReferenceExecutor(head.target, tensors))
    return target, GraphModel(head.step, ReferenceExecutor(head.step, tensors, target.executor.memory), target.pool)


class _Pages:
    """A page is a tensor for each state of its group, shaped (slot, keys or values, head, dimension).

    A state page or a row page has whatever each recurrent layer puts in it.
    """

    def __init__(self, graph: Graph) -> None:
        self.windows = graph.windows
        self._groups = [[state for state in graph.states if state.window == window] for window in graph.windows]
        self._groups += [[], []]
        self.pages: dict[int, dict[KeyValues | Carried, Tensor]] = {}

    def page_bytes(self, group: int) -> int:
        return sum(PAGE_SLOTS * 2 * state.heads * state.head_dim * 4 for state in self._groups[group])

    def open(self, page: int, group: int) -> None:
        self.pages[page] = {s: torch.zeros(PAGE_SLOTS, 2, s.heads, s.head_dim) for s in self._groups[group]}

    def drop(self, page: int) -> None:
        del self.pages[page]

    def copy_page(self, source: int, target: int) -> None:
        self.pages[target] = {state: tensor.clone() for state, tensor in self.pages[source].items()}

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            for state, tensor in self.pages[source // PAGE_SLOTS].items():
                self.pages[target // PAGE_SLOTS][state][target % PAGE_SLOTS] = tensor[source % PAGE_SLOTS]


class ReferenceExecutor:
    def __init__(self, graph: Graph, tensors: GraphTensors, memory: _Pages | None = None) -> None:
        self._graph = graph
        self.memory = memory or _Pages(graph)
        self.weight_bytes = 4 * graph.parameters
        self._weights: dict[Matrix | Vector, Tensor] = {v: torch.from_numpy(tensors.vector(v)) for v in graph.vectors}
        for matrix in graph.matrices:
            parts = [torch.from_numpy(tensors.weights.read(name)) for name in tensors.names(matrix)]
            self._weights[matrix] = torch.cat([part.T if matrix.transposed else part for part in parts])

    def run(self, batch: Batch) -> Array:
        step = _Pass(batch, self._weights, self.memory, self.memory.windows)
        for op in self._graph.ops:
            result = step.apply(op)
            if not isinstance(op, ops.Store | ops.Logits):
                step.values[op.out.id] = result
        rule_out_unlisted(result, batch.shortlist)
        return result.numpy()


class _Pass:
    def __init__(
        self, batch: Batch, weights: Mapping[Matrix | Vector, Tensor], memory: _Pages, windows: Sequence[int | None]
    ) -> None:
        self.values: dict[int, Tensor] = {}
        self._batch = batch
        self._weights = weights
        self._pages = memory.pages
        self._tables = {
            window: np.split(tables, batch.page_starts[1:-1])
            for window, tables in zip(windows, batch.page_tables, strict=True)
        }
        self._positions = torch.from_numpy(batch.positions)
        self._sequences = np.repeat(np.arange(len(batch.lengths)), np.diff(batch.row_starts)).tolist()

    @singledispatchmethod
    def apply(self, op: ops.Op) -> Tensor:
        raise NotImplementedError(type(op))

    @apply.register
    def _embed(self, op: ops.Embed) -> Tensor:
        entries = self._positions if op.table.role == "positions" else torch.from_numpy(self._batch.tokens)
        return functional.embedding(entries, self._weights[op.table])

    @apply.register
    def _norm(self, op: ops.Norm) -> Tensor:
        x = torch.unflatten(self._read(op.x), 1, (-1, op.size))
        x = x - x.mean(-1, keepdim=True) if op.centred else x
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.epsilon)
        gain, bias = (self._vector(vector, absent) for vector, absent in ((op.gain, 1), (op.bias, 0)))
        return (torch.unflatten(x.flatten(1), 1, (-1, len(gain))) * gain + bias).flatten(1)

    @apply.register
    def _linear(self, op: ops.Linear) -> Tensor:
        return self._read(op.x) @ self._weights[op.weights].T + (self._weights[op.bias] if op.bias else 0)

    @apply.register
    def _rope(self, op: ops.Rope) -> Tensor:
        rotation, half = op.rotation, len(op.rotation.frequencies)
        positions = torch.from_numpy(self._batch.lengths[self._sequences]) if op.at_root else self._positions
        angles = positions[:, None, None].float() * torch.tensor(rotation.frequencies)
        cos, sin = angles.cos() * rotation.scale, angles.sin() * rotation.scale
        heads = torch.unflatten(self._read(op.x), 1, (-1, rotation.head_dim))
        x, y, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1).flatten(1)

    @apply.register
    def _store(self, op: ops.Store) -> Tensor:
        pairs = torch.unflatten(torch.stack([self._read(op.keys), self._read(op.values)], 1), 2, (op.state.heads, -1))
        for sequence, slot, pair in zip(self._sequences, self._batch.slots, pairs, strict=True):
            page = self._tables[op.state.window][sequence][slot // PAGE_SLOTS]
            self._pages[page][op.state][slot % PAGE_SLOTS] = pair
        return pairs

    @apply.register
    def _attend(self, op: ops.Attend) -> Tensor:
        state = op.state
        queries = torch.unflatten(self._read(op.queries), 1, (state.heads, -1, state.head_dim))
        out = torch.empty_like(queries)
        absent = torch.full((PAGE_SLOTS, 2, state.heads, state.head_dim), torch.nan)
        stored = [
            torch.cat([absent if page == NO_PAGE else self._pages[page][state] for page in table] or [absent])
            for table in self._tables[state.window]
        ]
        for row, sequence in enumerate(self._sequences):
            seen = self._seen(op, sequence, self._batch.slots[row])
            keys, values = stored[sequence][seen].unbind(1)
            scores = torch.einsum("hqd,shd->hqs", queries[row], keys) * op.scale
            sinks = self._vector(op.sinks, -torch.inf).expand(scores.shape[:2].numel()).reshape(state.heads, -1, 1)
            weights = torch.softmax(torch.cat([scores, sinks], -1), -1)[..., :-1]
            out[row] = torch.einsum("hqs,shd->hqd", weights, values)
        return out.flatten(1)

    @apply.register
    def _experts(self, op: ops.Experts) -> Tensor:
        scores = self._read(op.scores)
        weights = scores.sigmoid() if op.sigmoid else scores.softmax(-1)
        ranks = weights + self._vector(op.choice_bias, 0) if op.sigmoid else scores
        chosen = ranks.argsort(dim=-1, descending=True, stable=True)[:, : op.gate.chosen]
        weights = weights.gather(1, chosen)
        if op.normalized:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-6 * op.sigmoid)
        weights = weights * (self._weights[op.factor][chosen] if isinstance(op.factor, Vector) else op.factor)

        def project(x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
            biases = self._weights[bias].view(matrix.experts, -1)[chosen] if bias else 0
            return torch.einsum("rki,rkoi->rko", x, self._weights[matrix][chosen]) + biases

        x = self._read(op.x)[:, None].expand(-1, op.gate.chosen, -1)
        gate, up = project(x, op.gate, op.gate_bias), project(x, op.up, op.up_bias)
        if op.clamp:
            slope, limit = op.clamp
            inner = gate.clamp(max=limit) * (slope * gate.clamp(max=limit)).sigmoid() * (up.clamp(-limit, limit) + 1)
        else:
            inner = _ACTIVATIONS[op.activation](gate) * up
        return torch.einsum("rk,rko->ro", weights, project(inner, op.down, op.down_bias))

    @apply.register
    def _convolve(self, op: ops.Convolve) -> Tensor:
        weights = self._weights[op.weights].view(op.x.width, -1).T

        def step(earlier: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([earlier, row[None]])
            return window[1:], _ACTIVATIONS[op.activation]((window * weights).sum(0) + self._vector(op.bias, 0))

        return self._follow_steps(op, self._read(op.x), torch.zeros_like(weights[1:]), step)

    @apply.register
    def _recur(self, op: ops.Recur) -> Tensor:
        heads, key_heads = torch.arange(op.heads), op.keys.width // op.key_dim
        key_head = heads % key_heads if op.tiled else heads // (op.heads // key_heads)
        times = functional.softplus(self._read(op.times) + self._weights[op.time_bias])
        decays = (-self._weights[op.log_rates].exp() * times).exp()
        strengths = self._read(op.strengths).sigmoid() if op.strengths else times
        parts = [*map(self._read, (op.queries, op.keys, op.values)), decays, strengths]

        def step(state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            query, key, value, decay, strength = torch.split(row, [part.shape[1] for part in parts])
            query, key = (each.view(key_heads, -1, 1)[key_head] for each in (query, key))
            state, value = state * decay[:, None, None], value.view(op.heads, -1)
            recalled = (state * key).sum(1) if op.strengths else 0
            state = state + key * ((value - recalled) * strength[:, None])[:, None]
            return state, ((state * query).sum(1) + self._vector(op.skips, 0)[:, None] * value).flatten()

        empty = torch.zeros(op.heads, op.key_dim, op.values.width // op.heads)
        return self._follow_steps(op, torch.cat(parts, 1), empty, step)

    @apply.register
    def _regroup(self, op: ops.Regroup) -> Tensor:
        runs = torch.split(torch.unflatten(self._read(op.x), 1, (-1, sum(op.widths))), list(op.widths), -1)
        return torch.cat([run.flatten(1) for run in runs], 1)

    @apply.register
    def _join(self, op: ops.Join) -> Tensor:
        return torch.cat([*map(self._read, op.parts)], 1)

    @apply.register
    def _activate(self, op: ops.Activate) -> Tensor:
        return _ACTIVATIONS[op.activation](self._read(op.x)) * (self._read(op.gate) if op.gate else 1)

    @apply.register
    def _scale(self, op: ops.Scale) -> Tensor:
        if isinstance(op.factor, Steps):
            steps = (self._positions // op.factor.period).clamp(max=len(op.factor.factors) - 1)
            factor = torch.tensor(op.factor.factors)[steps, None]
        else:
            factor = self._weights[op.factor] if isinstance(op.factor, Vector) else torch.tensor(op.factor)
        return self._read(op.x) * factor + (self._read(op.plus) if op.plus else 0)

    @apply.register
    def _logits(self, op: ops.Logits) -> Tensor:
        logits = self._read(op.x)[torch.from_numpy(self._batch.want)] @ self._weights[op.weights].T
        return op.cap * torch.tanh(logits / op.cap) if op.cap else logits

    def _follow_steps(
        self,
        op: ops.Convolve | ops.Recur,
        inputs: Tensor,
        empty: Tensor,
        step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        """`step` takes a state and a row's inputs, and gives the next state and the row's output."""
        out, scratch = torch.empty(len(inputs), op.out.width), {NO_PAGE: empty}
        for row, record, source, target in self._batch.steps.tolist():
            given = self._pages[record][op.state] if row == EARLIER_ROW else inputs[row]
            state, output = step(self._pages[source][op.state] if source >= 0 else scratch[source], given)
            if target >= 0:
                self._pages[target][op.state] = state
            else:
                scratch[target] = state
            if row != EARLIER_ROW:
                out[row] = output
            if record != NO_PAGE:
                self._pages[record][op.state] = given
        return out

    def _vector(self, vector: Vector | None, absent: float) -> Tensor:
        return self._weights[vector] if vector else torch.tensor([absent])

    def _read(self, value: Value) -> Tensor:
        return self.values[value.id][:, value.offset : value.offset + value.width]

    def _seen(self, op: ops.Attend, sequence: int, slot: int) -> list[int]:
        length, nodes = self._batch.lengths[sequence], np.diff(self._batch.parent_starts)[sequence]
        if op.sight == "block":
            slots = list(range(length + nodes))
        else:
            slots = list(range(length + 1)) if op.sight == "text" else self._ancestry(sequence, slot)
        slots = slots[op.state.start :][-(op.state.window or 0) :]
        return slots[:-1] if op.sight in ("earlier", "text") else slots

    def _ancestry(self, sequence: int, slot: int) -> list[int]:
        """The slots of a row's whole text, by position."""
        length, parents = self._batch.lengths[sequence], self._batch.parents[self._batch.parent_starts[sequence] :]
        branch, node = [], slot - length
        while node > ROOT:
            branch.append(length + node)
            node = parents[node]
        return [*range(min(slot + 1, length)), *reversed(branch)]
