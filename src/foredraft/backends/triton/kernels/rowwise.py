"""Ops on each row alone. A program takes a tile of ROWS by COLUMNS, which the value's width alone decides."""

import triton
import triton.language as tl

from foredraft.backends.triton.kernels.common import (
    Block,
    Rows,
    Section,
    activated,
    length_of,
    read,
    sigmoid,
    start_of,
    write,
)


@triton.jit
def tile(count: Block, width: Block, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """This program's rows, its columns, and which of them exist."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < width)


@triton.jit
def scale(
    x: Rows,
    out: Rows,
    plus: Rows,
    factor: Block,
    steps: Block,
    sources: Block,
    positions: Section,
    width: Block,
    PERIOD: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """x * factor + plus. `steps` are further factors by position, and `sources` say which columns of x to take."""
    count = length_of(positions)
    rows, columns, mask = tile(count, width, ROWS, COLUMNS)
    values = (
        read(x, rows, columns if sources is None else tl.load(sources + columns, columns < width, 0), mask) * factor
    )
    if steps is not None:
        values *= tl.load(steps + tl.minimum(tl.load(start_of(positions) + rows, rows < count, 0) // PERIOD, STEPS - 1))
    if plus is not None:
        values += read(plus, rows, columns, mask)
    write(out, rows, columns, values, mask)


@triton.jit
def activate(
    x: Rows,
    out: Rows,
    gate: Rows,
    clamp: Block,
    positions: Section,
    width: Block,
    ACTIVATION: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """activation(x) * gate, or with a `clamp` of (slope, limit), gpt-oss's activation."""
    rows, columns, mask = tile(length_of(positions), width, ROWS, COLUMNS)
    values = read(x, rows, columns * 0 if ONE_COLUMN else columns, mask)
    if clamp is not None:
        slope, limit = clamp
        values, up = tl.where(values > limit, limit, values), read(gate, rows, columns, mask)
        values = values * sigmoid(slope * values) * (tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1)
    else:
        values = activated(values, ACTIVATION)
        if gate is not None:
            values *= read(gate, rows, columns, mask)
    write(out, rows, columns, values, mask)


@triton.jit
def normalize(
    x: Rows,
    out: Rows,
    plus: Rows,
    summed: Rows,
    factor: Block,
    gain: Block,
    bias: Block,
    epsilon: Block,
    positions: Section,
    RUNS: tl.constexpr,
    SIZE: tl.constexpr,
    GAINS: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row has RUNS runs of SIZE columns, and each run is a row of the tile. The gain repeats after GAINS columns.

    With `plus`, it is the norm of x * factor + plus, which goes to `summed` on the way.
    """
    count = length_of(positions) * RUNS
    if tl.program_id(0) * ROWS >= count:
        return
    runs, within, mask = tile(count, SIZE, ROWS, COLUMNS)
    rows, columns = runs // RUNS, runs % RUNS * SIZE + within
    values = read(x, rows, columns, mask)
    if plus is not None:
        values = values * factor + read(plus, rows, columns, mask)
        write(summed, rows, columns, values, mask)
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
    entries = within + columns * 0 if GAINS == SIZE else columns % GAINS
    if gain is not None:
        values *= tl.load(gain + entries, mask, 0.0)
    if bias is not None:
        values += tl.load(bias + entries, mask, 0.0)
    write(out, rows, columns, values, mask)
