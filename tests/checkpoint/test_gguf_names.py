"""Finding a GGUF model by a path, or by a tag of a folder or a repository."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.quantisations import choose, quantisations_among
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.refusals import refused
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import write_gguf

FILES = {
    "q4_k": "Model-Q4_K.gguf",
    "Q4_K_M": "Model.i1-Q4_K_M.gguf",
    "Q4_K_XL": "Model-Q4_K_XL.gguf",
    "ud-q4_k_xl": "Model-UD-Q4_K_XL.gguf",
    "F16": "model.f16.GGUF",
    "BF16": "BF16/Model-BF16-00001-of-00002.gguf",
    "IQ4_XS": "Model-IQ4_XS-imatrix.gguf",
    "Q4_0": "model_q4_0.gguf",
    "Q4_0_4_8": "Model-Q4_0_4_8.gguf",
    "Q8_0": "Model-BF16-Q8_0.gguf",
    "Q6_K": "Q6_K/model.gguf",
    "MXFP4_MOE": "Model-MXFP4_MOE.gguf",
    "plain.gguf": "plain.gguf",
    "model-q4_k_xl": "Model-Q4_K_XL.gguf",
    "Model-BF16-00002-of-00002.gguf": "BF16/Model-BF16-00001-of-00002.gguf",
    None: "Model.i1-Q4_K_M.gguf",
}
OTHERS = [
    "mmproj-F16.gguf",
    "Model.mmproj-Q8_0.gguf",
    "imatrix.gguf",
    "mtp-Model-Q8_0.gguf",
    "._Model-Q4_K.gguf",
    "a.md",
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture
def folder(tmp_path, source):
    folder = tmp_path / "upload"
    write_gguf(folder / "tiny-Q4_K_M.gguf", source, "q4_0")
    write_gguf(folder / "tiny-Q8_0.gguf", source, "q8_0")
    write_gguf(folder / "F16/tiny-F16.gguf", source, "f16", parts=2)
    (folder / "mmproj-F16.gguf").write_text("a projector")
    shutil.copy(source / "config.json", folder)
    return folder


def dtype(name, revision=None):
    with open_checkpoint(name, revision).weights() as weights:
        return weights.dtype("model.layers.1.mlp.up_proj.weight")


@pytest.mark.parametrize(("tag", "file"), FILES.items())
def test_a_tag_singles_out_one_model(tag, file):
    assert choose("repo", quantisations_among([*FILES.values(), *OTHERS]), tag).parts[0] == file


def test_what_is_not_a_model_is_never_offered():
    assert quantisations_among(OTHERS) == []


def test_a_tie_lists_the_files_and_each_of_those_is_a_tag():
    files = ["a-Q4_K_M.gguf", "old/a-Q4_K_M.gguf"]
    choices = quantisations_among(files)
    with refused("several", *files):
        choose("repo", choices, None)
    assert [choose("repo", choices, file).parts[0] for file in files] == files


def test_a_file_is_known_by_its_magic_and_found_at_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "tiny-Q8_0.gguf").rename(folder / "sha256-0123")
    assert (open_checkpoint("~/sha256-0123").name, dtype(folder / "sha256-0123")) == ("~/sha256-0123", "q8_0")


@pytest.mark.parametrize("name", ["absent.gguf", "./absent.gguf", "~/absent.gguf", "upload/a.GGUF", Path("a/b/c.gguf")])
def test_a_missing_file_is_not_taken_for_a_hub_id(folder, monkeypatch, name):
    monkeypatch.chdir(folder.parent)
    with refused(str(name), "no such file"):
        open_checkpoint(name)


def test_a_folder_has_tags_and_its_only_model_needs_none(folder):
    assert [dtype(f"{folder}{tag}") for tag in ("", ":q8_0", ":F16", "/F16")] == ["q4_0", "q8_0", "f16", "f16"]
    (folder / "tiny-Q4_K_M.gguf").unlink()
    with refused("Q4_K_M", "F16, Q8_0"):
        open_checkpoint(folder)


def test_a_file_has_no_revision_and_is_no_adapter(folder, source):
    with refused("no revisions"):
        open_checkpoint(folder / "tiny-Q8_0.gguf", "v2")
    with refused("saved by peft"):
        open_checkpoint(source, adapter=folder / "tiny-Q8_0.gguf")


def test_ollamas_name_without_its_prefix_gets_a_hint():
    with refused("ollama:llama3.2:3b"):
        open_checkpoint("llama3.2:3b")


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        (REPO, ["tiny-Q4_K_M.gguf"], "q4_0"),
        (f"hf.co/{REPO}:latest", ["tiny-Q4_K_M.gguf"], "q4_0"),
        (f"hf.co/{REPO}:q8_0", ["tiny-Q8_0.gguf"], "q8_0"),
        (f"{REPO}:tiny-Q8_0.gguf", ["tiny-Q8_0.gguf"], "q8_0"),
        (f"{REPO}:F16", [f"F16/tiny-F16-0000{part}-of-00002.gguf" for part in (1, 2)], "f16"),
    ],
)
def test_only_the_chosen_file_is_downloaded_and_it_works_offline(
    hub, folder, monkeypatch, capfd, name, files, expected
):
    hub.publish(folder)
    assert (dtype(name), hub.downloads) == (expected, files)
    assert f"Downloading {REPO}:" in capfd.readouterr().err
    for hub.failure in (None, "drop", 503):
        assert dtype(name) == expected
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (dtype(name), hub.requests, hub.downloads) == (expected, [], files)
    assert "Downloading" not in capfd.readouterr().err


def test_offline_no_other_quantisation_stands_in(hub, folder):
    hub.publish(folder)
    dtype(f"{REPO}:Q8_0")
    hub.failure = "drop"
    for name in (REPO, f"{REPO}:F16"):
        with refused("check the network", f"or use {REPO}:Q8_0"):
            open_checkpoint(name)


def test_offline_each_revision_keeps_its_own_file_and_main_its_earlier_ones(hub, folder, source):
    first = hub.publish(folder)
    dtype(f"{REPO}:Q8_0"), dtype(f"{REPO}:F16")
    write_gguf(folder / "tiny-Q8_0.gguf", source, "q5_0")
    hub.publish(folder)
    dtype(f"{REPO}:Q8_0")
    write_gguf(folder / "tiny-Q8_0.gguf", source, "q5_1")
    hub.publish(folder, "other")
    dtype(f"{REPO}:Q8_0", "other")
    hub.failure = "drop"
    assert [dtype(f"{REPO}:Q8_0", revision) for revision in (first, None, "other")] == ["q8_0", "q5_0", "q5_1"]
    assert dtype(f"{REPO}:F16") == "f16"


def test_an_absent_tag_or_part_is_an_error_before_any_download(hub, folder):
    (folder / "tiny-Q4_K_M.gguf").unlink()
    (folder / "F16/tiny-F16-00002-of-00002.gguf").unlink()
    hub.publish(folder)
    for tag, phrase in [("", "F16, Q8_0"), (":Q8", "F16, Q8_0"), (":F16", "00002-of"), (":mmproj-F16.gguf", "Q8_0")]:
        with refused(phrase):
            open_checkpoint(REPO + tag)
    assert hub.downloads == []


def test_safetensors_win_without_a_tag(hub, folder, source):
    hub.publish(Path(shutil.copytree(source, folder, dirs_exist_ok=True)))
    assert [dtype(name) for name in (f"{REPO}:Q4_K_M", REPO, folder, f"{folder}:Q8_0")] == [
        "q4_0",
        "f32",
        "f32",
        "q8_0",
    ]


@pytest.mark.parametrize(
    ("spare", "remedy"), [(0, f"use {REPO}:Q8_0"), (-1, f"use {REPO}:Q4_K_M"), (-1e6, "a smaller")]
)
def test_a_file_too_large_for_memory_is_refused_before_it_downloads(hub, folder, monkeypatch, spare, remedy):
    hub.publish(folder)
    available = 200_000_000 + (folder / "tiny-Q8_0.gguf").stat().st_size + spare
    monkeypatch.setattr("foredraft.machine.available_memory", lambda: available)
    with refused(f"{REPO}:F16 needs", remedy):
        open_checkpoint(f"{REPO}:F16")
    assert hub.downloads == []
