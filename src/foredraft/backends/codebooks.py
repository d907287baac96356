"""The block types whose four-bit codes stand for entries of a table, and widening GGUF's rare types to one of those."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint import DType, to_float32

Blocks: TypeAlias = NDArray[Any]

_BLOCK, _SPAN = 256, 16


@dataclass(frozen=True)
class Codebook:
    """A weight is its scales, times an entry, times the `unit`."""

    entries: tuple[int, ...]
    unit: float = 1.0


def _signed(*sizes: int) -> tuple[int, ...]:
    return (*sizes, *(-size for size in sizes))


_IQ4 = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_IQ2, _IQ1 = Codebook(_signed(8, 25, 43), 1 / 8), Codebook(_signed(1, 7, 9), 1 / 8)
CODEBOOKS: Mapping[DType, Codebook] = {
    **dict.fromkeys(["iq4_nl", "iq4_xs"], _IQ4),
    **dict.fromkeys(["iq2_xxs", "iq2_xs", "iq2_s"], _IQ2),
    **dict.fromkeys(["iq1_s", "iq1_m"], _IQ1),
    **dict.fromkeys(["tq1_0", "tq2_0"], Codebook((0, 1, -1, 2))),
    "mxfp4": Codebook(_signed(0, 1, 2, 3, 4, 6, 8, 12), 1 / 2),
    "iq3_xxs": Codebook(_signed(4, 12, 20, 28, 36, 44, 52, 62), 1 / 4),
    "iq3_s": Codebook(_signed(1, 3, 5, 7, 9, 11, 13, 15)),
}


def _fields(words: Blocks, width: int, count: int) -> Blocks:
    """The first `count` bit fields of each word, end to end."""
    return np.reshape(words[..., None] >> width * np.arange(count) & (1 << width) - 1, (len(words), -1))


def _words(blocks: Blocks, start: int, size: int) -> Blocks:
    return np.ascontiguousarray(blocks[:, start:]).view(f"<u{size}")


_STEPS: Mapping[DType, Callable[[Blocks], Blocks]] = {
    "iq2_xxs": lambda blocks: _words(blocks, 2, 4)[:, 1::2] >> 28,
    "iq2_xs": lambda blocks: _fields(blocks[:, -8:], 4, 2),
    "iq2_s": lambda blocks: _fields(blocks[:, -8:], 4, 2),
    "iq3_xxs": lambda blocks: _words(blocks, -32, 4) >> 28,
    "iq3_s": lambda blocks: _fields(blocks[:, -4:], 4, 2),
    "iq1_s": lambda blocks: _words(blocks, -16, 2) >> 12 & 7,
    "iq1_m": lambda blocks: _fields(_words(blocks, -8, 2), 3, 4),
    "tq1_0": lambda blocks: np.zeros((len(blocks), 1), int),
    "tq2_0": lambda blocks: np.zeros((len(blocks), 1), int),
}
"""Where each rare type keeps the n of its subscales, which are 2n + 1."""


def _scale_bits(blocks: Blocks, dtype: DType) -> Blocks:
    if dtype == "iq1_m":  # four bits in each word of subscales
        return np.asarray((_words(blocks, -8, 2) >> 12 << 4 * np.arange(4)).sum(1, keepdims=True), np.uint16)
    return _words(blocks, -2, 2) if dtype.startswith("tq") else _words(blocks[:, :2], 0, 2)


def widened(rows: Blocks, dtype: DType) -> NDArray[np.uint8]:
    """The same values, as blocks of an f16 scale, 16 subscales and 256 codes, with a byte for each of those.

    The `gguf` package decodes the grids, and dividing its values by their scales gives the entries.
    """
    values, codebook = to_float32(rows, dtype).reshape(-1, _SPAN, _SPAN), CODEBOOKS[dtype]
    blocks = rows.reshape(values.size // _BLOCK, -1)
    scale, steps = _scale_bits(blocks, dtype), _STEPS[dtype](blocks)
    subscales = np.repeat(2 * steps + 1, _SPAN // steps.shape[1], axis=1).astype(np.uint8)
    with np.errstate(all="ignore"):  # under a scale of 0 or NaN, any code will do
        values /= (scale.view(np.float16).astype(np.float32) * codebook.unit * subscales)[..., None]
        entries = np.rint(values).astype(np.int8).view(np.uint8)
    codes = np.zeros(256, np.uint8)
    codes[list(codebook.entries)] = range(len(codebook.entries))
    return np.hstack([scale.view(np.uint8), subscales, codes[entries].reshape(-1, _BLOCK)]).reshape(len(rows), -1)
