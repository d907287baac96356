"""Every GGUF block type on every instruction set, against the `gguf` package's dequantisation."""

import gguf
import numpy as np
import pytest

from foredraft.backends.codebooks import CODEBOOKS, Codebook, widened
from foredraft.backends.cpu._kernels import Columns, Format, KvPages, Matrix, Program, Runtime, instruction_sets
from foredraft.backends.cpu.formats import BITS, format_of
from foredraft.backends.executor import Batch
from foredraft.checkpoint.dtypes import COMMON_BLOCKS, RARE_BLOCKS
from tests.native.models import assert_same_bits
from tests.support.gguf_files import random_blocks

pytestmark = [
    pytest.mark.parametrize("dtype", [*COMMON_BLOCKS, *RARE_BLOCKS]),
    pytest.mark.parametrize("instruction_set", instruction_sets()),
]


def values_of(blocks, dtype):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[dtype.upper()])


def packed(runtime, blocks, dtype):
    """Filled in pieces that start and end inside panels."""
    codebook, format = CODEBOOKS.get(dtype, Codebook(())), format_of(dtype)
    matrix = Matrix(runtime, format, *values_of(blocks, dtype).shape, codebook.unit, codebook.entries)
    for start in range(0, len(blocks), 11):
        rows = blocks[start : start + 11]
        matrix.fill(start, format, widened(rows, dtype) if format == Format.coded else rows)
    return matrix


def floats(runtime, values):
    matrix = Matrix(runtime, Format.f32, *values.shape)
    matrix.fill(0, Format.f32, np.ascontiguousarray(values, np.float32))
    return matrix


def product(runtime, table, width, rows, head):
    """These rows of `table`, times `head`."""
    pages = KvPages(runtime)
    pages.add_group(0)
    for page in range(2):
        pages.open(page, 0)
    program, count = Program(runtime, pages), len(rows)
    columns = Columns(program.add_buffer(width), 0, width)
    program.embed(table, False, columns)
    program.set_head(columns, head, 0)
    used = [0, 1][: (count + 31) // 32]
    arrays = rows, range(count), range(count), [0, count], range(count), [count], [], [0, 0], [used], [0, len(used)]
    logits = np.empty((count, head.outputs), np.float32)
    program.run(Batch(*(np.array(values, np.int64) for values in arrays)), logits)
    return logits


def test_the_values_are_held_exactly_in_the_stated_memory(instruction_set, dtype):
    runtime, blocks = Runtime(instruction_set, 2), random_blocks(dtype, 64, 512, seed=1)
    matrix = packed(runtime, blocks, dtype)
    read_back = product(runtime, matrix, 512, range(64), floats(runtime, np.eye(512)))
    np.testing.assert_array_equal(read_back, values_of(blocks, dtype))
    assert (
        matrix.bytes == 64 * 512 * BITS[format_of(dtype)] / 8 <= blocks.nbytes * (1.04 if dtype in COMMON_BLOCKS else 3)
    )


@pytest.mark.parametrize("width", [256, 4352])
def test_products_match_and_ignore_the_other_rows(instruction_set, dtype, width):
    runtime, blocks = Runtime(instruction_set, 2), random_blocks(dtype, 45, width, seed=2)
    matrix, weights = packed(runtime, blocks, dtype), values_of(blocks, dtype).astype(np.float64)
    rng = np.random.default_rng(3)
    inputs = rng.integers(-127, 128, (29, width)).astype(np.float64)
    inputs[:, ::32] = 127  # so that they are exact in 8 bits
    inputs *= np.repeat(2.0 ** rng.integers(-3, 4, (29, width // 32)), 32, axis=1)
    table = floats(runtime, inputs)
    together = product(runtime, table, width, range(29), matrix)
    assert (np.abs(together - inputs @ weights.T) <= 2e-6 * (np.abs(inputs) @ np.abs(weights.T))).all()
    for count in range(1, 14):
        assert_same_bits(product(runtime, table, width, range(29 - count, 29), matrix), together[-count:])


def test_no_sum_overflows(instruction_set, dtype):
    """Each output has one byte all through its blocks, so some have the largest code everywhere."""
    runtime = Runtime(instruction_set, 1)
    blocks = np.repeat(np.arange(256, dtype=np.uint8)[:, None], random_blocks(dtype, 1, 256, seed=0).size, axis=1)
    with np.errstate(all="ignore"):
        sizes = np.abs(values_of(blocks, dtype)).max(axis=1)
    blocks = blocks[(sizes < 1e20) & (sizes > 1e-20)]
    weights = values_of(blocks, dtype).astype(np.float64)
    inputs = np.concatenate([np.ones((1, 256)), -np.ones((1, 256)), np.sign(weights[:: len(weights) // 30])])
    found = product(runtime, floats(runtime, inputs), 256, range(len(inputs)), packed(runtime, blocks, dtype))
    assert (np.abs(found - inputs @ weights.T) <= 1e-4 * np.abs(weights).sum(axis=1)).all()
