"""From a checkpoint to a model that runs."""

from __future__ import annotations

import os

from foredraft import machine
from foredraft.backends.cpu import _kernels
from foredraft.backends.cpu._kernels import Format
from foredraft.backends.cpu.architectures import plan_for
from foredraft.backends.cpu.model import NativeModel
from foredraft.backends.cpu.packing import WEIGHT_FORMATS, Packer, packed_bytes
from foredraft.backends.cpu.plan import Columns, Matrix, Plan, Vector
from foredraft.checkpoint import Checkpoint
from foredraft.errors import ModelError, RequestError

_WORKING_BYTES = 200_000_000
"""Kept free beside the weights, for activations, logits and the start of a KV cache."""


class CpuBackend:
    """Loads models that share one instruction set and one thread pool."""

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        runnable = _kernels.instruction_sets()
        instruction_set = instruction_set or os.environ.get("FOREDRAFT_ISA") or runnable[0]
        if instruction_set not in runnable:
            raise RequestError(f"FOREDRAFT_ISA is {instruction_set!r}; this processor runs {', '.join(runnable)}")
        threads = threads or machine.default_threads()
        try:
            self.runtime = _kernels.Runtime(instruction_set, threads)
        except RuntimeError as error:
            raise RequestError(f"cannot start {threads} threads ({error}); ask for fewer") from None

    def max_context(self, checkpoint: Checkpoint) -> int:
        """Judged from the config alone. A model that this backend cannot run is an error."""
        return plan_for(checkpoint.config).max_context

    def memory_needed(self, checkpoint: Checkpoint, weight_format: str) -> int:
        """About the size of the loaded weights, judged from the config alone."""
        return packed_bytes(plan_for(checkpoint.config), weight_format, _declared_format(checkpoint))

    def load(
        self, checkpoint: Checkpoint, weight_format: str = "original", *, float32: bool = False, draft: bool = False
    ) -> NativeModel:
        """`float32` keeps 16-bit weights and their arithmetic in floating point, even where fixed point is faster.

        A quantised `draft` gets exact logits for its likeliest tokens only.
        """
        plan = plan_for(checkpoint.config)
        _check_memory(checkpoint.name, plan, weight_format, _declared_format(checkpoint))
        with checkpoint.weights() as weights:
            fixed16 = self.runtime.fixed16_is_faster and not float32
            packer = Packer(self.runtime, plan, weights, checkpoint.name, weight_format, fixed16)
            layers = [matrix for matrix in plan.matrices if matrix.role == "layer"]
            _check_memory(checkpoint.name, plan, weight_format, packer.stored_format(layers[0]))
            try:
                program, head = self._compile(plan, packer), packer.matrix(plan.matrices[-1])
                if draft and weight_format != "original":
                    head = packer.pack(plan.matrices[-1], Format.int4)
                    program.set_coarse_head(head)
            except MemoryError:
                raise ModelError(f"{checkpoint.name}: ran out of memory; free some, or use int4 weights") from None
            weight_bytes = head.bytes + sum(packer.matrix(matrix).bytes for matrix in layers)
        return NativeModel(program, plan, weight_bytes)

    def _compile(self, plan: Plan, packer: Packer) -> _kernels.Program:
        def resolve(argument: object) -> object:
            if isinstance(argument, Columns):
                return _kernels.Columns(argument.buffer, argument.offset, argument.width)
            if isinstance(argument, Matrix):
                return packer.matrix(argument)
            return packer.vector(argument) if isinstance(argument, Vector) else argument

        program = _kernels.Program(self.runtime, plan.layers, plan.kv_heads, plan.head_dim)
        for width in plan.buffers:
            program.add_buffer(width)
        for kernel, arguments in plan.calls:
            getattr(program, kernel)(*map(resolve, arguments))
        return program


def _declared_format(checkpoint: Checkpoint) -> Format:
    """Only the size matters here. A config that says nothing gets the benefit of the doubt until the files are read."""
    return Format.f32 if checkpoint.config.text("dtype", "torch_dtype", default="") == "float32" else Format.bf16


def _check_memory(name: str, plan: Plan, weight_format: str, stored: Format) -> None:
    available = machine.available_memory()
    needs = {option: packed_bytes(plan, option, stored) + _WORKING_BYTES for option in WEIGHT_FORMATS}
    if available is None or needs[weight_format] <= available:
        return
    fitting = [f"{option} weights ({machine.format_bytes(n)})" for option, n in needs.items() if n <= available]
    raise ModelError(
        f"{name} needs {machine.format_bytes(needs[weight_format])} of memory and {machine.format_bytes(available)} "
        f"is available; free some, or use {fitting[0] if fitting else 'a smaller model'}"
    )
