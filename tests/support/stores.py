"""Stand-ins for the places where models are kept: the Hub's cache, Ollama's store and download folders."""

import hashlib
import json
import shutil
from pathlib import Path

from huggingface_hub import constants


class Stores:
    """Points every place at an empty folder under `home`."""

    def __init__(self, home, monkeypatch):
        self.home, self.hub, self.ollama = home, home / "hub", home / "ollama"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.hub))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("OLLAMA_MODELS", str(self.ollama))
        monkeypatch.setenv("LLAMA_CACHE", str(home / "llama.cpp"))

    def cache(self, repo, folder):
        """Put a folder's files in the Hub's cache."""
        root, commit = self.hub / f"models--{repo.replace('/', '--')}", "a" * 40
        shutil.copytree(folder, root / "snapshots" / commit)
        put(root / "refs/main", commit.encode())

    def pull(self, place, config=None, **layers):
        """Add a model to Ollama's store, and return its manifest. A layer is a file, a text or JSON data."""
        place = ["registry.ollama.ai", "library"][: 3 - place.count("/")] + place.split("/")
        manifest = {
            "schemaVersion": 2,
            "config": self._layer("application/vnd.docker.container.image.v1+json", config or {"model_format": "gguf"}),
            "layers": [self._layer(f"application/vnd.ollama.image.{kind}", value) for kind, value in layers.items()],
        }
        return put(self.ollama.joinpath("manifests", *place), json.dumps(manifest).encode())

    def _layer(self, media_type, value):
        if isinstance(value, Path):
            data = value.read_bytes()
        else:
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
        digest = hashlib.sha256(data).hexdigest()
        put(self.ollama / f"blobs/sha256-{digest}", data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path
