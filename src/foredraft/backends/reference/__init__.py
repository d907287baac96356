"""Graphs in plain PyTorch: the definition of each op, which families and kernels are tested against."""

from foredraft.backends.reference.executor import ReferenceExecutor, load

__all__ = ["ReferenceExecutor", "load"]
