"""Models that Ollama has pulled, read in place from its store."""

from foredraft.checkpoint.ollama.checkpoint import OllamaCheckpoint
from foredraft.checkpoint.ollama.store import Manifest, find_manifest, manifests

__all__ = ["Manifest", "OllamaCheckpoint", "find_manifest", "manifests"]
