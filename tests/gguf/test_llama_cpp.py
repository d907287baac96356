"""Against llama.cpp's own converter, quantiser and vocabularies. These run if LLAMA_CPP names its source tree."""

import shutil
import subprocess

import numpy as np
import pytest

from foredraft.backends import reference
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.gguf.header import read_header
from tests.families.test_experts import mxfp4  # noqa: F401
from tests.gguf.cases import CASES, WIDE_CASES, converter_options, drop_settings, write_case
from tests.gguf.comparing import assert_logits, logits_on_its_values
from tests.gguf.conversions import describe, recorded
from tests.gguf.llama_cpp import SOURCE, convert, quantiser
from tests.gguf.vocabularies import tokenizer_of
from tests.native.models import assert_same_bits, edit_config, load, read_tensors, score, write_tensors
from tests.native.oracle import TOKENS, oracle_logits

pytestmark = pytest.mark.skipif(SOURCE is None, reason="LLAMA_CPP does not name llama.cpp's source tree")

OTHER_OUTPUTS = {"bf16": ["--outtype", "bf16"], "split": ["--outtype", "f32", "--split-max-tensors", "9"]}
MIXES = [
    "Q2_K",
    "Q3_K_M",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "IQ3_S",
    "IQ4_NL",
    "IQ4_XS",
    "TQ2_0",
]
SEPARATOR = "\n__ggml_vocab_test__\n"
EXPECTED_IDS = sorted(SOURCE.glob("models/*.gguf.out")) if SOURCE else []


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    jobs = [(write_case(root / case, case), root / f"{case}.gguf", converter_options(case)) for case in CASES]
    convert(jobs + [(root / "llama", root / f"{name}.gguf", options) for name, options in OTHER_OUTPUTS.items()])
    return root


@pytest.mark.parametrize("case", CASES)
def test_the_converters_file(converted, case):
    path, folder = converted / f"{case}.gguf", converted / case
    assert_logits(path, oracle_logits(drop_settings(folder, case), TOKENS))
    assert describe(path, folder) == recorded()[case]


def test_bfloat16(converted):
    assert_logits(converted / "bf16.gguf", logits_on_its_values(converted / "bf16.gguf", converted / "llama", "llama"))


def test_split(converted):
    assert_logits(max(converted.glob("split-*.gguf")), oracle_logits(converted / "llama", TOKENS))


def test_gpt_oss_as_published_and_a_drafting_layer_beside_fused_experts(converted, tmp_path, mxfp4):  # noqa: F811
    published, floats = (edit_config(folder, swiglu_limit=7.0) for folder in mxfp4)
    case = "qwen3.5 with experts"
    tensors = read_tensors(drafting := shutil.copytree(converted / case, tmp_path / "drafting"))
    layer = {f"mtp.layers.0.{name.partition('layers.1.')[2]}": t for name, t in tensors.items() if "layers.1." in name}
    write_tensors(drafting, tensors | layer | {"mtp.fc.weight": np.ones((84, 168), np.float32)})
    first, second = tmp_path / "gpt-oss.gguf", tmp_path / "drafting.gguf"
    options = ["--outtype", "f32"]
    convert([(published, first, options), (drafting, second, [*options, "--fuse-gate-up-exps"])])

    logits = score(reference.load(open_checkpoint(first)), TOKENS)
    np.testing.assert_allclose(logits, oracle_logits(floats, TOKENS), atol=2e-4)
    assert_same_bits(score(load(first), TOKENS), score(load(published), TOKENS))
    assert {"blk.3.nextn.eh_proj.weight", "blk.0.ffn_gate_up_exps.weight"} <= read_header(second, "").tensors.keys()
    assert_logits(second, oracle_logits(converted / case, TOKENS))


@pytest.mark.parametrize(
    ("case", "mix"),
    [
        *((case, "Q4_K_M") for case in WIDE_CASES),
        *(("wide llama", mix) for mix in MIXES),
        *((case, "MXFP4_MOE") for case in ("wide qwen3.5 with experts", "wide gpt-oss")),
    ],
)
def test_the_quantisers_file(converted, tmp_path, case, mix):
    if not quantiser():
        pytest.skip("llama-quantize is neither built nor on PATH")
    path = tmp_path / "model.gguf"
    # A DeltaNet magnifies the rounding of its inputs, which Q8_0 spares it, so that the same bound holds the experts.
    options = ["--tensor-type", "attn_qkv=q8_0", "--tensor-type", "attn_gate=q8_0"] if "qwen3.5" in case else []
    subprocess.run([quantiser(), *options, converted / f"{case}.gguf", path, mix, "1"], check=True, capture_output=True)
    assert_logits(path, logits_on_its_values(path, converted / case, case))


@pytest.mark.parametrize("answers", [path for path in EXPECTED_IDS if "bert" not in path.name], ids=lambda p: p.stem)
def test_token_ids(answers):
    metadata = read_header(answers.with_suffix(""), answers.stem).metadata
    # Qwen's own tokenizers normalise to NFC. So do we where a file does not say, but llama.cpp does not.
    tokenizer = tokenizer_of({"tokenizer.ggml.normalizer.nfc": False} | metadata)
    texts = answers.with_suffix(".inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    assert len(texts) > 40
    for text, line in zip(texts, answers.read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text
