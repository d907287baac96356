"""Each head drafts the tokens that its own implementation does, round after round."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest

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
from tests.heads import oracles
from tests.heads.cases import DEPTH, LENGTHS, TARGETS, TEXT, random_tensors, recorded, write_case
from tests.native.models import assert_same_bits, load, score
from tests.support.gguf_files import vocabulary_metadata, write_file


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


@pytest.mark.parametrize("executor", ["reference", "kernels"])
@pytest.mark.parametrize("case", TARGETS)
def test_a_head_drafts_what_its_oracle_does(target_of, tmp_path, case, executor):
    assert drafts(*attached(target_of(case), write_case(tmp_path, case), executor)) == recorded()[case]["drafts"]


@pytest.mark.parametrize("case", [case for case, record in recorded().items() if "gguf" in record])
def test_so_does_the_file_that_llama_cpp_makes_of_it(target_of, tmp_path, case):
    record, folder = recorded()[case], target_of(case)
    tensors = random_tensors(record["shapes"])
    stored = {
        name: oracles.CHANGES[change](tensors[source]) for name, (source, change) in record["gguf"]["recipes"].items()
    }
    stored = {name: (values, "i64") if name == "d2t" else values for name, values in stored.items()}
    stored |= {name: np.array(values) for name, values in record["gguf"]["tables"].items()}
    vocabulary = vocabulary_metadata(folder) | {"tokenizer.ggml.mask_token_id": 3}
    vocabulary["tokenizer.ggml.tokens"] += [f"[PAD{index}]" for index in range(4)]
    vocabulary["tokenizer.ggml.token_type"] += [5] * 4
    path = write_file(tmp_path / "head.gguf", record["gguf"]["metadata"] | vocabulary, stored)
    assert drafts(*attached(folder, path)) == record["drafts"]


@pytest.mark.parametrize("case", oracles.IN_TRANSFORMERS)
def test_the_record_is_what_transformers_drafts(target_of, case):
    assert oracles.ask(case, target_of(case))["drafts"] == recorded()[case]["drafts"]


@pytest.mark.parametrize("case", TARGETS)
def test_a_head_leaves_the_targets_logits_alone(target_of, tmp_path, case):
    grafted, _ = attached(target_of(case), write_case(tmp_path, case))
    assert_same_bits(score(grafted, TEXT), score(load(target_of(case)), TEXT))


def test_specforge_numbers_the_layers_outputs(target_of, tmp_path):
    case, layers = "eagle-3 from specforge", {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    assert (
        drafts(*attached(target_of(case), write_case(tmp_path, case, eagle_config=layers)))
        == recorded()[case]["drafts"]
    )
