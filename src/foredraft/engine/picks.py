"""Ending a round on an accelerator: picking a token from every row there, and waiting once for all that was drawn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from foredraft.core import NO_TOKEN, ROOT, Accelerator, Array, Draft, revealed
from foredraft.drafters import Drafter
from foredraft.drafters.generation import pick_rule
from foredraft.engine.request import Request


def picks_of(
    accelerator: Accelerator, drafter: Drafter, scored: Sequence[tuple[Request, Draft, Array]]
) -> dict[Request, list[int]]:
    """The target's token after ROOT and after each node, for the requests whose options allow it.

    A coupled pick does not depend on the draft, so the host need not know a row's token to have it picked. The drafts'
    stand-ins become tokens here.
    """
    rows: list[Array] = []
    rules = []
    spans: dict[Request, slice] = {}
    for request, draft, logits in scored:
        if rule := pick_rule(request):
            noise, spans[request] = request.noise.at(len(request.tokens)), slice(len(rows), len(rows) + 1 + len(draft))
            rows.extend(logits[-1 - len(draft) :])
            rules += [(rule, noise.coupling_key(len(draft.path_to(node)))) for node in range(ROOT, len(draft))]
    stand_ins = [first for first, *_ in accelerator.pick(rows, rules, 1)]
    drawn = accelerator.wait()
    drafter.reveal(drawn)
    for _, draft, _ in scored:
        draft.tokens[:] = revealed(draft.tokens, drawn)
    return {request: revealed(stand_ins[span], drawn) for request, span in spans.items()}


def without_twins(draft: Draft, picks: Sequence[int]) -> Draft:
    """A drawn token may turn out to be the one that lookup put beside it. Only the twin that leads further stays."""
    reach = dict.fromkeys(range(ROOT, len(draft)), 0)
    best: dict[int, int] = {}
    for node in reversed(range(len(draft))):
        parent = draft.parents[node]
        if draft.tokens[node] == picks[parent - ROOT] and reach[node] + 1 >= reach[parent]:
            reach[parent], best[parent] = reach[node] + 1, node
    twins = [
        token == picks[parent - ROOT] and best[parent] != node
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True))
    ]
    return replace(draft, tokens=[NO_TOKEN if twin else token for token, twin in zip(draft.tokens, twins, strict=True)])
