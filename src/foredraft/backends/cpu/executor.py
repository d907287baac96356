"""Compiling a graph into a C++ Program, so that a whole pass is one native call."""

from __future__ import annotations

import numpy as np

from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Activation, Columns, Format, KvPages, Program, Runtime
from foredraft.backends.cpu.packing import Packer
from foredraft.backends.executor import Batch
from foredraft.core import Array
from foredraft.models import graph as ops
from foredraft.models.graph import Graph, Op, Steps, Value, Vector


class CpuExecutor:
    """With a `coarse_head`, an int4 output matrix scores every token, and the real one only the likeliest."""

    def __init__(
        self, runtime: Runtime, graph: Graph, packer: Packer, memory: KvPages | None, *, coarse_head: bool
    ) -> None:
        self.memory = memory or _page_memory(runtime, graph)
        self._vocab_size = graph.vocab_size
        self._program = Program(runtime, self.memory)
        _Compiler(self._program, packer).compile(graph)
        self.tables = {matrix: packer.matrix(matrix) for matrix in graph.matrices if matrix.role != "layer"}
        read = [packer.matrix(matrix) for matrix in graph.multiplied]
        if coarse_head:
            read[-1] = packer.pack(graph.head, Format.int4)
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
        program, matrix, vector, read, write = self._program, self._packer.matrix, self._vector, self._read, self._write
        match op:
            case ops.Embed(out, table):
                program.embed(matrix(table), table.role == "positions", write(out))
            case ops.Norm(out, x, size, epsilon, gain, bias, centred):
                program.normalize(read(x), write(out), vector(gain) or [1.0] * size, vector(bias), centred, epsilon)
            case ops.Linear(out, x, weights, bias):
                program.linear(read(x), write(out), matrix(weights), vector(bias))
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
                program.set_head(read(x), matrix(weights), cap or 0.0)

    def _vector(self, vector: Vector | None) -> list[float]:
        return list(self._packer.tensors.vector(vector).tolist()) if vector else []

    def _read(self, value: Value) -> Columns:
        return Columns(self._live[value.id][0], value.offset, value.width)

    def _write(self, value: Value) -> Columns:
        spare = self._spare.get(value.width)
        self._live[value.id] = spare.pop() if spare else self._program.add_buffer(value.width), value.width
        return self._read(value)
