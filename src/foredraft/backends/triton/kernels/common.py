"""What kernels are given, and the small functions that they share."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor
"""Inside a kernel, a number, a pointer or a block of either. Its launch gives a number or a tensor."""

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Rows(NamedTuple):
    """A value of the graph. A product that was split over its inputs leaves several parts, which readers add up."""

    data: Block
    stride: Block
    part_stride: Block
    """Zero if this bucket's product has added them already. Readers then run the same code in every bucket."""
    parts: tl.constexpr


class Section(NamedTuple):
    """A list of integers whose place and length change from pass to pass."""

    buffer: Block
    entry: Block
    """Its offset in the buffer, and then its length."""


@triton.jit
def start_of(section: Section) -> Block:
    return section.buffer + tl.load(section.entry)


@triton.jit
def length_of(section: Section) -> Block:
    return tl.load(section.entry + 1).to(tl.int32)


@triton.jit
def only_if(condition: Block, mask: Block) -> Block:
    """For a single condition, where the interpreter's `&` would give integers."""
    return tl.where(condition, mask, False)


@triton.jit
def read(x: Rows, rows: Block, columns: Block, mask: Block, DTYPE: tl.constexpr = tl.float32) -> Block:
    at = x.data + rows * x.stride + columns
    total = tl.load(at, mask, 0.0)
    for part in tl.static_range(1, x.parts):
        total += tl.load(at + part * x.part_stride, only_if(x.part_stride != 0, mask), 0.0)
    return total.to(DTYPE)


@triton.jit
def write(out: Rows, rows: Block, columns: Block, values: Block, mask: Block) -> None:
    tl.store(out.data + rows * out.stride + columns, values, mask)


@triton.jit
def pointer_to(address: Block, DTYPE: tl.constexpr) -> Block:
    """For the address of a page or a slot, which is aligned for the widest loads."""
    pointer = address.to(tl.pointer_type(DTYPE))
    return tl.multiple_of(pointer, [16, 16]) if len(address.shape) == 2 else tl.multiple_of(pointer, 16)


@triton.jit
def dot(a: Block, b: Block, total: Block = None) -> Block:
    """The interpreter's order of summation depends on a row's place in the tile, which float64 keeps from showing."""
    if _INTERPRETED:
        product = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        result = product if total is None else total + product
    else:
        result = tl.dot(a, b, total, input_precision="ieee")
    return result


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def log1p(x: Block) -> Block:
    """Accurate for a small x, since the ratio cancels the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def activated(x: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == "silu":
        x = x * sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu_erf":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    return x
