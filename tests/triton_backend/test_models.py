"""Whole tiny models: every family against the reference executor, heads against their oracles, and a GGUF file."""

import numpy as np
import pytest

from foredraft.backends import reference
from foredraft.backends.triton import TritonBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.core import ROOT, SHORTLIST_RUN, Feed
from tests.families.cases import CASES
from tests.heads.cases import TARGETS, TEXT, recorded, write_case
from tests.heads.drafting import attached, drafts
from tests.native.models import assert_same_bits
from tests.triton_backend.graphs import ON_GPU, assert_near, joined, story, text_of

# The interpreter is slow, so it takes the cases that between them have every kind of layer.
FAMILIES = CASES if ON_GPU else ["gpt2", "ministral 3", "gemma 4 edge", "gpt-oss", "qwen3-next", "granite 4-h", "lfm2"]
HEADS = TARGETS if ON_GPU else ["mtp", "assistant"]


@pytest.mark.parametrize("case", FAMILIES)
def test_a_family_agrees_with_the_reference(saved, case):
    models = TritonBackend().load(open_checkpoint(saved(case))), reference.load(open_checkpoint(saved(case)))
    feeds = (Feed(model.new_cache(), text_of(11), [5, 6, 7], [ROOT, ROOT, 0], [3, 10, 12, 13]) for model in models)
    found = map(story, models) if ON_GPU else (joined(m.forward([feed])) for m, feed in zip(models, feeds, strict=True))
    assert_near(*found)


@pytest.mark.parametrize("case", HEADS)
def test_a_head_drafts_what_its_oracle_does(target_of, tmp_path, case):
    target, source = attached(target_of(case), write_case(tmp_path, case), "triton")
    rounds = None if ON_GPU else 1
    assert drafts(target, source, rounds) == recorded()[case]["drafts"][:rounds]


def test_a_shortlist_scores_only_its_own_tokens(saved):
    model = TritonBackend().load(open_checkpoint(saved("gpt2")))

    def step(*shortlists):
        return joined(model.forward([Feed(model.new_cache(), TEXT[:2], want=[1], shortlist=s) for s in shortlists]))

    whole = step(())
    for logits, runs in zip([*step([0, 9], [3]), *step([1])], [[0, 9], [3], [1]], strict=True):
        listed = np.isin(np.arange(whole.shape[1]) // SHORTLIST_RUN, runs)
        assert_same_bits(logits[listed], whole[0, listed])
        assert np.isneginf(logits[~listed]).all()
