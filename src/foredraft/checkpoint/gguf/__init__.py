"""GGUF files, as llama.cpp's converter and quantiser write them."""

from foredraft.checkpoint.gguf.checkpoint import GgufCheckpoint

__all__ = ["GgufCheckpoint"]
