import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from foredraft.checkpoint import open_checkpoint
from tests.checkpoint.refusals import refused
from tests.support.checkpoints import write_checkpoint, write_safetensors

EMBEDDING = "model.embed_tokens.weight"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def open_weights(folder):
    return open_checkpoint(folder).weights()


def edit_index(folder, edit):
    index = json.loads((folder / INDEX).read_text())
    edit(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_tensors_equal_what_the_safetensors_library_reads(tmp_path, dtype, shards):
    write_checkpoint(tmp_path, dtype=dtype, shards=shards, vocab_size=301)
    expected = {name: tensor for file in tmp_path.glob("*.safetensors") for name, tensor in load_file(file).items()}
    with open_weights(tmp_path) as weights:
        assert sorted(weights.names) == sorted(expected)
        for name, tensor in expected.items():
            assert (weights.shape(name), weights.dtype(name)) == (tensor.shape, dtype)
            np.testing.assert_array_equal(weights.read(name), tensor.float().numpy(), strict=True)
        embedding = expected[EMBEDDING]
        stored = embedding.numpy() if dtype == "f32" else embedding.view(torch.uint16).numpy()
        for start, stop in [(0, 301), (7, 8), (5, 5), (290, 320)]:
            rows = weights.read_rows(EMBEDDING, start, stop)
            np.testing.assert_array_equal(rows, stored[start:stop], strict=True)
            assert rows.flags.c_contiguous


def test_short_reads_are_continued(tmp_path, monkeypatch):
    with open_weights(write_checkpoint(tmp_path)) as weights:
        whole, preadv = weights.read(EMBEDDING), os.preadv
        monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:999]], offset))
        np.testing.assert_array_equal(weights.read(EMBEDDING), whole)


def test_odd_tensors_matter_only_when_asked_for(tmp_path):
    tensors = {"mask": np.ones((3, 3), bool), "ids": np.arange(4), "scalar": np.float32(2), "empty": np.ones((0, 4))}
    write_safetensors(write_checkpoint(tmp_path) / "model.safetensors", tensors, "bf16")
    with open_weights(tmp_path) as weights:
        assert "mask" in weights and "absent" not in weights
        assert (weights.read("scalar").tolist(), weights.read("empty").shape) == (2.0, (0, 4))
        with refused("mask is stored as BOOL"):
            weights.read_rows("mask", 0, 1)
        with refused("ids is stored as I64"):
            weights.read("ids")
        with refused("should be a matrix"):
            weights.read_rows("scalar", 0, 1)
        with refused("no tensor absent"):
            weights.shape("absent")


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "corrupt"),
        (lambda data: b"\xff" * 8 + data[8:], "corrupt"),
        (lambda data: data.replace(b"[300,64]", b"[301,64]"), "corrupt"),
        (lambda data: b"version https://lfs.invalid/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_on_opening(tmp_path, damage, phrase):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with refused("model.safetensors", phrase):
        open_weights(tmp_path)


def test_a_file_that_shrinks_after_opening_gives_an_error(tmp_path):
    with open_weights(write_checkpoint(tmp_path)) as weights:
        os.truncate(tmp_path / "model.safetensors", 10_000)
        with refused("shrank"):
            weights.read(EMBEDDING)


@pytest.mark.parametrize(("shards", "file"), [(1, "model.safetensors"), (2, SECOND)])
def test_a_missing_file_is_named(tmp_path, shards, file):
    (write_checkpoint(tmp_path, shards=shards) / file).unlink()
    with refused(f"{file} is missing"):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("edit", "misindexed"),
    [
        (lambda index: index.update(ghost=FIRST), {"ghost"}),
        (lambda index: index.update({EMBEDDING: SECOND}), set()),
        (lambda index: index.pop("lm_head.weight"), {"lm_head.weight"}),
    ],
)
def test_the_shards_count_for_more_than_their_index(tmp_path, edit, misindexed):
    edit_index(write_checkpoint(tmp_path, shards=2), edit)
    with open_weights(tmp_path) as weights:
        assert set(weights.names) == {*load_file(tmp_path / FIRST), *load_file(tmp_path / SECOND)}
        assert weights.misindexed == misindexed


def test_an_empty_index_is_refused(tmp_path):
    edit_index(write_checkpoint(tmp_path, shards=2), dict.clear)
    with refused("no weight_map"):
        open_weights(tmp_path)


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    write_safetensors(write_checkpoint(tmp_path, shards=2) / "more.safetensors", {EMBEDDING: np.ones((300, 64))})
    edit_index(tmp_path, lambda index: index.update({EMBEDDING: "more.safetensors"}))
    with refused("more.safetensors", f"both hold '{EMBEDDING}'"):
        open_weights(tmp_path)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{root}/outside.safetensors", "tokenizer.json", 3])
def test_shards_stay_inside_the_folder(tmp_path, shard):
    write_safetensors(tmp_path / "outside.safetensors", {"extra": np.ones(2)})
    folder = write_checkpoint(tmp_path / "model", shards=2)
    edit_index(folder, lambda index: index.update(extra=shard.format(root=tmp_path) if shard != 3 else shard))
    with refused("not a .safetensors file beside it"):
        open_weights(folder)


def test_a_single_file_wins_over_a_stale_index(tmp_path):
    (write_checkpoint(tmp_path) / INDEX).write_text(json.dumps({"weight_map": {EMBEDDING: FIRST}}))
    with open_weights(tmp_path) as weights:
        assert weights.shape(EMBEDDING) == (300, 64)


def test_closing_releases_the_files(tmp_path):
    with open_weights(write_checkpoint(tmp_path)) as weights:
        weights.read(EMBEDDING)
    with pytest.raises(ValueError, match="closed file"):
        weights.read(EMBEDDING)
