"""GGUF's block types, taken apart into the codes and scales of `Planes`. No value changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.checkpoint import DType


@dataclass(frozen=True)
class Fields:
    """Each has a row for each block."""

    codes: Tensor
    scales: Tensor
    subscales: Tensor | None = None
    minimums: Tensor | None = None
    subminimums: Tensor | None = None


@dataclass(frozen=True)
class BlockType:
    size: int
    """In bytes, as stored."""
    values: int
    group: int
    low_bits: int
    high_bits: int
    zero: int
    fields: Callable[[Tensor], Fields]
    bits: float
    """For each weight, in planes."""


def _split(data: Tensor, bits: int, run: int = 0) -> Tensor:
    """The bit fields of some bytes. Each `run` of bytes gives all its lowest fields, then all its next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (torch.unflatten(data, 1, (-1, 1, run or data.shape[1])) >> shifts & (1 << bits) - 1).flatten(1)


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].flatten().clone().view(torch.float16)[:, None]


def _signed(values: Tensor, zero: int = 0) -> Tensor:
    return values.view(torch.int8) - zero


def _five_bits(blocks: Tensor) -> Tensor:
    return _split(blocks[:, -16:], 4) | _split(blocks[:, -20:-16], 1, run=1) << 4


def _q2_k(blocks: Tensor) -> Fields:
    subscales, subminimums = _signed(_split(blocks[:, :16], 4)).chunk(2, 1)
    return Fields(_split(blocks[:, 16:80], 2, run=32), _half(blocks, 80), subscales, _half(blocks, 82), subminimums)


def _q3_k(blocks: Tensor) -> Fields:
    codes = _split(blocks[:, 32:96], 2, run=32) | _split(blocks[:, :32], 1) << 2
    subscales = _split(blocks[:, 96:104], 4) | _split(blocks[:, 104:108], 2) << 4
    return Fields(codes, _half(blocks, 108), _signed(subscales, 32))


def _q4_k_or_q5_k(blocks: Tensor) -> Fields:
    codes = _split(blocks[:, -128:], 4, run=32)
    if (fifths := blocks[:, 16:-128]).numel():
        codes |= _split(fifths, 1) << 4
    scales, minimums, rest = blocks[:, 4:16].chunk(3, 1)
    subscales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    subminimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1)
    return Fields(codes, _half(blocks, 0), _signed(subscales), _half(blocks, 2), _signed(subminimums))


def _q6_k(blocks: Tensor) -> Fields:
    codes = _split(blocks[:, :128], 4, run=64) | _split(blocks[:, 128:192], 2, run=32) << 4
    return Fields(codes, _half(blocks, 208), _signed(blocks[:, 192:208]))


def _iq4_xs(blocks: Tensor) -> Fields:
    subscales = _split(blocks[:, 4:8], 4, run=1) | _split(blocks[:, 2:4], 2, run=1) << 4
    return Fields(_split(blocks[:, 8:], 4, run=16), _half(blocks, 0), _signed(subscales, 32))


def _nibbles(blocks: Tensor) -> Tensor:
    return _split(blocks[:, -16:], 4)


WIDENED = BlockType(274, 256, 16, 4, 0, 0, lambda b: Fields(b[:, 18:], _half(b, 0), _signed(b[:, 2:18])), 4.5625)
"""What `codebooks.widened` makes of the rare types."""

BLOCK_TYPES: Mapping[DType, BlockType] = {
    "q4_0": BlockType(18, 32, 32, 4, 0, 8, lambda b: Fields(_nibbles(b), _half(b, 0)), 4.5),
    "q4_1": BlockType(20, 32, 32, 4, 0, 0, lambda b: Fields(_nibbles(b), _half(b, 0), None, -_half(b, 2)), 5),
    "q5_0": BlockType(22, 32, 32, 4, 1, 16, lambda b: Fields(_five_bits(b), _half(b, 0)), 5.5),
    "q5_1": BlockType(24, 32, 32, 4, 1, 0, lambda b: Fields(_five_bits(b), _half(b, 0), None, -_half(b, 2)), 6),
    "q8_0": BlockType(34, 32, 32, 8, 0, 128, lambda b: Fields(b[:, 2:] ^ 128, _half(b, 0)), 8.5),
    "q2_k": BlockType(84, 256, 16, 2, 0, 0, _q2_k, 3.125),
    "q3_k": BlockType(110, 256, 16, 2, 1, 4, _q3_k, 3.5625),
    "q4_k": BlockType(144, 256, 32, 4, 0, 0, _q4_k_or_q5_k, 4.625),
    "q5_k": BlockType(176, 256, 32, 4, 1, 0, _q4_k_or_q5_k, 5.625),
    "q6_k": BlockType(210, 256, 16, 4, 2, 32, _q6_k, 6.5625),
    "iq4_nl": BlockType(18, 32, 32, 4, 0, 0, lambda b: Fields(_nibbles(b), _half(b, 0)), 4.5),
    "iq4_xs": BlockType(136, 256, 32, 4, 0, 0, _iq4_xs, 4.3125),
    "mxfp4": BlockType(17, 32, 32, 4, 0, 0, lambda b: Fields(_nibbles(b), b[:, :1]), 4.25),
}
