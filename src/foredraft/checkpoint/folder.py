"""A folder of a model's files, with errors that name the model and the file."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from foredraft.checkpoint.config import Config
from foredraft.errors import ModelError

MAX_JSON_BYTES = 64_000_000

FileCheck: TypeAlias = Callable[[str, Collection[str]], None]
"""Takes a folder's name and its files, and raises if they are not what is wanted."""


@dataclass(frozen=True)
class Folder:
    """A local folder, and the base of a Hub snapshot, whose `files` also lists those that are not downloaded yet."""

    name: str
    path: Path
    files: frozenset[str]

    def fetch_weights(self, files: Collection[str]) -> None:
        """Download these files into the folder. A local folder has nothing to download."""

    def version(self) -> list[Any]:
        """The path, which for a snapshot names the commit, and each safetensors file's size and time."""
        path = self.path.resolve()
        files = sorted(path.glob("*.safetensors"))
        return [str(path), [(file.name, file.stat().st_size, file.stat().st_mtime) for file in files]]

    def read_config(self, file: str) -> Config:
        """The settings in a JSON file, which are empty if there is no such file."""
        return Config(self.read_json(file) if file in self.files else {}, self.name, file)

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.path / file
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise self.damaged(file, f"is over the limit of {MAX_JSON_BYTES // 10**6} MB")
            value = json.loads(path.read_bytes())
        except OSError as error:
            raise self.unreadable(file, error) from error
        except (ValueError, RecursionError) as error:
            raise self.damaged(file, f"is not valid JSON ({error!s:.80})") from error
        if not isinstance(value, dict):
            raise self.damaged(file, "does not hold a JSON object")
        return value

    def damaged(self, file: str, problem: str) -> ModelError:
        return ModelError(f"{self.name}: {file} {problem}; {self._remedy(file)}")

    def unreadable(self, file: str, error: OSError) -> ModelError:
        return ModelError(f"{self.name}: cannot read {file} ({error.strerror or error}); check the file and its disk")

    def _remedy(self, file: str) -> str:
        return "copy or download it again"


def files_in(folder: Path) -> frozenset[str]:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    return frozenset(path.relative_to(folder).as_posix() for path in paths if path.is_file())
