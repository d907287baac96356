"""Rope, storing keys and values in their pages, and attention over a text and its tree.

Attention walks a row's keys by position, wherever their slots are. Positions fall into blocks, and blocks into spans,
both counted from zero. A span's result is folded into those of the spans before it, in order. Whether one program folds
them all, or each has its own and `merge` folds them, the operations are the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foredraft.backends.executor import PAGE_SLOTS
from foredraft.backends.triton.kernels.common import (
    Block,
    Rows,
    Section,
    dot,
    length_of,
    only_if,
    pointer_to,
    read,
    start_of,
    write,
)
from foredraft.backends.triton.kernels.rowwise import tile
from foredraft.backends.triton.sights import ITEM_FIELDS, QUERIES, ROW_FIELDS, SPAN

_PAGE_SLOTS, _QUERIES, _SPAN = tl.constexpr(PAGE_SLOTS), tl.constexpr(QUERIES), tl.constexpr(SPAN)
_ITEM_FIELDS, _ROW_FIELDS = tl.constexpr(ITEM_FIELDS), tl.constexpr(ROW_FIELDS)
_NO_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Turn(NamedTuple):
    frequencies: Block
    scale: Block
    pairs: tl.constexpr


class Cache(NamedTuple):
    """Where one layer's keys, and after them its values, lie in each slot of a page."""

    addresses: Section
    """For storing, of each row's slot. For attending, of the pages."""
    offset: Block
    slot_size: Block
    heads: tl.constexpr
    dtype: tl.constexpr


class Partials(NamedTuple):
    """For each part of a row and each query head: the weighted values, and the top score with the total weight."""

    mixed: Block
    weights: Block


@triton.jit
def _turned(x: Rows, turn: Turn, positions: Section, rows: Block, start: Block, dims: Block, mask: Block) -> Block:
    values = read(x, rows, start + dims, mask)
    if turn is not None:
        turns, is_first = dims < 2 * turn.pairs, dims < turn.pairs
        partners = read(x, rows, start + tl.where(is_first, dims + turn.pairs, dims - turn.pairs), mask & turns)
        at = tl.load(start_of(positions) + rows, rows < length_of(positions), 0).to(tl.float32)
        angles = at * tl.load(turn.frequencies + dims % turn.pairs)
        cos, sin = tl.cos(angles) * turn.scale, tl.sin(angles) * turn.scale
        values = tl.where(turns, values * cos + tl.where(is_first, -partners, partners) * sin, values)
    return values


@triton.jit
def turn_and_store(
    x: Rows,
    out: Rows,
    keys: Rows,
    values: Rows,
    cache: Cache,
    turn: Turn,
    positions: Section,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rotates the HEADS heads of x into `out`, and stores the rotated keys with the values. Either may be left out.

    Each head is a row of the tile. The grid's third axis picks one of the two jobs.
    """
    if x is not None:
        count = tl.where(tl.program_id(2) == 0, length_of(positions) * HEADS, 0)
        if tl.program_id(0) * ROWS < count:
            heads, dims, mask = tile(count, HEAD_DIM, ROWS, COLUMNS)
            rows, start = heads // HEADS, heads % HEADS * HEAD_DIM
            write(out, rows, start + dims, _turned(x, turn, positions, rows, start, dims, mask), mask)
    if cache is not None:
        count = tl.where(tl.program_id(2) == tl.num_programs(2) - 1, length_of(positions) * cache.heads, 0)
        if tl.program_id(0) * ROWS < count:
            heads, dims, mask = tile(count, HEAD_DIM, ROWS, COLUMNS)
            rows, start = heads // cache.heads, heads % cache.heads * HEAD_DIM
            slots = pointer_to(tl.load(start_of(cache.addresses) + rows, heads < count, 0), cache.dtype)
            places = slots + cache.offset + start + dims
            tl.store(places, _turned(keys, turn, positions, rows, start, dims, mask), mask)
            tl.store(places + cache.heads * HEAD_DIM, read(values, rows, start + dims, mask), mask)


@triton.jit
def _fold(top: Block, mass: Block, mixed: Block, next_top: Block, next_mass: Block, next_mixed: Block) -> Block:
    """Folding in a span that the row does not see, or folding into none, changes no bit."""
    both = tl.maximum(top, next_top)
    earlier, later = tl.exp2(top - both), tl.exp2(next_top - both)
    return both, mass * earlier + next_mass * later, mixed * earlier[:, None] + next_mixed * later[:, None]


@triton.jit
def attend(
    queries: Rows,
    partials: Partials,
    cache: Cache,
    items: Section,
    sights: Section,
    branches: Section,
    scale: Block,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A fixed number of programs share out the tasks: each item, for each key head and each run of VALUE_DIMS.

    An item's queries are the GROUP heads of each of its rows. `sights.py` describes the items and the sights.
    """
    runs: tl.constexpr = (HEAD_DIM + VALUE_DIMS - 1) // VALUE_DIMS
    tasks = length_of(items) // _ITEM_FIELDS * cache.heads * runs
    for each in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):  # registers are scarce
        task = tl.cast(each, tl.int32)
        item = start_of(items) + task // (cache.heads * runs) * _ITEM_FIELDS
        key_head, run = task // runs % cache.heads, task % runs
        first_row, row_count, part = tl.load(item).to(tl.int32), tl.load(item + 1), tl.load(item + 2)
        first, stop, straight = tl.load(item + 3).to(tl.int32), tl.load(item + 4).to(tl.int32), tl.load(item + 5)
        pages, branch = start_of(cache.addresses) + tl.load(item + 6), start_of(branches) + tl.load(item + 7)

        members, dims, value_dims = (
            tl.arange(0, _QUERIES),
            tl.arange(0, DIMS),
            run * VALUE_DIMS + tl.arange(0, VALUE_DIMS),
        )
        rows, heads = first_row + members // GROUP, key_head * GROUP + members % GROUP
        present = members < row_count * GROUP
        sight = start_of(sights) + rows * _ROW_FIELDS
        own_first, own_stop = tl.load(sight, present, 0).to(tl.int32), tl.load(sight + 1, present, 0).to(tl.int32)
        is_dim, is_value_dim = (dims < HEAD_DIM)[None, :], (value_dims < HEAD_DIM)[None, :]
        columns = heads[:, None] * HEAD_DIM + dims[None, :]
        asked = read(queries, rows[:, None], columns, present[:, None] & is_dim, cache.dtype)

        top, mass = tl.full((_QUERIES,), _NO_SCORE, tl.float32), tl.zeros((_QUERIES,), tl.float32)
        place, first_span = (
            (tl.load(sight + 2, present, 0) + part) * (cache.heads * GROUP) + heads,
            first // _SPAN * _SPAN,
        )
        for span in tl.range(first_span, tl.maximum(stop, first_span + 1), _SPAN, disable_licm=True):
            span_top, span_mass = tl.full((_QUERIES,), _NO_SCORE, tl.float32), tl.zeros((_QUERIES,), tl.float32)
            span_mixed = tl.zeros((_QUERIES, VALUE_DIMS), tl.float32)
            for block in range(tl.maximum(first // BLOCK * BLOCK, span), tl.minimum(stop, span + _SPAN), BLOCK):
                at = block + tl.arange(0, BLOCK)
                needed = (at >= first) & (at < stop)
                slots = tl.where(at < straight, at, tl.load(branch + (at - straight), needed & (at >= straight), 0))
                page = pointer_to(tl.load(pages + slots // _PAGE_SLOTS, needed, 0), cache.dtype)
                head = (page + slots % _PAGE_SLOTS * cache.slot_size + cache.offset + key_head * HEAD_DIM)[:, None]
                keys = tl.load(head + dims[None, :], needed[:, None] & is_dim, 0.0)
                values = tl.load(
                    head + cache.heads * HEAD_DIM + value_dims[None, :], needed[:, None] & is_value_dim, 0.0
                )

                seen = (at[None, :] >= own_first[:, None]) & (at[None, :] < own_stop[:, None])
                scores = dot(asked, tl.trans(keys)) * (scale * _LOG2_E)
                scores = tl.where(seen, scores, _NO_SCORE)
                block_top = tl.maximum(span_top, tl.max(scores, 1))
                weights, fade = tl.where(seen, tl.exp2(scores - block_top[:, None]), 0.0), tl.exp2(span_top - block_top)
                span_top, span_mass = block_top, span_mass * fade + tl.sum(weights, 1)
                span_mixed = dot(weights.to(cache.dtype), values, span_mixed * fade[:, None])

            # The earlier spans' result waits in memory, as registers cannot hold both.
            results, is_result = (
                partials.mixed + place[:, None] * HEAD_DIM + value_dims[None, :],
                present[:, None] & is_value_dim,
            )
            tl.debug_barrier()
            mixed = tl.load(results, only_if(first_span < span, is_result), 0.0)
            top, mass, mixed = _fold(top, mass, mixed, span_top, span_mass, span_mixed)
            tl.store(results, mixed, is_result)
        tl.store(partials.weights + 2 * place, top, only_if(run == 0, present))
        tl.store(partials.weights + 2 * place + 1, mass, only_if(run == 0, present))


@triton.jit
def merge(
    partials: Partials,
    out: Rows,
    sinks: Block,
    sights: Section,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Folds each head's parts, and divides by their total weight. Each head is a row of the tile."""
    count, units = length_of(sights) // _ROW_FIELDS * HEADS, tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if tl.program_id(0) * ROWS >= count:
        return
    rows, heads, dims = units // HEADS, units % HEADS, tl.arange(0, COLUMNS)[None, :]
    sight = start_of(sights) + rows * _ROW_FIELDS
    first_part, parts = tl.load(sight + 2, units < count, 0), tl.load(sight + 3, units < count, 0).to(tl.int32)

    top, mass = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in tl.range(tl.max(parts), loop_unroll_factor=4):
        place, exists = (first_part + part) * HEADS + heads, part < parts
        part_top = tl.load(partials.weights + 2 * place, exists, _NO_SCORE)
        part_mass = tl.load(partials.weights + 2 * place + 1, exists, 0.0)
        part_mixed = tl.load(
            partials.mixed + place[:, None] * HEAD_DIM + dims, exists[:, None] & (dims < HEAD_DIM), 0.0
        )
        top, mass, mixed = _fold(top, mass, mixed, part_top, part_mass, part_mixed)
    if sinks is not None:
        sink = tl.load(sinks + heads) * _LOG2_E
        top, mass, mixed = _fold(top, mass, mixed, sink, tl.full((ROWS,), 1, tl.float32), tl.zeros_like(mixed))
    mixed = tl.where(mass[:, None] == 0, 0.0, mixed / mass[:, None])
    write(out, rows[:, None], heads[:, None] * HEAD_DIM + dims, mixed, (units < count)[:, None] & (dims < HEAD_DIM))
