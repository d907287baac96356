import errno
import os
from pathlib import Path

import pytest
from huggingface_hub import constants

from foredraft.checkpoint import hub as client
from foredraft.checkpoint import open_checkpoint
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.refusals import UNUSABLE, refused
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "upload", shards=2, generation_config={"top_k": 5})


def load(revision=None):
    checkpoint = open_checkpoint(REPO, revision)
    with checkpoint.weights() as weights:
        assert weights.read("lm_head.weight").shape == (300, 64)
    return checkpoint


def test_only_the_files_needed_are_fetched_and_the_weights_last(hub, folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    small = sorted(path.name for path in folder.iterdir() if path.suffix != ".safetensors")
    shards = sorted(path.name for path in folder.glob("*.safetensors"))
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "tiny.gguf", "modeling.py", "README.md"):
        (folder / extra).write_text(extra)
    hub.publish(folder)
    checkpoint = open_checkpoint(REPO)
    assert sorted(hub.downloads) == sorted(path.name for path in checkpoint.folder.path.iterdir()) == small
    assert (checkpoint.name, checkpoint.generation.sampling_defaults) == (REPO, {"top_k": 5})
    checkpoint.weights().close()
    assert hub.downloads[len(small) :] == shards


def test_a_warm_start_is_one_silent_request_and_none_for_a_commit(hub, folder, capfd):
    commit = hub.publish(folder)
    load()
    cold = capfd.readouterr()
    assert f"Downloading the weights of {REPO}" in cold.err and not cold.out
    hub.requests.clear()
    load()
    load(commit)
    assert len(hub.requests) == 1
    assert capfd.readouterr() == ("", "")


def test_weights_come_from_the_commit_that_was_opened(hub, folder):
    hub.publish(folder)
    checkpoint = open_checkpoint(REPO)
    hub.publish(write_checkpoint(folder, shards=2, vocab_size=320))
    with checkpoint.weights() as weights:
        assert weights.shape("lm_head.weight") == (300, 64)


def test_each_revision_is_cached_apart(hub, folder):
    commits = {ref: hub.publish(folder, ref) for ref in ("main", "refs/pr/1")}
    assert {ref: load(ref).folder.path.name for ref in commits} == commits
    hub.failure = "drop"
    assert {ref: load(ref).folder.path.name for ref in commits} == commits


@pytest.mark.parametrize("failure", ["drop", "stall", 401, 429, 503])
def test_the_cache_serves_when_the_hub_does_not(hub, folder, monkeypatch, failure):
    commit = hub.publish(folder)
    load()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.failure = failure
    assert load().folder.path.name == commit


def test_offline_mode_sends_nothing(hub, folder, monkeypatch):
    hub.publish(folder)
    load()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load().generation.sampling_defaults == {"top_k": 5}
    with refused("owner/other", "HF_HUB_OFFLINE"):
        open_checkpoint("owner/other")
    assert hub.requests == []


def test_an_update_takes_over_offline_only_once_it_has_its_weights(hub, folder):
    old = hub.publish(folder)
    load()
    new = hub.publish(write_checkpoint(folder, shards=2, seed=1))
    update = open_checkpoint(REPO)
    hub.failure = "drop"
    assert (update.folder.path.name, load().folder.path.name) == (new, old)
    hub.failure = None
    update.weights().close()
    hub.failure = "drop"
    assert load().folder.path.name == new


def test_uncached_weights_fail_without_retries_when_the_network_is_down(hub, folder):
    hub.publish(folder)
    (load().folder.path / "model-00002-of-00002.safetensors").unlink()
    hub.failure = "drop"
    checkpoint = open_checkpoint(REPO)
    hub.requests.clear()
    with refused("check the network"):
        checkpoint.weights()
    assert hub.requests == []


@pytest.mark.parametrize(
    ("failure", "phrase"),
    [("drop", "check the network"), (403, "not found"), (404, "not found"), (200, "network")],
)
def test_failures_with_nothing_cached_are_explained_without_retries(hub, failure, phrase):
    hub.failure = failure
    with refused(REPO, phrase):
        open_checkpoint(REPO)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("request_for", ["/api/", "config.json", "00002-of"])
def test_a_busy_hub_is_asked_again(hub, folder, status, request_for):
    commit = hub.publish(folder)
    hub.hiccups[request_for] = status
    assert load().folder.path.name == commit
    assert not hub.hiccups


def test_a_hub_that_stays_busy_is_explained(hub):
    hub.failure = 503
    with refused(REPO, "HTTP 503"):
        open_checkpoint(REPO)


def test_additional_chat_templates_are_downloaded_and_work_offline(hub, folder):
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    hub.publish(folder)
    for hub.failure in (None, "drop"):
        tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
        assert load().tokenizer().render_chat([{"role": "user", "content": "hi"}], tools) == "with tools"


def test_a_silent_hub_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.failure = "stall"
    with refused("check the network"):
        open_checkpoint(REPO)


@pytest.mark.parametrize(
    ("name", "revision", "phrase"),
    [
        ("owner/absent", None, "owner/absent was not found"),
        ("absent", None, "give an id like owner/model"),
        ("no spaces", None, "neither a folder nor a Hub id"),
        (REPO, "v9", "no revision 'v9'"),
        *[(REPO, revision, "not a revision") for revision in ("", "../main", "a b", 3)],
    ],
)
def test_unknown_models_and_revisions(hub, folder, name, revision, phrase):
    hub.publish(folder)
    with refused(phrase):
        open_checkpoint(name, revision)


def test_a_gated_model_names_the_licence_page_and_the_login(hub, folder):
    hub.publish(folder)
    hub.gated = True
    with refused(f"{hub.url}/{REPO}", "hf auth login"):
        open_checkpoint(REPO)


@pytest.mark.parametrize(("damage", "phrase"), UNUSABLE)
def test_an_unusable_repository_is_refused_before_its_weights_download(hub, tmp_path, damage, phrase):
    damage(write_checkpoint(tmp_path / "upload"))
    hub.publish(tmp_path / "upload")
    with refused(REPO, phrase):
        open_checkpoint(REPO)
    assert all(file.endswith(".json") for file in hub.downloads)


def test_a_shard_missing_from_the_repository_is_noticed_before_the_others_download(hub, folder):
    (folder / "model-00002-of-00002.safetensors").unlink()
    hub.publish(folder)
    with refused("has no model-00002-of-00002.safetensors"):
        load()
    assert all(file.endswith(".json") for file in hub.downloads)


def test_a_damaged_download_names_the_command_that_repairs_it(hub, folder):
    hub.publish(folder)
    shard = load().folder.path / "model-00001-of-00002.safetensors"
    os.truncate(shard, 5000)
    with refused("truncated", f"`hf download {REPO} {shard.name} --revision main --force-download`"):
        load()


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError("Xet: No space left on device (28)")]
)
def test_a_full_disk_is_named(hub, folder, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    hub.publish(folder)
    checkpoint = open_checkpoint(REPO)
    monkeypatch.setattr(client, "hf_hub_download", fail)
    with refused("disk is full", constants.HF_HUB_CACHE):
        checkpoint.weights()


def test_an_unusable_cache_folder_is_not_blamed_on_the_network(hub, folder):
    hub.publish(folder)
    Path(constants.HF_HUB_CACHE).touch()
    with refused("cannot use the cache"):
        open_checkpoint(REPO)


@pytest.mark.hub
def test_a_real_model():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (checkpoint.config.model_type, checkpoint.generation.eos_token_ids) == ("llama", {2})
    with checkpoint.weights() as weights:
        assert weights.dtype("model.embed_tokens.weight") == "bf16"
        assert weights.read_rows("model.embed_tokens.weight", 49_000, 49_152).shape == (152, 576)
