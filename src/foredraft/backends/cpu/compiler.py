"""Compiling a graph into a C++ Program, so that a whole pass is one native call."""

from __future__ import annotations

import numpy as np

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Activation, Columns, KvPages, Program, RecurrentPlace, Runtime, Sight
from foredraft.backends.cpu.packing import Packer, padded_outputs
from foredraft.models import graph as ops
from foredraft.models.graph import Carried, Graph, Matrix, Op, Steps, Value, Vector


class PageLayout:
    """The memory behind a graph's caches, and where its states lie there. A model's copy shares this."""

    def __init__(self, runtime: Runtime, graph: Graph) -> None:
        self.memory = KvPages(runtime)
        groups = {window: self.memory.add_group(window or 0) for window in graph.windows}
        for state in graph.states:
            self.memory.add_state(groups[state.window], state.heads, state.head_dim)
        self._places: dict[Carried, RecurrentPlace] = {}

    def place(self, state: Carried, layer: _kernels.Convolution | _kernels.Recurrence) -> RecurrentPlace:
        if state not in self._places:
            self._places[state] = RecurrentPlace(*self.memory.add_recurrent(layer.state_bytes, layer.row_bytes))
        return self._places[state]


def _stores_every_row(op: Op) -> bool:
    return op.every_row if isinstance(op, ops.Store) else isinstance(op, ops.Convolve | ops.Recur)


class Compiler:
    """Gives each value a buffer, and takes it back after the value's last use, so that few are needed."""

    def __init__(self, runtime: Runtime, layout: PageLayout, packer: Packer) -> None:
        self._runtime = runtime
        self._layout = layout
        self._program = Program(runtime, layout.memory)
        self._packer = packer
        self._live: dict[int, tuple[int, int]] = {}
        """The buffer of each value that is still needed, and its width."""
        self._spare: dict[int, list[int]] = {}
        """Buffers by width."""
        self._gains: dict[Value, Vector | None] = {}
        """Those of the norms so far, by their output."""

    def compile(self, graph: Graph) -> Program:
        last_uses = {value.id: op for op in graph.ops for value in ops.inputs_of(op)}
        last_store = next(filter(_stores_every_row, reversed(graph.ops)), None)
        for op in graph.ops:
            self._append(op)
            for value_id in {value.id for value in ops.inputs_of(op) if last_uses[value.id] is op}:
                buffer, width = self._live.pop(value_id)
                self._spare.setdefault(width, []).append(buffer)
            if op is last_store:  # the cache is complete, so only the rows that need logits go on
                self._program.keep_wanted([buffer for buffer, _ in self._live.values()])
        return self._program

    def _append(self, op: Op) -> None:
        program, table, vector, read, write = self._program, self._packer.table, self._vector, self._read, self._write
        match op:
            case ops.Embed(out, matrix):
                program.embed(table(matrix), matrix.role == "positions", write(out))
            case ops.Norm(out, x, size, epsilon, gain, bias, centred):
                program.normalize(
                    read(x), write(out), size, vector(gain) or [1.0] * size, vector(bias), centred, epsilon
                )
                self._gains[out] = gain if size == out.width else None
            case ops.Linear(out, x, weights, bias):
                write(out)
                pieces, biases = self._packer.pieces(weights, self._gains.get(x)), vector(bias)
                for piece, own in zip(pieces, out.split(*(piece.outputs for piece in pieces)), strict=True):
                    program.linear(read(x), read(own), piece, biases[own.offset : own.offset + own.width])
            case ops.Rope(out, x, rotation, at_root):
                program.rotate(read(x), write(out), rotation.head_dim, rotation.frequencies, rotation.scale, at_root)
            case ops.Store(keys, values, state):
                program.store_kv(read(keys), read(values), state.index)
            case ops.Attend(out, queries, state, scale, sinks, sight):
                program.attend(read(queries), write(out), state.index, scale, vector(sinks), Sight[sight], state.start)
            case ops.Experts(out, x, scores):
                program.mix_experts(read(x), read(scores), write(out), self._experts(op))
            case ops.Convolve(out, x, state, taps, bias, activation):
                convolution = _kernels.Convolution(x.width, vector(taps), vector(bias), Activation[activation])
                program.convolve(read(x), write(out), convolution, self._layout.place(state, convolution))
            case ops.Recur():
                self._recur(op)
            case ops.Regroup(out, x, widths):
                program.regroup(read(x), write(out), widths)
            case ops.Join(out, parts):
                write(out)
                for part, own in zip(parts, out.split(*(part.width for part in parts)), strict=True):
                    program.scale(read(part), read(own), [1.0], 1, None)
            case ops.Activate(out, x, activation, gate):
                program.activate(read(x), write(out), Activation[activation], read(gate) if gate else None)
            case ops.Scale(out, x, factor, plus):
                if not isinstance(factor, Steps):
                    factor = Steps(tuple(vector(factor)) if isinstance(factor, Vector) else (factor,), period=1)
                program.scale(read(x), write(out), factor.factors, factor.period, read(plus) if plus else None)
            case ops.Logits(x, weights, cap):
                program.set_head(read(x), table(weights), cap or 0.0)

    def _experts(self, op: ops.Experts) -> _kernels.Experts:
        def projection(matrix: Matrix, bias: Vector | None, gain: Vector | None = None) -> _kernels.Projection:
            (weights,) = self._packer.pieces(matrix, gain)
            if bias is None:
                return _kernels.Projection(weights, [])
            biases = self._packer.tensors.vector(bias).reshape(matrix.experts, -1)
            padded = np.pad(biases, [(0, 0), (0, padded_outputs(matrix) - matrix.outputs)])
            return _kernels.Projection(weights, padded.ravel().tolist())

        experts, gain = op.gate.experts, self._gains.get(op.x)
        factors = self._vector(op.factor) if isinstance(op.factor, Vector) else [op.factor] * experts
        return _kernels.Experts(
            self._runtime,
            _kernels.Routing(experts, op.gate.chosen, op.sigmoid, op.normalized, self._vector(op.choice_bias), factors),
            projection(op.gate, op.gate_bias, gain),
            projection(op.up, op.up_bias, gain),
            projection(op.down, op.down_bias),
            Activation[op.activation],
            _kernels.Clamp(*op.clamp or (0.0, 0.0)),
        )

    def _recur(self, op: ops.Recur) -> None:
        sizes = op.keys.width // op.key_dim, op.key_dim, op.heads, op.values.width // op.heads
        constants = map(self._vector, (op.log_rates, op.time_bias, op.skips))
        recurrence = _kernels.Recurrence(_kernels.RecurrenceShape(*sizes, op.tiled), *constants)
        queries, keys, values, times = map(self._read, (op.queries, op.keys, op.values, op.times))
        strengths, place = self._read(op.strengths) if op.strengths else None, self._layout.place(op.state, recurrence)
        self._program.recur(queries, keys, values, times, strengths, self._write(op.out), recurrence, place)

    def _vector(self, vector: Vector | None) -> list[float]:
        return list(self._packer.tensors.vector(vector).tolist()) if vector else []

    def _read(self, value: Value) -> Columns:
        return Columns(self._live[value.id][0], value.offset, value.width)

    def _write(self, value: Value) -> Columns:
        spare = self._spare.get(value.width)
        self._live[value.id] = spare.pop() if spare else self._program.add_buffer(value.width), value.width
        return self._read(value)
