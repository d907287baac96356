"""Compiling a graph into the launches of one pass, for one bucket of rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft.backends.triton import tiling
from foredraft.backends.triton.buffers import ValueBuffers, Workspace, rows_of
from foredraft.backends.triton.device import Device, Launch, launch
from foredraft.backends.triton.inputs import PassInputs
from foredraft.backends.triton.kernels import attention, experts, matrices, recurrent, rowwise
from foredraft.backends.triton.kernels.common import Rows, Section
from foredraft.backends.triton.memory import DevicePages
from foredraft.backends.triton.sights import FEWEST_PARTS, SPAN, View
from foredraft.backends.triton.weights import DeviceWeights, Piece, arithmetic_type
from foredraft.models import graph as ops
from foredraft.models.graph import Graph, KeyValues, Matrix, Op, Steps, Value, Vector

_SPLIT_ROWS, _MOST_PARTS = 64, 16_384
_SEQUENCES_AT_ONCE = 16


def room_for_parts(graph: Graph, bucket: int) -> int:
    """How many parts of rows attention may leave: one for each span of a large tree's rows, within reason."""
    return max(min(_SPLIT_ROWS * (graph.max_context // SPAN + 2), _MOST_PARTS), FEWEST_PARTS * bucket)


@dataclass(frozen=True)
class Resources:
    """What all of a graph's buckets share."""

    graph: Graph
    device: Device
    weights: DeviceWeights
    memory: DevicePages
    inputs: PassInputs
    workspace: Workspace


class Compiler:
    """For up to `bucket` rows, of which up to `wanted` need logits."""

    def __init__(self, resources: Resources, bucket: int, wanted: int) -> None:
        self._graph, self._device, self._weights = resources.graph, resources.device, resources.weights
        self._memory, self._workspace, self._section = resources.memory, resources.workspace, resources.inputs.section
        self._bucket, self._wanted = bucket, wanted
        self._values = ValueBuffers(resources.workspace, bucket)
        self._positions = self._section("positions")
        self._readers: dict[int, list[Op]] = defaultdict(list)
        for op in self._graph.ops:
            for value in ops.inputs_of(op):
                self._readers[value.id].append(op)
        self.launches: list[Launch] = []
        self.logits = self._workspace.take("logits", wanted * self._graph.vocab_size).view(wanted, -1)

        done = 0
        while done < len(self._graph.ops):
            count = self._append(self._graph.ops[done : done + 3])
            for op in self._graph.ops[done : done + count]:
                for value in ops.inputs_of(op):
                    if self._readers[value.id][-1] is op:
                        self._values.release(value.id)
            done += count

    def _append(self, upcoming: Sequence[Op]) -> int:
        """Launch the first op, or the first few as one kernel, since each launch costs microseconds. Says how many."""
        match upcoming:
            case [ops.Scale(out, x, float(factor), Value() as plus), ops.Norm() as norm, *_] if norm.x == out:
                self._normalize(norm, self._read(x), self._read(plus), self._write(out), factor)
                return 2
            case [ops.Rope() as keys, ops.Store() as store, ops.Rope() as queries] if (
                store.keys == keys.out
                and len(self._readers[keys.out.id]) == 1
                and (keys.rotation, keys.at_root) == (queries.rotation, queries.at_root)
            ):
                self._turn_and_store(queries, keys.x, store)
                return 3
        self._append_alone(upcoming[0])
        return 1

    def _append_alone(self, op: Op) -> None:
        match op:
            case ops.Embed(out, table):
                self._look_up(out, table)
            case ops.Norm(x=x):
                self._normalize(op, self._read(x))
            case ops.Linear():
                self._linear(op)
            case ops.Rope():
                self._turn_and_store(op, None, None)
            case ops.Store(keys):
                self._turn_and_store(None, keys, op)
            case ops.Attend():
                self._attend(op)
            case ops.Experts():
                self._experts(op)
            case ops.Convolve():
                self._convolve(op)
            case ops.Recur():
                self._recur(op)
            case ops.Regroup(out, x, widths):
                starts = zip(accumulate(widths, initial=0), widths, strict=False)
                sources = [run + at + i for at, n in starts for run in range(0, x.width, sum(widths)) for i in range(n)]
                self._scale(
                    self._read(x), self._write(out), out.width, sources=self._weights.constant(sources, torch.int32)
                )
            case ops.Join(out, parts):
                self._write(out)
                for part, own in zip(parts, out.split(*(part.width for part in parts)), strict=True):
                    self._scale(self._read(part), self._read(own), own.width)
            case ops.Activate(out, x, activation, gate):
                given = self._read(x), self._write(out), gate and self._read(gate), None
                self._activate(given, out.width, activation, one_column=x.width != out.width)
            case ops.Scale(out, x, factor, plus):
                by = float(self._weights.on_host[factor][0]) if isinstance(factor, Vector) else factor
                self._scale(self._read(x), self._write(out), out.width, by, self._read(plus) if plus else None)
            case ops.Logits(x, weights, cap):
                (piece,), logits = self._weights.matrices[weights], rows_of(self.logits, weights.outputs)
                tables = self._section("want"), self._section("shortlist")
                self._multiply(self._read(x), logits, piece, weights, None, *tables, rows=self._wanted, cap=cap or None)

    def _look_up(self, out: Value, table: Matrix) -> None:
        (piece,), rows, groups = self._weights.matrices[table], tiling.FEWEST_ROWS, 4
        grid = self._bucket // rows, triton.cdiv(out.width, groups * piece.planes.group.value)
        entries = self._section("positions" if table.role == "positions" else "tokens")
        arguments = self._write(out), piece.planes, entries, self._device.drawn, out.width
        self._launch(matrices.look_up, grid, *arguments, ROWS=rows, GROUPS=groups)

    def _linear(self, op: ops.Linear) -> None:
        pieces, bias = self._weights.matrices[op.weights], self._weights.vector(op.bias)
        splits = tiling.splits_for(min(piece.outputs for piece in pieces), op.weights.inputs)
        dtype = torch.float32 if splits > 1 else self._stored_type(op.out)
        self._values.write(op.out, dtype, splits, added=tiling.adds_splits(self._bucket))
        for piece, own in zip(pieces, op.out.split(*(piece.outputs for piece in pieces)), strict=True):
            given = self._read(op.x), self._read(own), piece, op.weights, None if bias is None else bias[own.offset :]
            self._multiply(*given, self._positions, rows=self._bucket, splits=splits)

    def _multiply(
        self,
        x: Rows,
        out: Rows,
        piece: Piece,
        matrix: Matrix,
        bias: Tensor | None,
        selection: Section,
        shortlist: Section | None = None,
        *,
        rows: int,
        splits: int = 1,
        sharing: int = 1,
        cap: float | None = None,
    ) -> None:
        """`rows` is the most that there can be, or for an expert, how many it is likely to get."""
        input_bytes = x.parts.value * x.data.itemsize
        tile = tiling.product_tile(rows, piece.dtype, input_bytes, quantised=piece.planes.scales is not None)
        adds = splits > 1 and tiling.adds_splits(self._bucket)
        lanes = matrix.experts or (1 if adds else splits)
        grid = triton.cdiv(rows, tile["ROWS"]), triton.cdiv(piece.outputs, tile["OUTPUTS"]), lanes
        selects = "experts" if matrix.experts else "sources" if shortlist else "count"
        arguments = x, out, piece.planes, bias, selection, shortlist, matrix.inputs, piece.outputs, cap
        self._launch(
            matrices.multiply,
            grid,
            *arguments,
            SELECTS=selects,
            SHARING=sharing,
            SPLITS=splits,
            ADDS_SPLITS=adds,
            **tile,
        )

    def _normalize(
        self, op: ops.Norm, x: Rows, plus: Rows | None = None, summed: Rows | None = None, factor: float | None = None
    ) -> None:
        runs, gain, bias = op.out.width // op.size, self._weights.vector(op.gain), self._weights.vector(op.bias)
        grid, tile = tiling.row_tile(self._bucket * runs, op.size, whole=True)
        sizes = {"RUNS": runs, "SIZE": op.size, "GAINS": op.size if gain is None else len(gain), "CENTRED": op.centred}
        arguments = x, self._write(op.out), plus, summed, factor, gain, bias, float(op.epsilon), self._positions
        self._launch(rowwise.normalize, grid, *arguments, **sizes, **tile)

    def _scale(
        self,
        x: Rows,
        out: Rows,
        width: int,
        by: float | Steps = 1.0,
        plus: Rows | None = None,
        *,
        sources: Tensor | None = None,
    ) -> None:
        grid, tile = tiling.row_tile(self._bucket, width)
        factor, steps = (1.0, by) if isinstance(by, Steps) else (float(by), Steps((), 1))
        table = self._weights.constant(steps.factors) if steps.factors else None
        arguments = x, out, plus, factor, table, sources, self._positions, width
        self._launch(rowwise.scale, grid, *arguments, PERIOD=steps.period, STEPS=len(steps.factors), **tile)

    def _activate(self, given: tuple[Any, ...], width: int, activation: str, *, one_column: bool = False) -> None:
        grid, tile = tiling.row_tile(self._bucket, width)
        options = {"ACTIVATION": activation, "ONE_COLUMN": one_column}
        self._launch(rowwise.activate, grid, *given, self._positions, width, **options, **tile)

    def _turn_and_store(self, rope: ops.Rope | None, keys: Value | None, store: ops.Store | None) -> None:
        """With both, the `keys` are rotated as the rope's own input is, and take the place of the store's."""
        turning: tuple[Rows | None, ...] = None, None
        storing: tuple[Rows | attention.Cache | None, ...] = None, None, None
        turn, heads, head_dim = None, 0, 0
        if rope:
            rotation, head_dim = rope.rotation, rope.rotation.head_dim
            turning, heads = (self._read(rope.x), self._write(rope.out)), rope.x.width // head_dim
            frequencies = self._weights.constant(rotation.frequencies)
            turn = attention.Turn(frequencies, float(rotation.scale), tl.constexpr(len(frequencies)))
        if store and keys:
            head_dim = store.state.head_dim
            storing = self._read(keys), self._read(store.values), self._cache("slots", store.state)
        grid, tile = tiling.row_tile(self._bucket * max(heads, store.state.heads if store else 0), head_dim, whole=True)
        positions = self._section("roots") if rope and rope.at_root else self._positions
        arguments = *turning, *storing, turn, positions
        jobs = bool(rope) + bool(store)
        self._launch(attention.turn_and_store, (*grid, jobs), *arguments, HEADS=heads, HEAD_DIM=head_dim, **tile)

    def _attend(self, op: ops.Attend) -> None:
        view, head_dim, room = View.of(op), op.state.head_dim, room_for_parts(self._graph, self._bucket)
        heads, sights = view.key_heads * view.group, self._section(("sights", view))
        partials = attention.Partials(
            self._workspace.take("mixed", room * op.out.width), self._workspace.take("weights", room * heads * 2)
        )
        work = self._cache("pages", op.state), self._section(("items", view)), sights, self._section("branches")
        arguments = self._read(op.queries), partials, *work, float(op.scale)
        tile = tiling.attention_tile(head_dim, self._memory.dtype, self._device.generation)
        self._launch(
            attention.attend, (2 * self._device.processors,), *arguments, GROUP=view.group, HEAD_DIM=head_dim, **tile
        )
        grid, tile = tiling.row_tile(self._bucket * heads, head_dim, whole=True)
        merged = partials, self._write(op.out), self._weights.vector(op.sinks), sights
        self._launch(attention.merge, grid, *merged, HEADS=heads, HEAD_DIM=head_dim, **tile)

    def _cache(self, addresses: str, state: KeyValues) -> attention.Cache:
        memory, constants = self._memory, map(tl.constexpr, (state.heads, tiling.TYPES[self._memory.dtype]))
        place = self._section((addresses, state.window)), memory.offsets[state], memory.slot_sizes[state.window]
        return attention.Cache(*place, *constants)

    def _experts(self, op: ops.Experts) -> None:
        weights, take, count, chosen = self._weights, self._workspace.take, op.gate.experts, op.gate.chosen
        choices, inner = self._bucket * chosen, op.gate.outputs
        routes = take("experts", choices, torch.int32), take("shares", choices)
        factors = weights.vector(op.factor) if isinstance(op.factor, Vector) else weights.constant([op.factor] * count)
        grid, tile = tiling.row_tile(self._bucket, count, whole=True)
        options = {"EXPERTS": count, "CHOSEN": chosen, "SIGMOID": op.sigmoid, "NORMALIZED": op.normalized}
        scores = self._read(op.scores), *routes, weights.vector(op.choice_bias), factors, self._positions
        self._launch(experts.route, grid, *scores, **options, **tile)
        lists = Section(take("lists", count * self._bucket, torch.int32), take("entries", 2 * count, torch.int32))
        self._launch(
            experts.enlist, (count,), routes[0], lists, self._positions, self._bucket, CHOSEN=chosen, BLOCK=512
        )

        def project(name: str, x: Rows, matrix: Matrix, bias: Vector | None, sharing: int) -> Tensor:
            (piece,), out = weights.matrices[matrix], take(name, choices * matrix.outputs)
            given = x, rows_of(out, matrix.outputs), piece, matrix, weights.vector(bias), lists
            self._multiply(*given, rows=min(triton.cdiv(choices, count), 256), sharing=sharing)
            return out

        gates = project("gates", self._read(op.x), op.gate, op.gate_bias, chosen)
        ups = project("ups", self._read(op.x), op.up, op.up_bias, chosen)
        hidden, clamp = take("inner", choices * inner, weights.dtype), op.clamp and tuple(map(float, op.clamp))
        by_row = (rows_of(each, chosen * inner) for each in (gates, hidden, ups))
        self._activate((*by_row, clamp), chosen * inner, op.activation)
        results = rows_of(project("results", rows_of(hidden, inner), op.down, op.down_bias, 1), op.out.width)
        grid, tile = tiling.row_tile(self._bucket, op.out.width)
        arguments = results, self._write(op.out), routes[1], self._positions, op.out.width
        self._launch(experts.mix, grid, *arguments, CHOSEN=chosen, **tile)

    def _convolve(self, op: ops.Convolve) -> None:
        tiles, tile = tiling.state_tile(op.weights.columns, op.x.width)
        constants = self._weights.vector(op.weights), self._weights.vector(op.bias), self._walk(op), op.x.width
        grid = min(_SEQUENCES_AT_ONCE, self._device.processors), tiles
        options = {"TAPS": op.weights.columns, "ACTIVATION": op.activation}
        self._launch(recurrent.convolve, grid, self._read(op.x), self._write(op.out), *constants, **options, **tile)

    def _recur(self, op: ops.Recur) -> None:
        given = [value and self._read(value) for value in (op.queries, op.keys, op.values, op.times, op.strengths)]
        constants = *map(self._weights.vector, (op.log_rates, op.time_bias, op.skips)), self._walk(op)
        tiles, tile = tiling.state_tile(op.key_dim, op.values.width)
        grid = min(_SEQUENCES_AT_ONCE, self._device.processors), tiles
        sizes = {"HEADS": op.heads, "KEY_HEADS": op.keys.width // op.key_dim, "KEY_DIM": op.key_dim}
        options = sizes | tile | {"VALUE_DIM": op.values.width // op.heads, "TILED": op.tiled}
        self._launch(recurrent.recur, grid, *given, self._write(op.out), *constants, **options)

    def _walk(self, op: ops.Convolve | ops.Recur) -> recurrent.Walk:
        return recurrent.Walk(
            self._section("steps"), self._section("step_starts"), *self._memory.carried_offsets[op.state]
        )

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self.launches.append(launch(kernel, grid, *arguments, **options))

    def _read(self, value: Value) -> Rows:
        return self._values.read(value)

    def _write(self, value: Value) -> Rows:
        return self._values.write(value, self._stored_type(value))

    def _stored_type(self, value: Value) -> torch.dtype:
        """Float32, unless every reader would round it to the weights' type anyway."""
        dtype = self._weights.dtype

        def rounds(op: Op) -> bool:
            if isinstance(op, ops.Linear | ops.Logits):
                return arithmetic_type(op.weights, dtype) == dtype
            return isinstance(op, ops.Attend) or (isinstance(op, ops.Experts) and op.scores.id != value.id)

        return dtype if all(map(rounds, self._readers[value.id])) else torch.float32
