"""The operations on one-dimensional arrays that sampling needs: numpy's here, and torch's in `tensors`.

The rest of the package uses only these and what numpy and torch spell alike: operators, indexing, `len`, and the
methods `max`, `min`, `argmax`, `sum`, `cumsum` and `tolist`. Reading a number from a device makes the host wait for it,
so numbers that are needed together come through one `fetch`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from foredraft.core import Array

_WIDEST_VECTOR = 8  # float64 lanes
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)

Operation = TypeVar("Operation", bound=Callable[..., Any])


def on_device(values: Array) -> bool:
    """Whether it is a torch tensor."""
    return hasattr(values, "is_cuda")


def _or_torch(operation: Operation) -> Operation:
    """If the first argument is a tensor, use the function of the same name in `tensors`."""

    @functools.wraps(operation)
    def either(first: Array, *others: Any, **keywords: Any) -> Any:
        if not on_device(first):
            return operation(first, *others, **keywords)
        from foredraft.sampling import tensors  # whoever made the tensor has imported torch

        return getattr(tensors, operation.__name__)(first, *others, **keywords)

    return cast(Operation, either)


@_or_torch
def fetch(*arrays: Array) -> tuple[Array, ...]:
    """Bring short arrays or single numbers, all from one device, to the host in one transfer."""
    return arrays


def to_host(values: Array) -> Array:
    return values.cpu().numpy() if on_device(values) else values


@_or_torch
def beside(other: Array, values: Array) -> Array:
    """Move `values` to the device of `other`, unless they are there already."""
    return values


@_or_torch
def full_beside(other: Array, length: int, value: float) -> Array:
    return np.full(length, value, np.float64)


@_or_torch
def rule_out(scores: Array, which: Array) -> None:
    """Set some scores to minus infinity, in place. `which` is on the host, and holds ids or a mask of the last axis."""
    if which.dtype == bool:
        np.copyto(scores, -np.inf, where=which)
    else:
        scores[which] = -np.inf


@_or_torch
def peak(scores: Array) -> tuple[float, int]:
    """The largest score, or NaN if there is one, and the first index that has it."""
    index = int(scores.argmax())
    return float(scores[index]), index


def integers(values: Iterable[int]) -> Array:
    return np.fromiter(values, np.int64)


def floats(values: Iterable[float]) -> Array:
    return np.fromiter(values, np.float64)


@_or_torch
def to_float64(values: Array) -> Array:
    """A float64 copy, which the caller may change."""
    return values.astype(np.float64)


@_or_torch
def where(condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition, if_true, if_false)


@_or_torch
def true_indices(mask: Array) -> Array:
    return mask.nonzero()[0]


@_or_torch
def descending(values: Array) -> Array:
    return np.sort(values)[::-1]


@_or_torch
def descending_order(values: Array) -> Array:
    """The indices from the largest value to the smallest, with ties in their present order."""
    return np.argsort(-values, kind="stable")


@_or_torch
def kth_largest(values: Array, k: int) -> Array:
    return np.partition(values, len(values) - k)[len(values) - k]


@_or_torch
def count_below(rising: Array, value: Array) -> Array:
    """How many of the sorted values are below `value`. The count stays on their device."""
    return rising.searchsorted(value)


@_or_torch
def take(values: Array, index: Array) -> Array:
    """One element, or the last if `index` is past it."""
    return values[min(index, len(values) - 1)]


@_or_torch
def log(values: Array) -> Array:
    """Float64 logarithms, each with the same bits whatever else the array holds.

    A library may give a short, strided or leftover stretch to a scalar routine that rounds differently from its vector
    one. Working in place on a whole number of vectors leaves no such stretch.
    """
    padded = np.ones(len(values) + -len(values) % _WIDEST_VECTOR)
    padded[: len(values)] = values
    return np.log(padded, out=padded)[: len(values)]


@_or_torch
def softmax_weights(scores: Array, highest: float, temperature: float) -> Array:
    """exp((scores - highest) / temperature), in float32: as precise as the logits, and vectorised on more CPUs."""
    if temperature < _FLOAT32_TINY:
        scores = to_float64(scores)
    with np.errstate(over="ignore", under="ignore"):  # either one means a weight of zero
        exponents = scores - highest
        if temperature != 1:
            exponents /= temperature
        exponents = exponents.astype(np.float32, copy=False)
        return np.exp(exponents, out=exponents)


@_or_torch
def total(values: Array) -> float:
    """The sum, accumulated in float64."""
    return float(values.sum(dtype=np.float64))
