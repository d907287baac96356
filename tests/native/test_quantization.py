"""What int8 and int4 weights cost in accuracy, and save in memory."""

import numpy as np
import pytest

from foredraft.backends.cpu import WEIGHT_FORMATS, CpuBackend
from foredraft.backends.cpu._kernels import instruction_sets
from foredraft.checkpoint import open_checkpoint
from tests.native.models import ODD, ODD_GPT2, assert_same_bits, load, random_tokens, read_tensors, score, write_tensors
from tests.support.checkpoints import FAMILIES, write_checkpoint

TOKENS = random_tokens(70)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("family", FAMILIES)
def test_fewer_bits_stray_further_but_stay_near(tmp_path, family, instruction_set):
    write_checkpoint(tmp_path, family, dtype="bf16", **(ODD_GPT2 if family == "gpt2" else ODD))
    original, *rounded = (score(load(tmp_path, w, instruction_set=instruction_set), TOKENS) for w in WEIGHT_FORMATS)
    int8, int4 = (np.linalg.norm(logits - original) / np.linalg.norm(original) for logits in rounded)
    assert 0.005 < int8 < 0.04 < int4 < 0.35


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantised_weights_depend_on_values_and_not_on_their_stored_type(tmp_path, weights):
    expected = score(load(write_checkpoint(tmp_path, dtype="bf16", **ODD), weights), TOKENS)
    write_tensors(tmp_path, read_tensors(tmp_path), "f32")
    assert_same_bits(score(load(tmp_path, weights), TOKENS), expected)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_groups_of_zeros_quantise_to_zeros(tmp_path, weights):
    tensors = read_tensors(write_checkpoint(tmp_path))
    tensors["model.embed_tokens.weight"][7] = 0
    tensors["model.layers.0.mlp.up_proj.weight"][:] = 0
    write_tensors(tmp_path, tensors)
    np.testing.assert_array_equal(score(load(tmp_path, weights), [7]), 0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weights", "layer_bits", "table_bits"),
    [
        ("f32", "original", 32, 32),
        ("bf16", "original", 16, 16),
        ("f16", "original", 16, 16),
        ("bf16", "int8", 8.5, 8.5),
        ("f32", "int4", 4.5 + (6.5625 - 4.5) / 12, 6.5625),  # the values' projections are a twelfth
    ],
)
def test_weights_take_the_stated_memory(tmp_path, dtype, weights, layer_bits, table_bits, tied):
    write_checkpoint(
        tmp_path, dtype=dtype, vocab_size=320, hidden_size=256, intermediate_size=256, tie_word_embeddings=tied
    )
    layers = sum(tensor.size for name, tensor in read_tensors(tmp_path).items() if name.endswith("proj.weight"))
    table = 320 * 256
    model = load(tmp_path, weights)
    assert (model.vocab_size, model.max_context, model.parameters) == (320, 256, layers + table)
    assert model.weight_bytes == round((layers * layer_bits + table * table_bits) / 8)
    needed = CpuBackend(1).memory_needed(open_checkpoint(tmp_path), weights)
    assert needed == model.weight_bytes + (0 if tied else table * table_bits / 8)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("factor", [2.0**-14, 2.0**12])
def test_very_small_and_very_large_weights_lose_no_more_than_others(tmp_path, weights, factor):
    def error():
        original = score(load(tmp_path), TOKENS)
        return np.linalg.norm(score(load(tmp_path, weights), TOKENS) - original) / np.linalg.norm(original)

    tensors, usual = read_tensors(write_checkpoint(tmp_path, **ODD)), error()
    tensors["lm_head.weight"] *= factor
    write_tensors(tmp_path, tensors)
    assert error() == pytest.approx(usual, rel=0.05)
