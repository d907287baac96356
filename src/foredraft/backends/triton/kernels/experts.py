"""Choosing experts, listing each expert's rows, and adding up the results. A choice is one row with one expert."""

import triton
import triton.language as tl

from foredraft.backends.triton.kernels.common import Block, Rows, Section, length_of, read, sigmoid, write
from foredraft.backends.triton.kernels.rowwise import tile


@triton.jit
def route(
    scores: Rows,
    experts: Block,
    shares: Block,
    choice_bias: Block,
    factors: Block,
    positions: Section,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes each choice's expert, and its share of the row. Even NaN chooses experts that exist."""
    count = length_of(positions)
    if tl.program_id(0) * ROWS >= count:
        return
    rows, columns, mask = tile(count, EXPERTS, ROWS, COLUMNS)
    ranks = tl.where(columns < EXPERTS, read(scores, rows, columns, mask), float("-inf"))
    if SIGMOID:
        weights = sigmoid(ranks)
        ranks = weights if choice_bias is None else weights + tl.load(choice_bias + columns, columns < EXPERTS, 0.0)
    else:
        weights = tl.exp(ranks - tl.max(ranks, 1)[:, None])
        weights /= tl.sum(weights, 1)[:, None]

    ranks, turns = tl.where(ranks == ranks, ranks, float("-inf")), tl.full((ROWS, COLUMNS), -1, tl.int32)
    for turn in range(CHOSEN):
        is_free = (turns < 0) & (columns < EXPERTS)
        best = tl.max(tl.where(is_free, ranks, float("-inf")), 1)[:, None]
        turns = tl.where(
            columns == tl.min(tl.where(is_free & (ranks == best), columns, EXPERTS), 1)[:, None], turn, turns
        )

    if NORMALIZED:
        weights /= tl.sum(tl.where(turns >= 0, weights, 0.0), 1)[:, None] + (1e-6 if SIGMOID else 0.0)
    weights *= tl.load(factors + columns, columns < EXPERTS, 0.0)
    tl.store(experts + rows * CHOSEN + turns, columns + rows * 0, mask & (turns >= 0))
    tl.store(shares + rows * CHOSEN + turns, weights, mask & (turns >= 0))


@triton.jit
def enlist(
    experts: Block, lists: Section, positions: Section, room: Block, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program lists the choices of one expert, for which it has `room`."""
    expert, count, found = tl.program_id(0), length_of(positions) * CHOSEN, 0
    for first in range(0, count, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        is_own = tl.load(experts + choices, choices < count, -1) == expert
        tl.store(lists.buffer + expert * room + found + tl.cumsum(is_own.to(tl.int32), 0) - 1, choices, is_own)
        found += tl.sum(is_own.to(tl.int32))
    tl.store(lists.entry + 2 * expert, expert * room)
    tl.store(lists.entry + 2 * expert + 1, found)


@triton.jit
def mix(
    results: Rows,
    out: Rows,
    shares: Block,
    positions: Section,
    width: Block,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row adds up its choices' results, its best expert's first."""
    count = length_of(positions)
    rows, columns, mask = tile(count, width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in tl.static_range(CHOSEN):
        choices = rows * CHOSEN + turn
        total += read(results, choices, columns, mask) * tl.load(shares + choices, rows < count, 0.0)
    write(out, rows, columns, total, mask)
