"""The native backend: graphs on Foredraft's own CPU kernels."""

from foredraft.backends.cpu.formats import WEIGHT_FORMATS
from foredraft.backends.cpu.loader import CpuBackend, CpuModel

__all__ = ["WEIGHT_FORMATS", "CpuBackend", "CpuModel"]
