"""A batch's recurrent steps as the kernels read them: with addresses, and without needless loads and stores."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from foredraft.backends.executor import NO_PAGE, Batch, Integers

NOWHERE = 0
"""No record; as a source, the state before any row; as a target, a state that no later step loads."""
AT_HAND = 1
"""As a source, the state that the last step left in registers."""


def addressed_steps(batch: Batch, addresses: Integers, scratch: Callable[[], int]) -> list[int]:
    """`scratch` gives the address of new memory for one state, which lasts for the pass. Steps hold it negated."""
    steps = batch.steps.tolist()
    resolved: list[int] = []
    for first, stop in pairwise(batch.step_starts.tolist()):
        backwards: list[int] = []
        levels: dict[int, int] = {}
        loaded_later: set[int] = set()

        def address(place: int, levels: dict[int, int] = levels) -> int:
            if place < NO_PAGE and place not in levels:
                levels[place] = -scratch()
            return levels[place] if place < NO_PAGE else int(addresses[place])

        for index in reversed(range(first, stop)):
            row, record, source, target = steps[index]
            is_kept, is_at_hand = target >= 0 or target in loaded_later, index > first and steps[index - 1][3] == source
            loaded_later.discard(target)
            if not is_at_hand:
                loaded_later.add(source)
            backwards += address(target) if is_kept else NOWHERE, AT_HAND if is_at_hand else address(source)
            backwards += address(record), row
        resolved += reversed(backwards)
    return resolved
