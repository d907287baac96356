"""How work is cut into programs. What decides an order of summation follows from the model's shape alone."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

FEWEST_ROWS = 16
"""Tensor cores take this many anyway, so a small draft tree is free."""

TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

_TILE = 1024
_STATE_TILE = 2048
_OUTPUTS = 64
_ENOUGH_PROGRAMS = 256
_MOST_SPLITS, _LEAST_SPLIT_INPUTS = 8, 256
_MANY_ROWS = 512
"""From here on, tiles of rows give a product enough programs, and each adds up its own splits."""


def bucket_for(rows: int) -> int:
    return max(triton.next_power_of_2(rows), FEWEST_ROWS)


def splits_for(outputs: int, inputs: int) -> int:
    """Into how many runs a product's inputs are cut, so that even one row keeps every processor reading weights."""
    splits, programs = 1, triton.cdiv(outputs, _OUTPUTS)
    while splits < _MOST_SPLITS and programs * splits < _ENOUGH_PROGRAMS and inputs >= 2 * splits * _LEAST_SPLIT_INPUTS:
        splits *= 2
    return splits


def adds_splits(bucket: int) -> bool:
    return bucket >= _MANY_ROWS


def product_tile(rows: int, dtype: torch.dtype, input_bytes: int, *, quantised: bool) -> dict[str, Any]:
    """For about so many rows, whose parts take `input_bytes` for each input.

    Each fits the 99 KB of shared memory that the smallest Ampere GPUs give a program.
    """
    size, outputs, warps, stages = min(bucket_for(rows), 64), _OUTPUTS, 4, 5 if rows <= 32 else 4
    if dtype == torch.float32:  # which takes no tensor cores, and so many registers
        size, warps, stages = min(size, 32), 8, 2
    elif quantised:
        size, stages = min(size, 32), 3
    elif rows >= _MANY_ROWS:
        size, outputs, warps, stages = 128 if input_bytes == dtype.itemsize else 64, 128, 8, 3
    if input_bytes > torch.float32.itemsize:  # every stage would keep each of the parts
        size, stages = min(size, 32), 1
    return {"ROWS": size, "OUTPUTS": outputs, "DTYPE": TYPES[dtype], "num_warps": warps, "num_stages": stages}


def attention_tile(head_dim: int, dtype: torch.dtype, generation: int) -> dict[str, Any]:
    """Where tensor cores read shared memory, four warps have registers enough. Elsewhere it takes eight."""
    warps = 4 if generation in (9, 10) and dtype != torch.float32 else 8
    dims = max(triton.next_power_of_2(head_dim), 16)
    head_bytes = dims * dtype.itemsize
    is_light = head_bytes <= 256
    sizes = {"DIMS": dims, "VALUE_DIMS": min(dims, 128), "BLOCK": 64 if is_light else 32 if head_bytes <= 512 else 16}
    return sizes | {"num_warps": warps, "num_stages": 4 if is_light else 1}  # a key lies behind two other loads


def row_tile(rows: int, width: int, *, whole: bool = False) -> tuple[tuple[int, int], dict[str, Any]]:
    """A grid and its tile for a row-wise kernel. With `whole`, one program has all of a row's columns."""
    columns = triton.next_power_of_2(width) if whole else min(triton.next_power_of_2(width), _TILE)
    size = max(_TILE // columns, 1)
    warps = min(max(columns // 512, 8), 16)
    return (triton.cdiv(rows, size), triton.cdiv(width, columns)), {
        "ROWS": size,
        "COLUMNS": columns,
        "num_warps": warps,
    }


def state_tile(rows: int, width: int) -> tuple[int, dict[str, Any]]:
    """For a recurrent layer's state of this shape: how many tiles it has, and their size."""
    size = triton.next_power_of_2(rows)
    columns = min(triton.next_power_of_2(width), max(_STATE_TILE // size, 1))
    return triton.cdiv(width, columns), {"ROWS": size, "COLUMNS": columns, "num_warps": 8}
