"""MXFP4 as gpt-oss publishes it in safetensors: `X_blocks` holds four-bit codes, and `X_scales` their exponents."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_VALUES, CODE_BYTES = 32, 16


def as_gguf_blocks(codes: NDArray[Any], scales: NDArray[Any]) -> NDArray[np.uint8]:
    """Rows of GGUF's blocks, with the same values. A byte here has codes 2i and 2i + 1, and there i and i + 16."""
    halves = codes.reshape(*scales.shape, 2, CODE_BYTES // 2)
    first, second = halves[..., 0, :], halves[..., 1, :]
    blocks = np.empty((*scales.shape, 1 + CODE_BYTES), np.uint8)
    blocks[..., 0] = scales
    blocks[..., 1::2] = first & 0x0F | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return blocks.reshape(len(scales), -1)
