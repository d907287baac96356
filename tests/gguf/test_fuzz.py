"""Whatever is done to a file, it either generates or gives a one-line error. FUZZ_ROUNDS sets how long to try."""

import os
import random
import struct
from collections import Counter

import gguf
import pytest

from foredraft import LLM
from foredraft.errors import ForedraftError
from tests.gguf.cases import write_case
from tests.gguf.conversions import rebuild, recorded
from tests.gguf.vocabularies import sentencepiece_metadata, train_sentencepiece
from tests.support.gguf_files import vocabulary_metadata

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
NUMBERS = [0, 1, 2, 3, 7, 31, 64, 255, 4096, 2**20, 2**31 - 1, 2**32, 2**64 - 1]
VALUES = [*NUMBERS, -1, 0.0, -0.5, 1e-38, 0.5, 3e38, float("nan"), float("inf"), True, False, None, "yarn", "a\nb"]
VALUES += ["llama", "gemma4", ["a"], ["a b"], [0.5], [0, 0], [-1, 2], [2**30] * 5, [True] * 5, [False] * 5, [4] * 400]
SHARED_KEYS = ["general.type", "general.sampling.temp", "general.sampling.top_k", "split.count"]
SHARED_KEYS += [f"tokenizer.ggml.{key}" for key in ("eos_token_ids", "eot_token_id", "metaspace.prepend_scheme")]


def outcome(path):
    try:
        with LLM(path, draft="none", threads=1) as llm:
            llm.generate("the rain", max_tokens=2, seed=0)
    except ForedraftError as error:
        assert str(error).isprintable() and len(str(error)) < 500
        assert "; " in str(error) or "pass your own" in str(error), "it names no remedy"
        return "refused"
    return "ran"


def other_keys(architecture):
    """Those that the converter wrote for any case, as this architecture would name them."""
    keys = {key.partition(".")[2] for record in recorded().values() for key in record["metadata"]}
    return [f"{architecture}.{key}" for key in sorted(keys)]


@pytest.mark.parametrize(
    "case",
    [
        "llama 3",
        "fused llama",
        "gpt2",
        "phi-4-mini",
        "olmo 3",
        "ministral 3",
        "granite 3",
        "smollm3",
        "gemma 3",
        "gemma 4 edge",
        "granite 4-h with experts",
        "qwen3.5 with experts",
        "lfm2 with experts",
        "gpt-oss",
    ],
)
def test_changed_metadata(tmp_path, case):
    folder, rng, own = write_case(tmp_path / "model", case), random.Random(case), recorded()[case]["metadata"]
    vocabularies = [vocabulary_metadata(folder), sentencepiece_metadata(train_sentencepiece(300))]
    outcomes = Counter()
    for _ in range(ROUNDS):
        vocabulary = rng.choice(vocabularies)
        keys = [*own, *own, *vocabulary, *SHARED_KEYS, *other_keys(own["general.architecture"])]
        changes = {rng.choice(keys): rng.choice(VALUES) for _ in range(rng.randint(1, 2))}
        print(changes)
        outcomes[outcome(rebuild(tmp_path / "model.gguf", folder, case, metadata=vocabulary | changes))] += 1
    assert outcomes["ran"] and outcomes["refused"]


@pytest.mark.parametrize("case", ["wide fused llama", "gemma 4 large"])
def test_changed_bytes(tmp_path, case):
    path = rebuild(tmp_path / "model.gguf", write_case(tmp_path / "model", case), case, "q4_0")
    rng, outcomes = random.Random(case), Counter()
    header = path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    for _ in range(4 * ROUNDS):
        start, number = rng.randrange(len(header) - 8), struct.pack("<Q", rng.choice(NUMBERS))
        patch = rng.choice([number, number[:4], number[:1], bytes([header[start] ^ 1 << rng.randrange(8)])])
        print(start, patch, header[max(start - 40, 0) : start])
        with path.open("r+b") as file:
            file.write(header[:start] + patch + header[start + len(patch) :])
        outcomes[outcome(path)] += 1
    assert outcomes["ran"] and outcomes["refused"]
