"""Every native family against transformers, on the reference executor and on the kernels."""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from foredraft import LLM
from foredraft.backends import reference
from foredraft.backends.cpu._kernels import instruction_sets
from foredraft.checkpoint import open_checkpoint
from foredraft.models import graph_for
from foredraft.models.families import FAMILIES, text_config
from tests.families.cases import CASES, TRAINED_CONTEXT, WINDOW, earlier_configs
from tests.native.conformance import CacheWalk
from tests.native.models import assert_same_bits, extend, load, random_tokens, read_tensors, score, write_tensors
from tests.native.oracle import TOKENS, assert_close, oracle_logits
from tests.support.checkpoints import write_checkpoint

assert len(TOKENS) > 2 * max(WINDOW, TRAINED_CONTEXT)
every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda case: write_checkpoint(tmp_path_factory.mktemp("model"), CASES[case][0], **CASES[case][1]))


def test_every_family_has_a_case(saved):
    assert {text_config(open_checkpoint(saved(case)).config).model_type for case in CASES} == set(FAMILIES)


@every_case
def test_logits(saved, case):
    expected = oracle_logits(saved(case), TOKENS)
    np.testing.assert_allclose(score(reference.load(open_checkpoint(saved(case))), TOKENS), expected, atol=2e-4)
    for name in instruction_sets():
        assert_close(score(load(saved(case), instruction_set=name), TOKENS), expected)


@pytest.mark.parametrize(
    ("case", "config"), [pytest.param(case, config, id=f"{case}, {v}") for case, v, config in earlier_configs()]
)
def test_configs_that_earlier_transformers_wrote(saved, tmp_path, case, config):
    shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(score(load(tmp_path), TOKENS), oracle_logits(tmp_path, TOKENS))
    assert graph_for(open_checkpoint(tmp_path).config) == graph_for(open_checkpoint(saved(case)).config)


@every_case
@pytest.mark.parametrize("weights", ["original", "int4"])
def test_bits_ignore_chunks_threads_trees_batches_and_forks(saved, case, weights):
    model, text = load(saved(case), weights, threads=2), random_tokens(150)
    alone = load(saved(case), weights)
    cache = alone.new_cache()
    assert_same_bits(score(model, text), np.concatenate([extend(alone, cache, [token]) for token in text]))
    walk = partial(CacheWalk, model, assert_same_bits, rewinds=not (any(model.graph.windows) or model.graph.recurrent))
    run_state_machine_as_test(walk, settings=settings(max_examples=2, stateful_step_count=30))


@pytest.mark.parametrize("case", ["gpt2", "gemma 4 edge", "ministral 3", "granite 4-h", "qwen3-next"])
def test_the_reference_executor_runs_trees_batches_and_forks(saved, case):
    kernels = load(saved(case))
    walk = partial(
        CacheWalk,
        reference.load(open_checkpoint(saved(case))),
        partial(np.testing.assert_allclose, atol=5e-3),
        reference=lambda text: score(kernels, text)[-1],
        rewinds=False,
    )
    run_state_machine_as_test(walk, settings=settings(max_examples=2, stateful_step_count=20))


@every_case
def test_its_int4_copy_drafts_for_it_and_changes_nothing(saved, case):
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 1, "ignore_eos": True}
    with LLM(saved(case), draft="self", threads=1) as llm:
        plain, drafted = (llm.generate(TOKENS, lookahead=lookahead, **options) for lookahead in (0, 3))
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 0


def test_longrope_ends_the_context_at_its_switch_and_says_so(saved, caplog):
    assert LLM(saved("phi-4-mini"), draft="none").max_context == 200
    assert "takes 200 tokens, not 256" in caplog.text and "LongRoPE" in caplog.text


@pytest.mark.parametrize("case", ["gemma 3 with images", "ministral 3 with images"])
def test_a_text_model_under_either_of_its_published_prefixes(saved, tmp_path, case):
    tensors = read_tensors(shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True))
    assert any(name.startswith("language_model.model.") for name in tensors)
    write_tensors(
        tmp_path, {n.replace("language_model.model.", "model.language_model."): t for n, t in tensors.items()}
    )
    assert_close(score(load(tmp_path), TOKENS), oracle_logits(saved(case), TOKENS))


def test_gemma_4_layers_that_share_may_hold_keys_of_their_own(saved, tmp_path):
    tensors = read_tensors(shutil.copytree(saved("gemma 4 edge"), tmp_path, dirs_exist_ok=True))
    spare = {n.replace(".1.", ".4."): t for n, t in tensors.items() if ".1.self_attn.k_" in n or ".1.self_attn.v_" in n}
    assert len(spare) == 3 and not spare.keys() & tensors.keys()
    write_tensors(tmp_path, tensors | spare)
    assert_close(score(load(tmp_path), TOKENS), oracle_logits(tmp_path, TOKENS))
