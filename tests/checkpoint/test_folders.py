import os
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.folder import MAX_JSON_BYTES
from tests.checkpoint.refusals import UNUSABLE, refused
from tests.support.checkpoints import write_checkpoint


def test_a_folder_keeps_its_name_as_given(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "tiny", "qwen2")
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoint = open_checkpoint("~/tiny")
    assert (checkpoint.name, checkpoint.config.source, checkpoint.folder.path) == ("~/tiny", "~/tiny", folder)
    assert checkpoint.config.model_type == "qwen2"


def test_a_relative_folder_wins_over_the_hub_and_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_checkpoint(tmp_path / "owner/model").parents[1])
    checkpoint = open_checkpoint("owner/model")
    monkeypatch.chdir(tmp_path / "owner")
    with checkpoint.weights() as weights:
        assert "lm_head.weight" in weights


def test_a_folder_loads_without_importing_the_hub_client_gguf_or_its_own_code(tmp_path):
    write_checkpoint(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (tmp_path / "modeling.py").write_text("raise SystemExit(1)")
    (tmp_path / "pytorch_model.bin").write_text("not a pickle")
    script = (
        "import sys; from foredraft.checkpoint import open_checkpoint;"
        "open_checkpoint(sys.argv[1]).weights().close(); print(sys.modules.keys() & {'huggingface_hub', 'gguf'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "set()\n"


@pytest.mark.parametrize(("damage", "phrase"), UNUSABLE)
def test_an_unusable_folder_is_refused_on_opening(tmp_path, damage, phrase):
    damage(write_checkpoint(tmp_path))
    with refused(str(tmp_path), phrase):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["./absent", "~/absent", "~no-such-user/x", "a/b/c", "absent/", Path("absent")])
def test_a_path_that_does_not_exist_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with refused(str(name), "no such folder"):
        open_checkpoint(name)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        *[(name, "names no model") for name in ("", None, 7, b"model", "two\nlines", "nul\0")],
        ("https://hub.invalid/owner/model", "is a URL"),
        pytest.param("./" + "x" * 5000, "too long", id="long"),
    ],
)
def test_nonsense_names_are_refused(name, phrase):
    with refused(phrase):
        open_checkpoint(name)


@pytest.mark.parametrize(
    ("file", "phrase"), [("model.safetensors", "is a file"), ("tiny.gguf", "begin as a GGUF file")]
)
def test_a_file_must_be_gguf(tmp_path, file, phrase):
    (tmp_path / file).touch()
    with refused(phrase):
        open_checkpoint(tmp_path / file)


def test_a_revision_is_not_ignored(tmp_path):
    with refused("no revisions"):
        open_checkpoint(write_checkpoint(tmp_path), "v2")


def test_an_oversized_config_is_refused(tmp_path):
    os.truncate(write_checkpoint(tmp_path) / "config.json", MAX_JSON_BYTES + 1)
    with refused("64 MB"):
        open_checkpoint(tmp_path)
