"""The GPU backend: graphs on Triton kernels. Importing it imports PyTorch and Triton."""

from foredraft.backends.triton.loader import TritonBackend, TritonModel

__all__ = ["TritonBackend", "TritonModel"]
