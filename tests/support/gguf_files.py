"""Blocks and files in GGUF's format, made with the `gguf` package."""

import gguf
import numpy as np


def random_blocks(dtype, rows, width, seed, size=0.05):
    """Rows of random bytes. Of many random blocks, those are kept whose values are nearest to `size` in magnitude."""
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng, count = np.random.default_rng(seed), rows * width // values
    candidates = rng.integers(0, 256, (min(16 * count, 4096) + 64, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        distances = np.abs(np.log(np.abs(gguf.dequantize(candidates, kind)).mean(axis=1) / size))
    nearest = candidates[np.argsort(distances)[: len(candidates) // 16]]
    return rng.choice(nearest, count).reshape(rows, -1)
