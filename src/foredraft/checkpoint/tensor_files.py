"""Reading tensors from safetensors files.

Files are read, not mapped. Mapped pages would count towards peak memory on top of the packed copy, and a file that
shrank would kill the process with SIGBUS.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foredraft.checkpoint import mxfp4
from foredraft.checkpoint.dtypes import STORED_AS, DType, to_float32
from foredraft.checkpoint.folder import Folder
from foredraft.checkpoint.heads import TOKEN_MAP
from foredraft.checkpoint.protocols import Weights
from foredraft.errors import ModelError

_DTYPES: dict[str, DType] = {"BF16": "bf16", "F16": "f16", "F32": "f32", "MXFP4": "mxfp4"}
_INTEGERS: dict[str, type[np.generic]] = {"I32": np.int32, "I64": np.int64}
_LENGTH_BYTES = 8
_LFS_POINTER = b"version "
_MAX_READ_BYTES = 1 << 30  # macOS refuses a read of 2 GiB or more.


def read_into(array: NDArray[Any], file: FileIO, offset: int) -> bool:
    """Fill a contiguous array from a file that other threads may be reading too. False means that the file ended."""
    unread = array.reshape(-1).view(np.uint8).data
    while unread and (count := os.preadv(file.fileno(), [unread[:_MAX_READ_BYTES]], offset)):
        unread, offset = unread[count:], offset + count
    return not unread


@dataclass(frozen=True)
class _Tensor:
    shard: str
    file: FileIO
    offset: int
    dtype: str
    shape: tuple[int, ...]


class SafetensorsWeights(Weights):
    """The tensors of one or more safetensors files."""

    def __init__(self, folder: Folder, shards: Mapping[str, Set[str] | None]) -> None:
        """Open each file in `shards`, which gives the tensors that the index lists for it, if there is an index.

        As in transformers, what counts is what the files hold. An index often lists buffers that were never saved.
        """
        self._folder = folder
        self._tensors: dict[str, _Tensor] = {}
        with ExitStack() as files:
            for shard in shards:
                tensors = self._open(shard, files)
                if twice := min(tensors.keys() & self._tensors.keys(), default=None):
                    raise folder.damaged(shard, f"and {self._tensors[twice].shard} both hold {twice!r:.150}")
                self._tensors |= tensors
            self._files = files.pop_all()
        if listed := {name for names in shards.values() for name in names or ()}:
            self.misindexed = frozenset(listed ^ self._tensors.keys())
        self._scales: dict[str, _Tensor] = {}
        for name in [name.removesuffix("_blocks") for name in self._tensors if name.endswith("_blocks")]:
            self._join_mxfp4(name)

    def close(self) -> None:
        self._files.close()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensor(name).shape

    def dtype(self, name: str) -> DType:
        stored = self._tensor(name).dtype
        if stored not in _DTYPES:
            raise ModelError(f"{self._folder.name}: {name} is stored as {stored}; use a bf16, f16 or f32 checkpoint")
        return _DTYPES[stored]

    def published_dtype(self, name: str) -> DType:
        return self.dtype(name)

    def read(self, name: str) -> NDArray[np.float32]:
        shape, tensor = self.shape(name), self._tensor(name)
        if name == TOKEN_MAP and len(shape) == 1 and tensor.dtype in _INTEGERS:  # float32 holds any token's id exactly
            return self._read_stored(tensor, range(1), shape[0], _INTEGERS[tensor.dtype]).ravel().astype(np.float32)
        return to_float32(self._rows(name, range(math.prod(shape[:-1]))), self.dtype(name)).reshape(shape)

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        shape = self.shape(name)
        if len(shape) < 2:
            raise self._inconsistent(f"{name} has shape {shape} but should be a matrix")
        return self._rows(name, range(math.prod(shape[:-1]))[start:stop])

    def _join_mxfp4(self, name: str) -> None:
        codes, scales = self._tensors[f"{name}_blocks"], self._tensors.get(f"{name}_scales")
        if (
            scales
            and scales.shape
            and codes.dtype == scales.dtype == "U8"
            and codes.shape == (*scales.shape, mxfp4.CODE_BYTES)
        ):
            del self._tensors[f"{name}_blocks"], self._tensors[f"{name}_scales"]
            shape = *scales.shape[:-1], scales.shape[-1] * mxfp4.BLOCK_VALUES
            self._tensors[name], self._scales[name] = replace(codes, dtype="MXFP4", shape=shape), scales

    def _tensor(self, name: str) -> _Tensor:
        if name not in self._tensors:
            raise self._inconsistent(f"the weights have no tensor {name}")
        return self._tensors[name]

    def _rows(self, name: str, rows: range) -> NDArray[Any]:
        tensor = self._tensor(name)
        width = tensor.shape[-1] if tensor.shape else 1
        if scales := self._scales.get(name):
            codes = self._read_stored(tensor, rows, width // 2, np.uint8)
            return mxfp4.as_gguf_blocks(codes, self._read_stored(scales, rows, scales.shape[-1], np.uint8))
        return self._read_stored(tensor, rows, width, STORED_AS[self.dtype(name)])

    def _read_stored(self, tensor: _Tensor, rows: range, width: int, kind: type[np.generic]) -> NDArray[Any]:
        array = np.empty((len(rows), width), kind)
        try:
            if not read_into(array, tensor.file, tensor.offset + rows.start * width * array.itemsize):
                raise self._folder.damaged(tensor.shard, "shrank while it was being read")
        except OSError as error:
            raise self._folder.unreadable(tensor.shard, error) from error
        return array

    def _open(self, shard: str, files: ExitStack) -> dict[str, _Tensor]:
        path = self._folder.path / shard
        try:
            if not path.is_file():
                raise self._folder.damaged(shard, "is missing")
            file = files.enter_context(FileIO(path))
            prefix = file.read(_LENGTH_BYTES)
            if prefix == _LFS_POINTER:
                raise ModelError(f"{self._folder.name}: {shard} is a Git LFS pointer; run `git lfs pull` in its folder")
            # The library checks the header against the file's size, but does not reveal the offsets.
            with safe_open(path, framework="numpy"):
                header_bytes = int.from_bytes(prefix, "little")
                header = json.loads(file.read(header_bytes))
        except OSError as error:
            raise self._folder.unreadable(shard, error) from error
        except (SafetensorError, ValueError) as error:
            raise self._folder.damaged(shard, "is truncated or corrupt") from error
        header.pop("__metadata__", None)
        data_start = _LENGTH_BYTES + header_bytes
        return {
            name: _Tensor(shard, file, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
            for name, entry in header.items()
        }

    def _inconsistent(self, problem: str) -> ModelError:
        return ModelError(f"{self._folder.name}: {problem}; check that they belong with its config.json")
