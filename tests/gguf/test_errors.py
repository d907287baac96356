"""Files that are damaged, unsupported or not models."""

import logging
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from foredraft import LLM
from foredraft.checkpoint import open_checkpoint
from tests.checkpoint.refusals import refused
from tests.support.gguf_files import checkpoint_tensors, vocabulary_metadata, write_file, write_gguf

HUGE = 2**40


def refuse(path, *phrases):
    tracemalloc.start()
    try:
        with refused(path.name, *phrases):
            LLM(path, draft="none", threads=1)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def whole(tmp_path_factory, llama_folder):
    path = write_gguf(tmp_path_factory.mktemp("whole") / "model.gguf", llama_folder, "q8_0")
    LLM(path, draft="none", threads=1).close()  # so that imports do not count as allocations
    return path


@pytest.fixture
def path(tmp_path, whole):
    return tmp_path / "model.gguf"


def test_a_file_cut_anywhere(whole, path):
    data, header_bytes = whole.read_bytes(), gguf.GGUFReader(whole).data_offset
    for length in [*range(64), *range(64, header_bytes, 37), *range(header_bytes, len(data), 4999), len(data) - 1]:
        path.write_bytes(data[:length])
        with refused("model.gguf", "truncated" if length >= 8 else "does not begin"):
            open_checkpoint(path)


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "phrase"),
    [
        (b"", 0, b"<!DO", "does not begin as a GGUF"),
        (b"", 0, b"version https", "git lfs pull"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", HUGE), "over the limit"),
        (b"GGUF", 12, struct.pack("<Q", HUGE), "over the limit"),
        (b"GGUF", 20, struct.pack("<Q", 2**64 - 1), "runs past the end"),
        (b"llama.block_count", 0, struct.pack("<I", 77), "unknown type 77"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"ggml.tokens", 8, struct.pack("<Q", HUGE), "over the limit"),
        (b"ggml.token_type", 8, struct.pack("<Q", 3_000_000), "runs past the end"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "dimensions"),
        (b"token_embd.weight", 4, struct.pack("<Q", 63), "whole blocks"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 2**63, 2**63), "truncated"),
        (b"token_embd.weight", 12, struct.pack("<Q", 0), "whole blocks"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type 999"),
        (b"token_embd.weight", 20, struct.pack("<I", gguf.GGMLQuantizationType.I8), "as I8"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2**64 - 32), "truncated"),
        (b"blk.1.ffn_up.weight", 24, struct.pack("<Q", 0), "overlap"),
        (b"blk.0.attn_q", -1, b"k", "one name"),
    ],
)
def test_a_corrupt_header(whole, path, after, skip, replacement, phrase):
    data = whole.read_bytes()
    start = data.index(after) + len(after) + skip
    path.write_bytes(data[:start] + replacement + data[start + len(replacement) :])
    refuse(path, phrase)


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("general.architecture", "rwkv7", "'rwkv7' architecture"),
        ("general.architecture", "a\nb" * 999, "architecture is not supported"),
        ("general.architecture", None, "no general.architecture"),
        ("general.architecture", "clip", "projector"),
        ("general.type", "mmproj", "projector"),
        ("general.type", "adapter", "LoRA adapter"),
        ("general.type", "imatrix", "importance matrix"),
        ("general.alignment", 24, "alignment"),
        ("split.count", 2, "in 2 parts"),
        ("llama.block_count", "2", "llama.block_count"),
        ("llama.block_count", HUGE, "at most 4096"),
        ("llama.block_count", 3, "layers.2"),
        ("llama.block_count", 1, "layers.1"),
        ("llama.embedding_length", None, "no llama.embedding_length"),
        ("llama.embedding_length", 2**19, "shape"),
        ("llama.feed_forward_length", [128], "for each layer"),
        ("llama.attention.head_count_kv", 4, "shape"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "finite"),
        ("llama.rope.dimension_count", 8, "part of each head"),
        ("tokenizer.ggml.model", "t5", "'t5' tokenizer"),
        ("tokenizer.ggml.pre", "newest", "'newest' pre-tokenizer"),
        ("tokenizer.ggml.tokens", [1, 2], "tokenizer.ggml.tokens"),
        ("tokenizer.ggml.token_type", [1], "as long as"),
        ("tokenizer.ggml.merges", None, "tokenizer.ggml.merges"),
        ("tokenizer.ggml.eos_token_id", "1", "eos_token_id"),
        ("tokenizer.chat_template", 5, "a string"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_metadata(llama_folder, path, key, value, phrase):
    refuse(write_gguf(path, llama_folder, metadata={key: value}), phrase)


@pytest.mark.parametrize(
    ("name", "shape", "phrase"),
    [
        ("blk.1.ffn_up.weight", None, "up_proj"),
        ("blk.1.ffn_up.weight", (64, 128), "shape"),
        ("blk.1.ffn_up.weight", (1, 128, 64), "shape"),
        ("blk.0.attn_q.weight", (63, 64), "whole heads"),
        ("blk.0.attn_sinks.weight", (4,), "'blk.0.attn_sinks.weight'"),
        ("rope_freqs.weight", (3,), "8 positive numbers"),
        ("rope_freqs.weight", (2, 4), "rope_freqs"),
    ],
)
def test_tensors_that_do_not_fit(llama_folder, path, name, shape, phrase):
    refuse(write_gguf(path, llama_folder, tensors={name: shape and np.ones(shape)}), phrase)


def test_a_file_with_only_a_vocabulary(llama_folder, path):
    refuse(write_file(path, {"general.architecture": "llama"} | vocabulary_metadata(llama_folder), {}), "whole model")


def test_a_missing_part(llama_folder, path):
    first = write_gguf(path, llama_folder, parts=3)
    path.with_name("model-00002-of-00003.gguf").unlink()
    refuse(first, "model-00002-of-00003.gguf is missing")


def test_a_part_in_place_of_another(llama_folder, path):
    first = write_gguf(path, llama_folder, parts=3)
    path.with_name("model-00002-of-00003.gguf").write_bytes(path.with_name("model-00003-of-00003.gguf").read_bytes())
    refuse(first, "do not belong together")


def test_a_file_that_shrinks_once_it_is_open(whole, path):
    path.write_bytes(whole.read_bytes())
    with open_checkpoint(path).weights() as weights:
        path.write_bytes(b"")
        with refused("shrank"):
            weights.read("model.norm.weight")


def test_an_unnamed_pre_tokenizer_is_a_warning(llama_folder, path, caplog):
    with caplog.at_level(logging.WARNING):
        open_checkpoint(write_gguf(path, llama_folder, metadata={"tokenizer.ggml.pre": None}))
    assert "too old to name its pre-tokenizer" in caplog.text


def test_the_vision_tensors_that_ollama_adds_are_passed_over(llama_folder, path):
    write_gguf(path, llama_folder, tensors={"v.blk.0.attn_q.weight": np.ones((2, 2)), "mm.0.weight": np.ones(2)})
    with open_checkpoint(path).weights() as weights:
        assert set(weights.names) == set(checkpoint_tensors(llama_folder))
