"""Models on Foredraft's own CPU kernels."""

from foredraft.backends.cpu.architectures.settings import Unsupported
from foredraft.backends.cpu.loader import CpuBackend
from foredraft.backends.cpu.packing import WEIGHT_FORMATS

__all__ = ["WEIGHT_FORMATS", "CpuBackend", "Unsupported"]
