"""The parts of a split GGUF file, and reading rows from them."""

from __future__ import annotations

import re
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint.gguf.header import Header, Tensor, damaged, read_header, unreadable
from foredraft.checkpoint.tensor_files import read_into
from foredraft.errors import ModelError

_PART = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE | re.DOTALL)


def part_names(file: str) -> list[str]:
    """The names of all the parts, in order, given any of them. A whole file is its own only part."""
    if not (match := _PART.fullmatch(file)):
        return [file]
    return [f"{match[1]}{index + 1:05}{match[2]}" for index in range(int(match[3]))] or [file]


def read_parts(path: Path, name: str) -> Header:
    """The first part's metadata, with the tensors of all."""
    paths = [path.with_name(part) for part in part_names(path.name)]
    if missing := [part.name for part in paths if len(paths) > 1 and not part.is_file()]:
        raise ModelError(f"{name} is one of {len(paths)} parts, and {missing[0]} is missing; put them in one folder")
    headers = [read_header(part, name if len(paths) == 1 else f"{name} ({part.name})") for part in paths]
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(paths):
        remedy = "keep them in one folder, under the names that end as in -00001-of-00002.gguf"
        raise ModelError(f"{name} belongs to a model in {count!r:.20} parts; {remedy}")
    tensors = {tensor: place for header in headers for tensor, place in header.tensors.items()}
    counts = {len(tensors), sum(len(header.tensors) for header in headers)}
    in_order = all(header.metadata.get("split.no", 0) == index for index, header in enumerate(headers))
    if len(paths) > 1 and not (in_order and [*counts] == [metadata.get("split.tensors.count")]):
        raise damaged(name, "has parts that do not belong together")
    return Header(metadata, tensors)


class TensorReader(ExitStack):
    """Holds the files open. Several threads may read at once."""

    def __init__(self, header: Header, name: str) -> None:
        super().__init__()
        self._name = name
        try:
            paths = {tensor.path for tensor in header.tensors.values()}
            self._files = {path: self.enter_context(FileIO(path)) for path in paths}
        except OSError as error:
            self.close()
            raise unreadable(name, error) from error

    def rows(self, tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
        """Rows `[start:stop]`, counted through all of the tensor's outer dimensions."""
        rows = np.empty((stop - start, tensor.row_bytes), np.uint8)
        try:
            if not read_into(rows, self._files[tensor.path], tensor.offset + start * tensor.row_bytes):
                raise damaged(self._name, "shrank while it was being read")
        except OSError as error:
            raise unreadable(self._name, error) from error
        return rows
