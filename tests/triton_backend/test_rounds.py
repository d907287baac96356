"""Generating on the executor: how often a round waits for the device, and that no draft changes the text."""

from functools import cache

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from foredraft import LLM, GenerationError
from foredraft.core import NO_TOKEN, ROOT, Draft
from foredraft.drafters.planner import Planner, RoundBudget
from foredraft.engine.picks import without_twins
from tests.heads.cases import random_tensors, recorded, write_case, write_head
from tests.native.models import read_tensors, write_tensors
from tests.support.checkpoints import write_checkpoint

SMALL = {
    "num_hidden_layers": 1,
    "vocab_size": 304,
    "hidden_size": 84,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
PROMPT = [5, 6, 7, 5, 6]
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 3}
READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__array__"}


class Waits(TorchFunctionMode):
    """Counts the calls that bring a tensor's values to the host."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += function.__name__ in READS
        return function(*arguments, **keywords or {})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target = write_checkpoint(folder / "target", "qwen3", **SMALL)
    changes = {"num_target_layers": None, "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 0, 0]}}
    drafts = {
        "none": "none",
        "itself": target,
        "eagle-3": write_case(folder / "eagle", "eagle-3", eagle_aux_hidden_state_layer_ids=[0, 1, 0]),
        "dflash": write_case(folder / "dflash", "dflash", **changes),
    }
    return target, drafts


@pytest.fixture(scope="module")
def loaded(models):
    target, drafts = models
    return cache(lambda name: LLM(target, backend="triton", draft=[drafts[name], *["lookup"] * (name != "none")]))


def generate(llm, max_tokens=5, **options):
    return llm.generate(PROMPT, max_tokens=max_tokens, ignore_eos=True, use_cache=False, **options)


@pytest.fixture(scope="module")
def plain(models):
    """The CPU executor's text, which goes through the host's pipeline."""
    llm = LLM(models[0], draft="none", threads=1, dtype="float32")
    return lambda **options: generate(llm, **options).token_ids


@pytest.fixture
def free_trees(monkeypatch):
    """Rows and steps cost next to nothing, as on a GPU."""

    def budgets(planner, generations, rows, context):
        planner._plain_seconds = 1.0
        usable = [source for source in planner._sources if source.price(generations[0], 1)]
        hinters, ranker = [s for s in usable if not s.is_ranker], next((s for s in usable if s.is_ranker), None)
        return [RoundBudget(min(2, each.remaining - 1), hinters, ranker, [0.0] * 9) for each in generations]

    monkeypatch.setattr(Planner, "budgets", budgets)


@pytest.mark.parametrize(
    ("draft", "options"),
    [("none", SAMPLED), ("itself", {"temperature": 0}), ("itself", SAMPLED), ("eagle-3", SAMPLED), ("dflash", SAMPLED)],
    ids=str,
)
def test_a_round_waits_once_and_gives_the_same_text(loaded, plain, free_trees, draft, options):
    llm = loaded(draft)
    passes = llm._session.engine.passes
    with Waits() as waits:
        result = generate(llm, **options)
    assert waits.count == llm._session.engine.passes - passes == result.stats.target_calls
    assert result.token_ids == plain(**options)
    assert (result.stats.drafted > 0) == (draft != "none")
    if draft == "itself":  # so its second step did read what the first had drawn
        assert (result.stats.target_calls, result.stats.accepted) == (2, 3)


def test_a_draft_model_keeps_the_rows_that_it_guessed_right(loaded, monkeypatch):
    llm, known = loaded("itself"), []
    model = llm._session.engine.drafter.sources[0].model
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda feeds: (known.append(len(feeds[0].known)), forward(feeds))[1])
    llm.generate([9], max_tokens=6, ignore_eos=True, use_cache=False, lookahead=2, temperature=0)
    assert known == [0, 0, 1, 0], "only the last guess, which no step has read, is left to catch up on"


@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 1.5}, {"regex": "[ab]{2}7"}, {"logprobs": 2}], ids=lambda options: min(options)
)
def test_other_options_still_work(loaded, plain, options):
    if "regex" in options:
        pytest.importorskip("llguidance")
    options = SAMPLED | options | {"max_tokens": 3}
    assert generate(loaded("itself"), lookahead=2, **options).token_ids == plain(**options)


def test_a_batch_may_mix_options(loaded, plain):
    session, options = loaded("itself")._session, [SAMPLED, SAMPLED | {"presence_penalty": 1.0}]
    shared = {"max_tokens": 3, "ignore_eos": True, "lookahead": 2}
    runs = session.run([session.request(PROMPT, session.options(each | shared)) for each in options])
    assert [deltas[-1].result.token_ids for deltas in runs] == [plain(max_tokens=3, **each) for each in options]


def test_a_head_that_is_not_numbers_changes_nothing(models, plain, tmp_path):
    record = recorded()["eagle-3"]
    tensors = random_tensors(record["shapes"])
    tensors["fc.weight"][:] = np.nan
    head = write_head(tmp_path, record["config"] | {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}, tensors)
    llm = LLM(models[0], backend="triton", draft=head)
    assert generate(llm, 3, lookahead=1, **SAMPLED).token_ids == plain(max_tokens=3, **SAMPLED)


def test_a_target_that_is_not_numbers_fails_its_request(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, "qwen3", **SMALL))
    tensors["model.norm.weight"][:] = np.nan
    write_tensors(tmp_path, tensors)
    with pytest.raises(GenerationError, match="NaN"):
        generate(LLM(tmp_path, backend="triton"), **SAMPLED)


def test_running_out_of_device_memory_fails_the_request_alone(loaded, plain, monkeypatch):
    def refuse(*arguments, **keywords):
        raise torch.OutOfMemoryError

    llm = loaded("none")
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="ran out of memory"):
        patch.setattr(torch, "zeros", refuse)
        generate(llm)
    assert generate(llm, 1, **SAMPLED).token_ids == plain(max_tokens=1, **SAMPLED)


@pytest.mark.parametrize(
    ("picks", "tokens"), [([7, 8, 8, 0, 0], [NO_TOKEN, 7, 9, 8]), ([7, 9, 9, 0, 0], [7, NO_TOKEN, 9, 8])]
)
def test_of_two_equal_guesses_the_one_that_leads_further_stays(picks, tokens):
    assert without_twins(Draft([7, 7, 9, 8], [ROOT, ROOT, 0, 1], [None] * 4), picks).tokens == tokens
