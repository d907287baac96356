"""Files like the converter's, for every family, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from foredraft import LLM
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.gguf.architectures import ARCHITECTURES
from tests.checkpoint.refusals import refused
from tests.checkpoint.test_adapters import TOKENS as ADAPTER_TOKENS
from tests.checkpoint.test_adapters import logits, peft_logits, write_adapter
from tests.gguf.cases import CASES, WIDE_CASES, drop_settings, write_case
from tests.gguf.comparing import assert_logits, logits_on_its_values
from tests.gguf.conversions import rebuild, recorded
from tests.native.models import assert_same_bits, load, score
from tests.native.oracle import TOKENS, oracle_logits
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def test_every_case_and_architecture_is_on_record():
    assert list(recorded()) == list(CASES)
    assert {record["metadata"]["general.architecture"] for record in recorded().values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("case", [case for case in CASES if case not in WIDE_CASES])
def test_float32(tmp_path, case):
    folder = drop_settings(write_case(tmp_path, case), case)
    assert_logits(rebuild(tmp_path / "model.gguf", folder, case), oracle_logits(folder, TOKENS))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *zip(WIDE_CASES, ("q5_1", "q4_0", "q8_0", "q4_1", "q5_0", "q8_0", "mxfp4"), strict=True),
        ("llama", "bf16"),
        ("gpt2", "f16"),
    ],
)
def test_rounded_weights(tmp_path, case, dtype):
    folder = write_case(tmp_path / "model", case)
    path = rebuild(tmp_path / "model.gguf", folder, case, dtype)
    assert_logits(path, logits_on_its_values(path, folder, case))


def test_transformers_reads_the_same_model_from_the_file(tmp_path, llama_folder):
    path = write_gguf(tmp_path / "model.gguf", llama_folder, "q4_0")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    with torch.inference_mode():
        assert_logits(path, model(torch.tensor([TOKENS])).logits[0].numpy())


def test_any_part_of_a_split_file_opens_the_whole(tmp_path, llama_folder):
    whole = score(load(write_gguf(tmp_path / "whole.gguf", llama_folder, "q8_0")), TOKENS)
    write_gguf(tmp_path / "split.gguf", llama_folder, "q8_0", parts=3)
    for part in (1, 3):
        assert_same_bits(score(load(tmp_path / f"split-0000{part}-of-00003.gguf"), TOKENS), whole)


def test_one_file_drafts_for_another_and_changes_nothing(tmp_path, llama_folder):
    target, draft = (write_gguf(tmp_path / f"{dtype}.gguf", llama_folder, dtype) for dtype in ("q8_0", "q4_0"))
    options = {"max_tokens": 40, "temperature": 0.0, "ignore_eos": True}
    with LLM(target, draft=draft, threads=1) as llm:
        plain, drafted = (llm.generate(TOKENS, lookahead=lookahead, **options) for lookahead in (0, 3))
    assert drafted.token_ids == plain.token_ids and drafted.stats.accepted > 0


@pytest.mark.parametrize(
    ("case", "targets"),
    [("llama", "all-linear"), ("fused llama", "all-linear"), ("gpt2", "all-linear"), ("gpt2", ["attn.c_proj"])],
)
def test_an_adapter_on_16_bit_weights(tmp_path, case, targets):
    folder = write_checkpoint(tmp_path / "model", CASES[case][0], dtype="f16", **CASES[case][1])
    adapter = write_adapter(folder, tmp_path / "adapter", target_modules=targets)
    path = rebuild(tmp_path / "model.gguf", folder, case, "f16")
    expected = peft_logits(folder, adapter)
    assert np.abs(score(load(path), ADAPTER_TOKENS)[-1] - expected).max() > 0.05
    np.testing.assert_allclose(logits(open_checkpoint(path, adapter=adapter)), expected, atol=3e-3)


def test_an_adapter_on_quantised_weights_is_refused(tmp_path, llama_folder):
    adapter = write_adapter(llama_folder, tmp_path / "adapter")
    with refused("model.gguf is quantised", "16-bit"):
        LLM(write_gguf(tmp_path / "model.gguf", llama_folder, "q8_0"), adapter=adapter)
