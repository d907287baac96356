"""The coupled pick of each row: what `LogitsPipeline.shape` and `coupled.pick` do on the host, with the same noise."""

import triton
import triton.language as tl

from foredraft.backends.triton.kernels.common import Block, log1p
from foredraft.core import NO_TOKEN
from foredraft.sampling.noise import FIRST_MULTIPLIER, INCREMENT, SECOND_MULTIPLIER, UNIFORM_BITS

JOB_FIELDS = 6
"""The address of a row of logits, the key of its noise and top-k; then the bits of the temperature, top-p and min-p."""

_JOB_FIELDS, _NO_TOKEN, _UNIFORM_BITS = tl.constexpr(JOB_FIELDS), tl.constexpr(NO_TOKEN), tl.constexpr(UNIFORM_BITS)
_INCREMENT = tl.constexpr(INCREMENT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = tl.constexpr(FIRST_MULTIPLIER), tl.constexpr(SECOND_MULTIPLIER)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _shifted_right(bits: Block, COUNT: tl.constexpr) -> Block:
    return (bits.to(tl.uint64, bitcast=True) >> COUNT).to(tl.int64, bitcast=True)


@triton.jit
def _gumbel(tokens: Block, key: Block) -> Block:
    """In float32, which most GPUs are far quicker at. The large values come from 1 - u, so they lose no precision."""
    bits = tokens.to(tl.int64) * _INCREMENT + key
    bits = (bits ^ _shifted_right(bits, 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ _shifted_right(bits, 27)) * _SECOND_MULTIPLIER
    bits = _shifted_right(bits ^ _shifted_right(bits, 31), 64 - _UNIFORM_BITS)
    is_high = bits >= 2 ** (_UNIFORM_BITS - 1)
    nearer = (tl.where(is_high, bits ^ 2**_UNIFORM_BITS - 1, bits).to(tl.float32) + 0.5) * 0.5**_UNIFORM_BITS
    return -tl.log(-tl.where(is_high, log1p(-nearer), tl.log(nearer)))


@triton.jit
def _scores(row: Block, first: Block, width: Block, BLOCK: tl.constexpr) -> Block:
    columns = first + tl.arange(0, BLOCK)
    return tl.load(row + columns, columns < width, -_INFINITY)


@triton.jit
def _part(row: Block, width: Block, level: Block, top: Block, temperature: Block, BLOCK: tl.constexpr) -> Block:
    """The weight of the scores at or above `level`, the least of them, and the best of the others."""
    weight = tl.zeros((BLOCK,), tl.float32)
    least, best = tl.full((BLOCK,), _INFINITY, tl.float32), tl.full((BLOCK,), -_INFINITY, tl.float32)
    for first in range(0, width, BLOCK):
        scores = _scores(row, first, width, BLOCK)
        is_in = scores >= level
        weight += tl.where(is_in, tl.exp((scores - top) / temperature), 0.0)
        least, best = tl.where(is_in, tl.minimum(least, scores), least), tl.where(is_in, best, tl.maximum(best, scores))
    return tl.sum(weight), tl.min(least), tl.max(best)


@triton.jit
def _cutoff(
    row: Block, width: Block, low: Block, top: Block, temperature: Block, needed: Block, BLOCK: tl.constexpr
) -> Block:
    """The fewest best tokens that weigh `needed`: their least score, and how many of those that have it.

    It bisects between scores that occur, so it soon ends. At an infinite temperature, weight is a count.
    """
    high, above = top, tl.full((), 0, tl.float32)
    while low < high:
        middle = low * 0.5 + high * 0.5
        weight, least, best = _part(row, width, tl.where(middle > low, middle, high), top, temperature, BLOCK)
        is_enough = weight >= needed
        low, high = tl.where(is_enough, least, low), tl.where(is_enough, high, best)
        above = tl.where(is_enough, above, weight)
    return low, tl.maximum(tl.ceil(tl.div_rn(needed - above, tl.exp((low - top) / temperature))), 1.0)


@triton.jit
def _truncation(job: Block, row: Block, width: Block, bottom: Block, top: Block, BLOCK: tl.constexpr) -> Block:
    """Top-k and then top-p keep every score above a floor, and so many of those on it, lowest ids first."""
    top_k, temperature, top_p = tl.load(job + 2).to(tl.float32), _number(job + 3), _number(job + 4)
    floor, ties = bottom, tl.full((), _INFINITY, tl.float32)
    if top_k > 0:
        floor, ties = _cutoff(row, width, bottom, top, ties, top_k, BLOCK)
    if top_p < 1:
        total, _, _ = _part(row, width, floor, top, temperature, BLOCK)
        if top_k > 0:  # less the ties that top-k has dropped
            count, _, _ = _part(row, width, floor, top, tl.full((), _INFINITY, tl.float32), BLOCK)
            total -= tl.maximum(count - top_k, 0.0) * tl.exp((floor - top) / temperature)
        higher, fewer = _cutoff(row, width, floor, top, temperature, top_p * total, BLOCK)
        floor, ties = higher, tl.where(higher == floor, tl.minimum(ties, fewer), fewer)
    return floor, ties


@triton.jit
def _number(place: Block) -> Block:
    return tl.load(place).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["first_result", "count"])
def pick(
    jobs: Block, results: Block, first_result: Block, ids: Block, width: Block, count: Block, BLOCK: tl.constexpr
) -> None:
    """A program writes one row's `count` best tokens, or NO_TOKEN if the row is not sound. `ids` names its columns.

    Each lane keeps only its own best, so the first token is exact, and the others, which are only guesses, nearly so.
    """
    job = jobs + tl.program_id(0) * _JOB_FIELDS
    row, key = tl.load(job).to(tl.pointer_type(tl.float32)), tl.load(job + 1)
    temperature, min_p = _number(job + 3), _number(job + 5)

    tops, bottoms = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.full((BLOCK,), _INFINITY, tl.float32)
    columns = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, width, BLOCK):
        scores = _scores(row, first, width, BLOCK)
        scores = tl.where(scores == scores, scores, _INFINITY)
        columns = tl.where(scores > tops, first + tl.arange(0, BLOCK), columns)
        tops, bottoms = tl.maximum(tops, scores), tl.where(scores > -_INFINITY, tl.minimum(bottoms, scores), bottoms)
    top = tl.max(tops)
    is_sound = tl.abs(top) < _INFINITY

    if is_sound & (temperature > 0):
        floor, ties = _truncation(job, row, width, tl.min(bottoms), top, BLOCK)
        tops = tl.full((BLOCK,), -_INFINITY, tl.float32)
        for first in range(0, width, BLOCK):
            scores, own = _scores(row, first, width, BLOCK), first + tl.arange(0, BLOCK)
            if tl.max(scores) >= floor:
                is_tied, exponents = (scores == floor).to(tl.float32), (scores - top) / temperature
                is_kept = (scores > floor) | ((scores == floor) & (tl.cumsum(is_tied, 0) <= ties))
                is_kept &= (tl.exp(exponents) > 0) & (tl.exp(exponents) >= min_p)
                ties -= tl.sum(is_tied)
                noisy = exponents + _gumbel(own if ids is None else tl.load(ids + own, own < width, 0), key)
                is_better = is_kept & (noisy > tops)
                tops, columns = tl.where(is_better, noisy, tops), tl.where(is_better, own, columns)

    for rank in range(count):
        best = tl.max(tops)
        column = tl.min(tl.where(tops == best, columns, width - 1))
        token = column if ids is None else tl.load(ids + column)
        exists = is_sound & (best > -_INFINITY)
        tl.store(results + first_result + tl.program_id(0) * count + rank, tl.where(exists, token, _NO_TOKEN))
        tops = tl.where(columns == column, -_INFINITY, tops)
