"""A sparse model reads few of its experts for each token, but needs room for all."""

from foredraft import LLM
from tests.checkpoint.mock_hub import REPO
from tests.checkpoint.refusals import refused
from tests.native.models import edit_config
from tests.support.checkpoints import write_checkpoint


def test_all_experts_count_before_any_weights_are_fetched(hub, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", "mixtral", dtype="bf16", num_local_experts=2)
    # 2 layers of 128 experts of 3 matrices make 12.9 GB. The two experts that a token uses make 0.2 GB.
    hub.publish(edit_config(folder, num_local_experts=128, hidden_size=2048, intermediate_size=4096))
    monkeypatch.setattr("foredraft.machine.available_memory", lambda: 5_500_000_000)
    with refused(f"{REPO} needs 13.", "use int4 weights"):
        LLM(REPO, draft="none")
    assert "config.json" in hub.downloads and not any(file.endswith(".safetensors") for file in hub.downloads)
