"""The few best of a row of scores on a device, brought to the host in one transfer.

Most ways of sampling look no further than these, so the row itself stays where it is and the host waits only once.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from foredraft.core import Array
from foredraft.sampling import arrays, selection

_SPARE = 256
"""Extra scores to fetch, as room for ties, which 16-bit logits are full of, and for top-p."""
LONGEST = 1024


@dataclass(frozen=True)
class Shortlist:
    """Every score above `floor`, by rising id. Equals are all in or all out, so ties still go to the lower id."""

    ids: Array
    scores: Array
    floor: float
    highest: float
    total: float
    """The weight of the whole row, where the highest score has a weight of one."""


def shortlist(scores: Array, needed: int, temperature: float = 1.0) -> Shortlist:
    from foredraft.sampling import tensors  # whoever made the tensor has imported torch

    total = arrays.to_float64(arrays.softmax_weights(scores, scores.max(), temperature)).sum()
    values, ids, total = arrays.fetch(*tensors.leaders(scores, min(needed + _SPARE, len(scores))), total)
    highest, floor = selection.highest(values), float(values.min())
    order = np.argsort(ids)
    order = order[values[order] > floor]
    return Shortlist(ids[order], values[order], floor, highest, float(total))
