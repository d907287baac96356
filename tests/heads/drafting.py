"""Attaching a head to its target on any executor, and drafting with it."""

from dataclasses import dataclass
from itertools import pairwise

from foredraft.backends import Deployment
from foredraft.backends.cpu import CpuBackend
from foredraft.backends.reference import executor as reference
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.heads import JoinedWeights, head_kind
from foredraft.core import ROOT, Feed
from foredraft.drafters import TargetState
from foredraft.drafters.source import Question
from foredraft.loading.heads import AttachedHead, vocabulary_of
from foredraft.models.heads import Target, head_for
from tests.heads.cases import DEPTH, LENGTHS, TEXT


@dataclass(eq=False)
class Text:
    tokens: list
    cache: object


def attached(target_folder, head_path, executor="kernels"):
    target, own = open_checkpoint(target_folder), open_checkpoint(head_path)
    with target.weights() as targets, own.weights() as heads:
        weights = JoinedWeights(targets, heads)
        head = head_for(head_kind(own.config), own.config, Target(target.config), weights)
        if executor == "reference":
            grafted, step = reference.attach(head, weights, own.config)
        elif executor == "triton":
            from foredraft.backends.triton import TritonBackend

            backend = TritonBackend()
            grafted, step = backend.attach(backend.load(target), head, weights, own.config)
        else:
            backend = CpuBackend(threads=1)
            grafted, step = backend.attach(backend.load(target), head, weights, own.config, "original")
        running = Deployment(grafted, "native", "cpu", executor, 1, lambda: None)
        found = AttachedHead(running, step, head, vocabulary_of(head, weights, own.name))
    return grafted, found.source(TargetState(grafted))


def drafts(target, source, rounds=None):
    """The text grows as if by rounds: each scores a wrong branch first, and a wrong guess after the right ones."""
    text, found = Text(TEXT[: LENGTHS[0]], target.new_cache()), []
    for start, stop in [(0, 20), (20, LENGTHS[0] - 1)]:
        target.forward([Feed(text.cache, TEXT[start:stop], want=[stop - start - 1] * bool(start))])
    source.open(text)
    for length, following in list(pairwise([*LENGTHS, len(TEXT)]))[:rounds]:
        text.tokens, branch = TEXT[:length], ()
        for _ in range(DEPTH):
            decoy = (*branch[:-1], 299) if branch else (299, 298)
            branch += (int(source.logits([Question(text, [decoy, branch], 1)])[0][branch].argmax()),)
        found.append(list(branch))
        source.end_drafting(text)
        right = TEXT[length : following - 1]
        parents = [ROOT, 0, ROOT, *range(2, 2 + len(right))]
        target.forward([Feed(text.cache, text.tokens[-1:], [7, 8, *right, 9], parents, range(len(parents) + 1))])
        text.cache.commit(range(2, 2 + len(right)))
    return found
