"""Against llama.cpp's own converter, quantiser and vocabularies. These run if LLAMA_CPP names its source tree."""

import subprocess

import pytest

from foredraft.checkpoint.gguf.header import read_header
from tests.gguf.cases import CASES, WIDE_CASES, converter_options, drop_settings, write_case
from tests.gguf.comparing import assert_logits, logits_on_its_values
from tests.gguf.conversions import describe, recorded
from tests.gguf.llama_cpp import SOURCE, convert, quantiser
from tests.gguf.vocabularies import tokenizer_of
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


@pytest.mark.parametrize(
    ("case", "mix"), [*((case, "Q4_K_M") for case in WIDE_CASES), *(("wide llama", mix) for mix in MIXES)]
)
def test_the_quantisers_file(converted, tmp_path, case, mix):
    if not quantiser():
        pytest.skip("llama-quantize is neither built nor on PATH")
    path = tmp_path / "model.gguf"
    subprocess.run([quantiser(), converted / f"{case}.gguf", path, mix, "1"], check=True, capture_output=True)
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
