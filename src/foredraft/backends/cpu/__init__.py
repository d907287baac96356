"""The native backend: graphs on Foredraft's own CPU kernels."""

from foredraft.backends.cpu.loader import CpuBackend, CpuModel
from foredraft.backends.cpu.packing import WEIGHT_FORMATS

__all__ = ["WEIGHT_FORMATS", "CpuBackend", "CpuModel"]
