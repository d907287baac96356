"""Parsing a GGUF file's header. Every size is checked against the file before anything is read or allocated.

The `gguf` package's reader takes many seconds over a large vocabulary, and trusts the sizes that it reads.
"""

from __future__ import annotations

import math
import os
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from foredraft.errors import ModelError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128_000_000
MAX_ENTRIES = 65_536
"""Of keys, and of tensors."""
MAX_ARRAY_ITEMS = 4_000_000
"""In all of a header's arrays together."""

_VERSIONS = (2, 3)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MOST_DIMENSIONS = 4
_TYPES = {int(kind): (kind.name.lower(), *GGML_QUANT_SIZES[kind]) for kind in GGMLQuantizationType}


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. Its `shape` is in NumPy's order, so the last size is that of a row."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    row_bytes: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def damaged(name: str, problem: str) -> ModelError:
    return ModelError(f"{name} {problem}; copy or download it again")


def unreadable(name: str, error: OSError) -> ModelError:
    return ModelError(f"cannot read {name} ({error.strerror or error}); check the file and its disk")


def read_header(path: Path, name: str) -> Header:
    """Errors call the file `name`."""
    try:
        with path.open("rb", buffering=1 << 20) as file:
            return _Parser(file, path, name).header()
    except OSError as error:
        raise unreadable(name, error) from error


class _Parser:
    def __init__(self, file: BinaryIO, path: Path, name: str) -> None:
        self._file, self._path, self._name = file, path, name
        self._size = os.fstat(file.fileno()).st_size
        self._bytes_left = min(self._size, MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS

    def header(self) -> Header:
        self._check_start()
        tensor_count, key_count = self._count(MAX_ENTRIES), self._count(MAX_ENTRIES)
        metadata = {self._text(): self._value(self._integer(4)) for _ in range(key_count)}
        entries = {self._text(): self._tensor_entry() for _ in range(tensor_count)}
        if len(entries) < tensor_count:
            raise self._corrupt("two tensors have one name")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._corrupt("its alignment is not a power of two")
        start = self._file.tell() + -self._file.tell() % alignment
        tensors = {name: self._tensor(name, shape, kind, start + at) for name, (shape, kind, at) in entries.items()}
        # Tensors that shared their bytes would let a small file fill any amount of memory.
        in_order = sorted(tensors.values(), key=lambda tensor: tensor.offset)
        if any(t.offset % alignment for t in in_order) or any(a.end > b.offset for a, b in pairwise(in_order)):
            raise self._corrupt("its tensors overlap or are out of place")
        return Header(metadata, tensors)

    def _check_start(self) -> None:
        start = self._bytes(min(self._size, 8))
        if start == b"version ":
            raise ModelError(f"{self._name} is a Git LFS pointer; run `git lfs pull` in its folder")
        if start[:4] != MAGIC or len(start) < 8:
            raise damaged(self._name, "does not begin as a GGUF file does")
        if int.from_bytes(start[4:], "big") in _VERSIONS:
            raise ModelError(f"{self._name} is a big-endian GGUF file; use the little-endian one")
        if (version := int.from_bytes(start[4:], "little")) not in _VERSIONS:
            raise ModelError(f"{self._name} is GGUF version {version}; use a file of version 2 or 3")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(kind, 1)
            # The shortest decimal for a float32 is what the model's config said.
            return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number
        kind, count = self._integer(4), self._count(self._items_left)
        self._items_left -= count
        return self._texts(count) if kind == GGUFValueType.STRING else self._numbers(kind, count)

    def _tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        if (dimensions := self._integer(4)) > _MOST_DIMENSIONS:
            raise self._corrupt(f"a tensor has {dimensions} dimensions")
        shape = tuple(reversed(self._numbers(GGUFValueType.UINT64, dimensions))) or (1,)
        return shape, self._integer(4), self._integer(8)

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, offset: int) -> Tensor:
        if kind not in _TYPES:
            raise unknown_type(self._name, name, f"type {kind}")
        dtype, block_values, block_bytes = _TYPES[kind]
        if shape[-1] % block_values or 0 in shape:
            raise self._corrupt(f"{name!r:.80} is not made of whole blocks")
        tensor = Tensor(self._path, offset, dtype, shape, shape[-1] // block_values * block_bytes)
        if tensor.end > self._size:
            raise damaged(self._name, f"is truncated: it ends inside or before {name!r:.80}")
        return tensor

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise self._corrupt(f"a value has the unknown type {kind}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _text(self) -> str:
        return self._texts(1)[0]

    def _texts(self, count: int) -> list[str]:
        """A vocabulary has up to a million, so this loop calls none of our functions."""
        texts, read, integer, left = [], self._file.read, int.from_bytes, self._bytes_left
        for _ in range(count):
            size = integer(read(8), "little")
            if (left := left - 8 - size) < 0:
                raise self._overrun()
            texts.append(read(size).decode("utf-8", "replace"))
        self._bytes_left = left
        return texts

    def _count(self, most: int) -> int:
        if (count := self._integer(8)) > most:
            raise self._corrupt(f"its header lists {count} items, which is over the limit")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0 or len(data := self._file.read(count)) < count:
            raise self._overrun()
        return data

    def _overrun(self) -> ModelError:
        limit = f"{MAX_HEADER_BYTES // 10**6} MB" if self._size > MAX_HEADER_BYTES else "the end of the file"
        return damaged(self._name, f"is truncated or corrupt: its header runs past {limit}")

    def _corrupt(self, problem: str) -> ModelError:
        return damaged(self._name, f"is corrupt: {problem}")


def unknown_type(name: str, tensor: str, kind: str) -> ModelError:
    return ModelError(f"{name} stores {tensor!r:.80} as {kind}, which is not supported; use a file such as Q4_K_M")
