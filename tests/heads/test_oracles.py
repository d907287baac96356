"""Each head drafts the tokens that its own implementation does, round after round."""

import numpy as np
import pytest

from tests.heads import oracles
from tests.heads.cases import TARGETS, TEXT, random_tensors, recorded, write_case
from tests.heads.drafting import attached, drafts
from tests.native.models import assert_same_bits, load, score
from tests.support.gguf_files import vocabulary_metadata, write_file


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
