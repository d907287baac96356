import json
import os
import subprocess
import sys

import pytest

from foredraft.checkpoint import open_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.stores import Stores, put


@pytest.fixture
def stores(tmp_path, monkeypatch):
    return Stores(tmp_path, monkeypatch)


def listed(cli):
    return {model["name"]: model for model in map(json.loads, cli("models", "--json").out.splitlines())}


def repository(stores, repo, config, weights="model.safetensors"):
    put(stores.home / repo / weights, b"1234")
    put(stores.home / repo / "tokenizer.json", b"{}")
    stores.cache(repo, put(stores.home / repo / "config.json", json.dumps(config).encode()).parent)


def test_every_store_is_listed_under_names_that_open(cli, stores, model):
    file = write_gguf(stores.home / "upload/tiny-Q8_0.gguf", model, "q8_0")
    write_gguf(stores.home / "upload/F16/tiny-F16.gguf", model, "f16", parts=2)
    stores.cache("owner/tiny", model)
    stores.cache("owner/tiny-GGUF", file.parent)
    stores.pull("tiny/1b", model=file)
    paths = [put(stores.home / path, file.read_bytes()) for path in ("llama.cpp/a.gguf", ".lmstudio/models/a/b/c.gguf")]
    models = listed(cli)
    assert [*models] == [
        "owner/tiny",
        "owner/tiny-GGUF:F16",
        "owner/tiny-GGUF:Q8_0",
        "ollama:tiny:1b",
        *map(str, paths),
    ]
    assert {(model["backend"], model["draft"]) for model in models.values()} == {("native", "recycle")}
    assert models["ollama:tiny:1b"]["size"] == file.stat().st_size
    assert [open_checkpoint(name).name for name in models] == [*models]

    script = "import sys; from foredraft.cli.app import run; run(['models']); assert 'torch' not in sys.modules"
    environment = os.environ | {"HF_HUB_CACHE": str(stores.hub), "HF_HUB_OFFLINE": "1"}
    table = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert [line.split()[0] for line in table.splitlines()] == ["MODEL", *models]


def test_broken_models_are_explained_and_what_is_no_language_model_is_left_out(cli, stores):
    repository(stores, "a/broken", [])
    repository(stores, "a/encoder", {"model_type": "bert", "architectures": ["BertModel"]})
    repository(stores, "a/other", {"model_type": "falcon", "architectures": ["FalconForCausalLM"]})
    repository(stores, "a/unfinished", {"model_type": "llama"}, weights="README.md")
    stores.pull("tiny/1b").write_text("{")
    models = listed(cli)
    assert {name: model["backend"] for name, model in models.items()} == {
        "a/broken": None,
        "a/other": "transformers",
        "ollama:tiny:1b": None,
    }
    assert "JSON object" in models["a/broken"]["problem"] and "manifest is damaged" in cli("models").out


def test_a_name_from_the_disk_stays_one_line_of_text(cli, stores):
    stores.pull("\x1b[2Jtwo\nlines\u202e/1b")
    lines = cli("models").out.splitlines()
    assert len(lines) == 2 and lines[1].isprintable() and lines[1].startswith(r"ollama:\x1b[2Jtwo\nlines\u202e:1b")


def test_an_empty_machine_is_not_an_error(cli, stores):
    status, out, err = cli("models")
    assert (status, out) == (0, "") and "No models" in err


def test_a_run_resumes_under_another_path_to_the_same_file(cli, model, tmp_path, monkeypatch):
    file = write_gguf(tmp_path / "tiny.gguf", model, "q8_0")
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "in.jsonl", b'{"prompt": "one"}\n')
    arguments = ["generate", "--input", "in.jsonl", "--output", "out.jsonl", "--max-tokens", 2, "--threads", 1]
    assert cli(*arguments, "-m", "tiny.gguf").status == 0
    written = (tmp_path / "out.jsonl").read_text()
    assert cli(*arguments, "-m", file).status == 0
    assert (tmp_path / "out.jsonl").read_text() == written
