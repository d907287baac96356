"""Compiling a graph into a C++ Program, so that a whole pass is one native call."""

from __future__ import annotations

import numpy as np

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Activation, Columns, KvPages, Program, Runtime
from foredraft.backends.cpu.formats import BITS, COARSE_HEAD
from foredraft.backends.cpu.packing import Packer
from foredraft.backends.executor import Batch
from foredraft.core import Array
from foredraft.models import graph as ops
from foredraft.models.graph import Graph, Op, Steps, Value, Vector


class CpuExecutor:
    """With a `coarse_head`, a four-bit output matrix scores every token, and the real one only the likeliest."""

    def __init__(
        self, runtime: Runtime, graph: Graph, packer: Packer, memory: KvPages | None, *, coarse_head: bool
    ) -> None:
        self.memory = memory or _page_memory(runtime, graph)
        self._vocab_size = graph.vocab_size
        self._program = Program(runtime, self.memory)
        _Compiler(self._program, packer).compile(graph)
        self.tables = {matrix: packer.table(matrix) for matrix in graph.matrices if matrix.role != "layer"}
        read = [piece for matrix in graph.multiplied for piece in packer.pieces(matrix)]
        if coarse_head and BITS[packer.head_format(graph.head)] > BITS[COARSE_HEAD] + 1:
            read[-1] = packer.rounded(graph.head, COARSE_HEAD)
            self._program.set_coarse_head(read[-1])
        self.weight_bytes = sum(matrix.bytes for matrix in read)

    def run(self, batch: Batch) -> Array:
        logits = np.empty((len(batch.want), self._vocab_size), np.float32)
        self._program.run(batch, logits)
        return logits


def _page_memory(runtime: Runtime, graph: Graph) -> KvPages:
    memory = _kernels.KvPages(runtime)
    groups = {window: memory.add_group(window or 0) for window in graph.windows}
    for state in graph.states:
        memory.add_state(groups[state.window], state.heads, state.head_dim)
    return memory


class _Compiler:
    """Gives each value a buffer, and takes it back after the value's last use, so that few are needed."""

    def __init__(self, program: Program, packer: Packer) -> None:
        self._program = program
        self._packer = packer
        self._live: dict[int, tuple[int, int]] = {}
        """The buffer of each value that is still needed, and its width."""
        self._spare: dict[int, list[int]] = {}
        """Buffers by width."""
        self._gains: dict[Value, Vector | None] = {}
        """Those of the norms so far, by their output."""

    def compile(self, graph: Graph) -> None:
        last_uses = {value.id: op for op in graph.ops for value in ops.inputs_of(op)}
        last_store = [op for op in graph.ops if isinstance(op, ops.Store)][-1]
        for op in graph.ops:
            self._append(op)
            for value_id in {value.id for value in ops.inputs_of(op) if last_uses[value.id] is op}:
                buffer, width = self._live.pop(value_id)
                self._spare.setdefault(width, []).append(buffer)
            if op is last_store:  # the cache is complete, so only the rows that need logits go on
                self._program.keep_wanted([buffer for buffer, _ in self._live.values()])

    def _append(self, op: Op) -> None:
        program, table, vector, read, write = self._program, self._packer.table, self._vector, self._read, self._write
        match op:
            case ops.Embed(out, matrix):
                program.embed(table(matrix), matrix.role == "positions", write(out))
            case ops.Norm(out, x, size, epsilon, gain, bias, centred):
                program.normalize(read(x), write(out), vector(gain) or [1.0] * size, vector(bias), centred, epsilon)
                self._gains[out] = gain if size == out.width else None
            case ops.Linear(out, x, weights, bias):
                write(out)
                pieces, biases = self._packer.pieces(weights, self._gains.get(x)), vector(bias)
                for piece, own in zip(pieces, out.split(*(piece.outputs for piece in pieces)), strict=True):
                    program.linear(read(x), read(own), piece, biases[own.offset : own.offset + own.width])
            case ops.Rope(out, x, rotation):
                program.rotate(read(x), write(out), rotation.head_dim, rotation.frequencies, rotation.scale)
            case ops.Store(keys, values, state):
                program.store_kv(read(keys), read(values), state.index)
            case ops.Attend(out, queries, state, scale):
                program.attend(read(queries), write(out), state.index, scale)
            case ops.Activate(out, x, activation, gate):
                program.activate(read(x), write(out), Activation[activation], read(gate) if gate else None)
            case ops.Scale(out, x, factor, plus):
                if not isinstance(factor, Steps):
                    factor = Steps(tuple(vector(factor)) if isinstance(factor, Vector) else (factor,), period=1)
                program.scale(read(x), write(out), factor.factors, factor.period, read(plus) if plus else None)
            case ops.Logits(x, weights, cap):
                program.set_head(read(x), table(weights), cap or 0.0)

    def _vector(self, vector: Vector | None) -> list[float]:
        return list(self._packer.tensors.vector(vector).tolist()) if vector else []

    def _read(self, value: Value) -> Columns:
        return Columns(self._live[value.id][0], value.offset, value.width)

    def _write(self, value: Value) -> Columns:
        spare = self._spare.get(value.width)
        self._live[value.id] = spare.pop() if spare else self._program.add_buffer(value.width), value.width
        return self._read(value)
