"""The executor that runs a graph on our own kernels."""

from __future__ import annotations

import numpy as np

from foredraft.backends.cpu._kernels import Runtime
from foredraft.backends.cpu.compiler import Compiler, PageLayout
from foredraft.backends.cpu.formats import BITS, COARSE_HEAD
from foredraft.backends.cpu.packing import Packer
from foredraft.backends.executor import Batch, rule_out_unlisted
from foredraft.core import Array, Growth
from foredraft.models.graph import Graph


class CpuExecutor:
    """With a `coarse_head`, a four-bit output matrix scores every token, and the real one only the likeliest."""

    def __init__(
        self, runtime: Runtime, graph: Graph, packer: Packer, layout: PageLayout | None, *, coarse_head: bool
    ) -> None:
        self.layout = layout or PageLayout(runtime, graph)
        self.memory = self.layout.memory
        self._vocab_size = graph.vocab_size
        self._program = Compiler(runtime, self.layout, packer).compile(graph)
        self.packed = {matrix: packer.pieces(matrix) for matrix in graph.matrices}
        read = {m: m.share * sum(piece.bytes for piece in packer.pieces(m)) for m in graph.multiplied}
        if coarse_head and BITS[packer.head_format(graph.head)] > BITS[COARSE_HEAD] + 1:
            self._program.set_coarse_head(coarse := packer.rounded(graph.head, COARSE_HEAD))
            read[graph.head] = coarse.bytes
        self.weight_bytes = round(sum(read.values()))
        self.growth = Growth.of(read)

    def run(self, batch: Batch) -> Array:
        logits = np.empty((len(batch.want), self._vocab_size), np.float32)
        self._program.run(batch, logits)
        rule_out_unlisted(logits, batch.shortlist)
        return logits
