"""Recurrent layers. A program follows one sequence's steps, and keeps its piece of the state in registers between them.

A step is a row, the address of that row's record, and where the state comes from and goes: see `steps.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from foredraft.backends.triton.kernels.common import (
    Block,
    Rows,
    Section,
    activated,
    length_of,
    log1p,
    only_if,
    pointer_to,
    read,
    sigmoid,
    start_of,
    write,
)
from foredraft.backends.triton.steps import AT_HAND, NOWHERE

_AT_HAND, _NOWHERE = tl.constexpr(AT_HAND), tl.constexpr(NOWHERE)


class Walk(NamedTuple):
    steps: Section
    starts: Section
    state_offset: Block
    record_offset: Block
    """Of this layer, in a state page and in a row page."""


@triton.jit
def _bounds(walk: Walk, sequence: Block) -> Block:
    start = start_of(walk.starts) + sequence
    return tl.load(start).to(tl.int32), tl.load(start + 1).to(tl.int32)


@triton.jit
def _place(walk: Walk, address: Block) -> Block:
    """Scratch memory has a negative address, and serves every layer in turn."""
    return pointer_to(tl.abs(address), tl.float32) + tl.where(address < 0, 0, walk.state_offset)


@triton.jit
def _state_before(walk: Walk, step: Block, state: Block, cells: Block, mask: Block) -> Block:
    source = tl.load(step + 2)
    if source != _AT_HAND:
        tl.debug_barrier()  # another thread may have stored these cells
        state = tl.load(_place(walk, source) + cells, only_if(source != _NOWHERE, mask), 0.0)
    return state


@triton.jit
def _keep_state(walk: Walk, step: Block, state: Block, cells: Block, mask: Block) -> None:
    target = tl.load(step + 3)
    if target != _NOWHERE:
        tl.debug_barrier()  # another thread may have yet to load these cells
        tl.store(_place(walk, target) + cells, state, mask)


@triton.jit
def _given(x: Rows, walk: Walk, step: Block, offset: Block, columns: Block, mask: Block) -> Block:
    """A new row's inputs, which go into its record if it has one, or an earlier row's from its record."""
    row, record = tl.load(step), tl.load(step + 1)
    saved = pointer_to(record, tl.float32) + walk.record_offset + offset + columns
    is_new = only_if(row >= 0, mask)
    values = tl.where(is_new, read(x, row, columns, is_new), tl.load(saved, only_if(row < 0, mask), 0.0))
    tl.store(saved, values, only_if(record != _NOWHERE, is_new))
    return values


@triton.jit
def convolve(
    x: Rows,
    out: Rows,
    taps: Block,
    bias: Block,
    walk: Walk,
    width: Block,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (sequences, tiles of columns). The state is the TAPS - 1 inputs before a row, oldest first."""
    ages, columns = tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells, is_cell = ages * width + columns, (ages < TAPS - 1) & (columns < width)
    weights = tl.load(taps + columns * TAPS + ages, (ages < TAPS) & (columns < width), 0.0)
    for sequence in range(tl.program_id(0), length_of(walk.starts) - 1, tl.num_programs(0)):
        window = tl.zeros((ROWS, COLUMNS), tl.float32)
        first, stop = _bounds(walk, sequence)
        for index in range(first, stop):
            step = start_of(walk.steps) + 4 * index
            window = _state_before(walk, step, window, cells, is_cell)
            window = tl.where(ages >= TAPS - 1, _given(x, walk, step, 0, columns, columns < width), window)
            values = tl.sum(window * weights, 0)[None, :]
            if bias is not None:
                values += tl.load(bias + columns, columns < width, 0.0)
            row = tl.load(step)
            write(out, row, columns, activated(values, ACTIVATION), only_if(row >= 0, columns < width))
            window = tl.gather(window, tl.minimum(ages + 1, ROWS - 1) + columns * 0, 0)
            _keep_state(walk, step, window, cells, is_cell)


@triton.jit
def recur(
    queries: Rows,
    keys: Rows,
    values: Rows,
    times: Rows,
    strengths: Rows,
    out: Rows,
    log_rates: Block,
    time_bias: Block,
    skips: Block,
    walk: Walk,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (sequences, tiles of the values' columns). A record holds the five inputs end to end."""
    key_dims, first_column = tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    value_columns = first_column + tl.arange(0, COLUMNS)[None, :]
    heads = (first_column + tl.zeros((1, 1), tl.int32) if VALUE_DIM % COLUMNS == 0 else value_columns) // VALUE_DIM
    is_head, is_value = heads < HEADS, value_columns < HEADS * VALUE_DIM
    is_key, cells = is_head & (key_dims < KEY_DIM), key_dims * (HEADS * VALUE_DIM) + value_columns
    key_columns = (heads % KEY_HEADS if TILED else heads // (HEADS // KEY_HEADS)) * KEY_DIM + key_dims
    values_at: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    times_at: tl.constexpr = values_at + HEADS * VALUE_DIM
    rates, time_biases = tl.exp(tl.load(log_rates + heads, is_head, 0.0)), tl.load(time_bias + heads, is_head, 0.0)

    for sequence in range(tl.program_id(0), length_of(walk.starts) - 1, tl.num_programs(0)):
        state = tl.zeros((ROWS, COLUMNS), tl.float32)
        first, stop = _bounds(walk, sequence)
        for index in range(first, stop):
            step = start_of(walk.steps) + 4 * index
            query = _given(queries, walk, step, 0, key_columns, is_key)
            key = _given(keys, walk, step, KEY_HEADS * KEY_DIM, key_columns, is_key)
            value = _given(values, walk, step, values_at, value_columns, is_value)
            time = _given(times, walk, step, times_at, heads, is_head) + time_biases
            time = tl.where(time > 20, time, log1p(tl.exp(time)))

            state = _state_before(walk, step, state, cells, is_key & is_value) * tl.exp(-rates * time)
            if strengths is None:
                state += key * (value * time)
            else:
                strength = sigmoid(_given(strengths, walk, step, times_at + HEADS, heads, is_head))
                state += key * ((value - tl.sum(state * key, 0)[None, :]) * strength)
            _keep_state(walk, step, state, cells, is_key & is_value)

            result = tl.sum(state * query, 0)[None, :]
            if skips is not None:
                result += tl.load(skips + heads, is_head, 0.0) * value
            row = tl.load(step)
            write(out, row, value_columns, result, only_if(row >= 0, is_value))
