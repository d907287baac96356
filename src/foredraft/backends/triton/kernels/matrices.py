"""Products with a weight matrix, and looking up its rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from foredraft.backends.triton.kernels.common import (
    Block,
    Rows,
    Section,
    dot,
    length_of,
    read,
    sigmoid,
    start_of,
    write,
)
from foredraft.core import SHORTLIST_RUN

_RUN = tl.constexpr(SHORTLIST_RUN)


class Planes(NamedTuple):
    """A matrix. Every plane is shaped (group of inputs, output, ...), so that a tile of it is one run of memory.

    Floats are all in `low`. Otherwise a weight is scale * subscale * (code - zero) - minimum * subminimum, where a code
    has its bits in `low` and `high`, and may stand for an entry of the `codebook`. Planes that a format lacks are None.
    """

    low: Block
    high: Block
    scales: Block
    subscales: Block
    minimums: Block
    subminimums: Block
    codebook: Block
    unit: Block
    """A further factor of the scales."""
    outputs: Block
    """Of all its experts together."""
    low_bits: tl.constexpr
    """Zero for floats."""
    high_bits: tl.constexpr
    zero: tl.constexpr
    group: tl.constexpr
    """The inputs that share a subscale."""
    groups_a_scale: tl.constexpr
    groups_a_step: tl.constexpr


@triton.jit
def _fields(plane: Block, lines: Block, BITS: tl.constexpr, GROUP: tl.constexpr) -> Block:
    """The GROUP bit fields of each line, lowest bits first."""
    size: tl.constexpr = GROUP * BITS // 8
    packed = tl.load(plane + lines[:, None] * size + tl.arange(0, size)[None, :]).to(tl.int32)
    fields = packed[:, :, None] >> (tl.arange(0, 8 // BITS) * BITS)[None, None, :] & 2**BITS - 1
    return tl.reshape(fields, (lines.shape[0], GROUP))


@triton.jit
def _codes(weights: Planes, group: Block, outputs: Block) -> Block:
    """One group of each output's weights, before their scales. Every 16-bit float holds these codes exactly."""
    lines = group.to(tl.int64) * weights.outputs + outputs
    if weights.low_bits == 0:
        codes = tl.load(weights.low + lines[:, None] * weights.group + tl.arange(0, weights.group)[None, :])
    else:
        codes = _fields(weights.low, lines, weights.low_bits, weights.group)
        if weights.high is not None:
            codes |= _fields(weights.high, lines, weights.high_bits, weights.group) << weights.low_bits
        codes = codes - weights.zero if weights.codebook is None else tl.load(weights.codebook + codes)
    return codes


@triton.jit
def _factors(weights: Planes, wide: Block, narrow: Block, group: Block, outputs: Block) -> Block:
    """Each output's scale or minimum for one group. Float32 holds the product of its two levels exactly."""
    factors = tl.load(wide + (group // weights.groups_a_scale).to(tl.int64) * weights.outputs + outputs)
    if factors.dtype == tl.uint8:  # a bare exponent
        factors = tl.maximum(factors.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    factors = factors.to(tl.float32) * weights.unit
    if narrow is not None:
        factors *= tl.load(narrow + group.to(tl.int64) * weights.outputs + outputs).to(tl.float32)
    return factors


@triton.jit
def _add_group(total: Block, weights: Planes, group: Block, outputs: Block, x: Block) -> Block:
    """Quantised weights are never rounded to the type of x: their scales apply to each group's sum, in float32."""
    codes = _codes(weights, group, outputs).to(x.dtype)
    if weights.low_bits == 0:
        total = dot(codes, x, total)
    else:
        scales = _factors(weights, weights.scales, weights.subscales, group, outputs)
        total = tl.fma(dot(codes, x), scales[:, None], total)
        if weights.minimums is not None:
            minimums = _factors(weights, weights.minimums, weights.subminimums, group, outputs)
            sums = dot(tl.full(codes.shape, 1, x.dtype), x)  # tl.sum's order follows the tile
            total = tl.fma(sums, -minimums[:, None], total)
    return total


@triton.jit
def _partial_product(
    x: Rows,
    rows: Block,
    present: Block,
    weights: Planes,
    outputs: Block,
    bias: Block,
    inputs: Block,
    split: Block,
    SPLITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Block:
    """Over one split of the inputs. With the weights on the left, any number of rows takes the same instruction."""
    total = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + outputs), 0.0)[:, None]
    steps = tl.cdiv(inputs, weights.group * weights.groups_a_step)
    share = tl.cdiv(steps, SPLITS)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        for each in tl.static_range(weights.groups_a_step):
            group = tl.cast(step * weights.groups_a_step + each, tl.int32)
            columns = group * weights.group + tl.arange(0, weights.group)[:, None]
            given = read(x, rows[None, :], columns, present[None, :] & (columns < inputs), DTYPE)
            total = _add_group(total, weights, group, outputs, given)
    return total


@triton.jit
def multiply(
    x: Rows,
    out: Rows,
    weights: Planes,
    bias: Block,
    selection: Section,
    shortlist: Section,
    inputs: Block,
    outputs: Block,
    cap: Block,
    SELECTS: tl.constexpr,
    SHARING: tl.constexpr,
    SPLITS: tl.constexpr,
    ADDS_SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, tiles of outputs, splits or experts). SELECTS says what the `selection` holds:

    - "count": only its length matters, which is the number of rows.
    - "sources": the row of x for each row of the result.
    - "experts": one list for each expert, of the rows of the result. SHARING neighbours among those read one row of x.

    The splits' sums are added in order, here if ADDS_SPLITS and otherwise by whoever reads them, so the bits agree.
    """
    lane, first_output = tl.program_id(2), tl.program_id(1) * OUTPUTS
    expert, split = (lane, lane * 0) if SELECTS == "experts" else (lane * 0, lane)
    count = tl.load(selection.entry + 2 * expert + 1).to(tl.int32)
    listed = selection.buffer + tl.load(selection.entry + 2 * expert)

    columns = first_output + tl.arange(0, OUTPUTS)
    if shortlist is not None:
        runs = length_of(shortlist)
        run = tl.load(start_of(shortlist) + columns // _RUN, columns // _RUN < runs, outputs).to(tl.int32)
        columns = tl.where(runs > 0, run * _RUN + columns % _RUN, columns)
        count = tl.where((runs > 0) & (first_output >= runs * _RUN), 0, count)
    lines = expert * outputs + tl.minimum(columns, outputs - 1)

    for first_row in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, disable_licm=True):
        targets = first_row + tl.arange(0, ROWS)
        present, sources = targets < count, targets
        if SELECTS != "count":
            sources = tl.load(listed + targets, present, 0).to(tl.int32)
        if SELECTS == "experts":
            targets, sources = sources, sources // SHARING

        if ADDS_SPLITS:
            total = tl.zeros((OUTPUTS, ROWS), tl.float32)
            for each in tl.range(SPLITS, disable_licm=True):  # registers are scarce
                total += _partial_product(x, sources, present, weights, lines, bias, inputs, each, SPLITS, DTYPE)
        else:
            total = _partial_product(x, sources, present, weights, lines, bias, inputs, split, SPLITS, DTYPE)
        if cap is not None:
            total = cap * (2 * sigmoid(2 * total / cap) - 1)
        places = split * out.part_stride + columns[:, None]
        write(out, targets.to(tl.int64)[None, :], places, total, present[None, :] & (columns < outputs)[:, None])


@triton.jit
def look_up(
    out: Rows, table: Planes, entries: Section, drawn: Block, width: Block, ROWS: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """The grid is (tiles of rows, runs of GROUPS groups). An entry below -1 stands for a token in `drawn`."""
    count, rows = length_of(entries), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if tl.program_id(0) * ROWS >= count:
        return
    given = tl.load(start_of(entries) + rows, rows < count, 0)
    given = tl.where(given < -1, tl.load(drawn + (-2 - given), given < -1, 0), given)
    lines = tl.minimum(tl.maximum(given, 0), table.outputs - 1)
    for each in range(
        tl.program_id(1) * GROUPS, tl.minimum(tl.program_id(1) * GROUPS + GROUPS, tl.cdiv(width, table.group))
    ):
        group = tl.cast(each, tl.int32)
        values = _codes(table, group, lines).to(tl.float32)
        if table.low_bits != 0:
            values *= _factors(table, table.scales, table.subscales, group, lines)[:, None]
        if table.minimums is not None:
            values -= _factors(table, table.minimums, table.subminimums, group, lines)[:, None]
        columns = group * table.group + tl.arange(0, table.group)[None, :]
        write(out, rows[:, None], columns, values, (rows < count)[:, None] & (columns < width))
