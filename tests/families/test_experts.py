"""The ways in which experts are stored and chosen."""

import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from foredraft import LLM, ModelError
from foredraft.backends import reference
from foredraft.backends.cpu import CpuBackend
from foredraft.backends.cpu._kernels import instruction_sets
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Growth
from foredraft.engine.costs import PassCosts
from tests.families.cases import CASES
from tests.families.test_families import saved  # noqa: F401
from tests.native.models import assert_same_bits, edit_config, load, mean_kl, read_tensors, score, write_tensors
from tests.native.oracle import TOKENS, assert_close, oracle_logits
from tests.support.checkpoints import write_checkpoint

# ruff: noqa: F811
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 32}


@pytest.mark.parametrize("case", ["granite 3 with experts", "mixtral", "qwen3 with experts", "lfm2 with experts"])
def test_experts_as_published_and_as_transformers_now_holds_them(saved, tmp_path, case):
    shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True)
    AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path, save_original_format=False)
    assert read_tensors(tmp_path).keys() != read_tensors(saved(case)).keys()
    assert_same_bits(score(load(tmp_path), TOKENS), score(load(saved(case)), TOKENS))


@pytest.fixture
def mxfp4(tmp_path):
    """gpt-oss as it is published, and the same values as transformers dequantises them."""
    floats = write_checkpoint(tmp_path / "floats", "gpt_oss", **CASES["gpt-oss"][1] | WHOLE_BLOCKS)
    tensors, generator = read_tensors(floats), torch.Generator().manual_seed(0)
    packed = {name: torch.from_numpy(values) for name, values in tensors.items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    write_tensors(floats, tensors)
    published = shutil.copytree(floats, tmp_path / "published")
    save_file(packed, published / "model.safetensors")
    return edit_config(published, quantization_config={"quant_method": "mxfp4"}), floats


def test_gpt_oss_keeps_its_mxfp4_experts(mxfp4):
    published, floats = mxfp4
    expected = oracle_logits(floats, TOKENS)
    np.testing.assert_allclose(score(reference.load(open_checkpoint(published)), TOKENS), expected, atol=2e-4)
    for name in instruction_sets():  # inputs are rounded to eight bits, which now and then chooses another expert
        errors = np.abs(score(load(published, instruction_set=name), TOKENS) - expected).max(axis=1)
        assert np.median(errors) < 0.05 * expected.std()
    experts = 2 * 5 * 3 * 64 * 32
    needs = [CpuBackend(1).memory_needed(open_checkpoint(folder), "original") for folder in (floats, published)]
    assert needs[0] - needs[1] == experts * (32 - 4.25) / 8
    assert load(floats).weight_bytes - load(published).weight_bytes == pytest.approx(
        (needs[0] - needs[1]) * 2 / 5, abs=1
    )
    assert (
        len(LLM(published, weights="int8", draft="none").generate(TOKENS, max_tokens=3, ignore_eos=True).token_ids) == 3
    )


@pytest.mark.parametrize("case", ["mixtral", "qwen3 with some experts", "lfm2 with experts"])
def test_a_tie_goes_to_the_lower_index(saved, tmp_path, case):
    tensors = read_tensors(shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True))
    for name in tensors:
        tensors[name] *= not name.endswith((".gate.weight", "expert_bias"))
    write_tensors(tmp_path, tensors)
    tied, chosen = score(load(tmp_path), TOKENS), CASES[case][1]["num_experts_per_tok"]
    assert_close(tied, score(reference.load(open_checkpoint(tmp_path)), TOKENS))
    for name in tensors:
        if (found := re.search(r"experts\.(\d+)\.", name)) and int(found[1]) >= chosen:
            tensors[name][:] = np.nan
    write_tensors(tmp_path, tensors)
    assert_same_bits(score(load(tmp_path), TOKENS), tied)


@pytest.mark.parametrize("case", ["mixtral", "lfm2 with experts"])
def test_a_nan_score_reaches_the_logits(saved, tmp_path, case):
    tensors = read_tensors(shutil.copytree(saved(case), tmp_path, dirs_exist_ok=True))
    tensors[next(name for name in tensors if name.endswith(".gate.weight"))][-1, 0] = np.nan
    write_tensors(tmp_path, tensors)
    assert np.isnan(score(load(tmp_path), TOKENS)).all()


@pytest.mark.parametrize("damage", ["missing", "misshapen", "extra"])
def test_experts_that_do_not_match_the_config(saved, tmp_path, damage):
    tensors = read_tensors(shutil.copytree(saved("mixtral"), tmp_path, dirs_exist_ok=True))
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    values = tensors.pop(name)
    changes = {
        "missing": {},
        "misshapen": {name: values[1:]},
        "extra": {name: values, name.replace(".2.", ".5."): values},
    }
    write_tensors(tmp_path, tensors | changes[damage])
    with pytest.raises(ModelError, match=r"layers\.1\.block_sparse_moe\.experts\.up_proj"):
        load(tmp_path)


def test_the_planner_starts_out_knowing_that_rows_read_more_experts(saved):
    model = load(saved("mixtral"))
    growth, dense = model.executor.growth, load(saved("mistral")).executor.growth
    everything = CpuBackend(1).memory_needed(open_checkpoint(saved("mixtral")), "original")
    assert growth.chosen_share == 2 / 5 and growth.bytes_read(1) == 1 and dense == Growth()
    assert growth.bytes_read(100) * model.weight_bytes > 0.75 * everything > model.weight_bytes * 0.8

    sparse = Growth(expert_bytes=0.75, chosen_share=0.25)
    one, two, four = PassCosts(sparse).seconds([1, 2, 4], 0)
    assert two / one == pytest.approx(sparse.bytes_read(2), rel=0.05)
    assert four / one == pytest.approx(sparse.bytes_read(4), rel=0.05)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_experts_stay_near(saved, weights):
    folder = saved("granite 3 with experts")
    divergence = mean_kl(score(load(folder), TOKENS), score(load(folder, weights), TOKENS))
    assert 0 < divergence < {"int8": 0.01, "int4": 0.15}[weights]
