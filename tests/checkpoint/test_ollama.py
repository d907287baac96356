import json

import pytest

from foredraft import LLM, ForedraftError
from foredraft.checkpoint import open_checkpoint
from foredraft.loading.opened import end_tokens
from tests.checkpoint.refusals import refused
from tests.support.checkpoints import BOS, EOS, write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.stores import Stores

QUESTION = [{"role": "user", "content": "hi"}]
GO_TEMPLATE = "<user>{{ .Prompt }}</user>"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def file(source):
    return write_gguf(source / "tiny.gguf", source)


@pytest.fixture
def stores(tmp_path, monkeypatch):
    return Stores(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("place", "typed", "name"),
    [
        ("tiny/latest", "tiny", "tiny:latest"),
        ("tiny3.2/3b-q4_K_M", "Tiny3.2:3b-q4_k_m", "tiny3.2:3b-q4_K_M"),
        ("tiny/1b", "registry.ollama.ai/library/tiny:1b", "tiny:1b"),
        ("someone/tiny/latest", "someone/tiny", "someone/tiny:latest"),
        ("hf.co/owner/Tiny-GGUF/Q8_0", "hf.co/owner/Tiny-GGUF:Q8_0", "hf.co/owner/Tiny-GGUF:Q8_0"),
        ("host:5000/owner/tiny/latest", "host:5000/owner/tiny", "host:5000/owner/tiny:latest"),
    ],
)
def test_a_model_is_read_in_place(stores, file, place, typed, name):
    stores.pull(place, model=file)
    checkpoint = open_checkpoint(f"ollama:{typed}")
    assert (checkpoint.name, checkpoint.gguf_file.parent) == (f"ollama:{name}", stores.ollama / "blobs")


def test_the_store_is_at_home_by_default(stores, file, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    stores.ollama = stores.home / ".ollama/models"
    stores.pull("tiny/latest", model=file)
    assert open_checkpoint("ollama:tiny").gguf_file.is_relative_to(stores.ollama)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("tiny", "use ollama:tiny:3b"), ("other", "`ollama pull other`"), ("../tiny:3b", "has no"), ("", "not a name")],
)
def test_an_absent_model_is_explained(stores, file, name, phrase):
    stores.pull("tiny/3b", model=file)
    with refused(phrase):
        open_checkpoint(f"ollama:{name}")


def test_parameters_are_applied_or_named(stores, file, caplog):
    params = {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.1, "presence_penalty": 1.5, "num_ctx": 4096}
    params |= {"mirostat": 0, "num_predict": 128, "stop": [EOS, BOS, "User:"]}
    stores.pull("tiny/latest", model=file, params=params, messages=QUESTION, license="MIT", projector="pixels")
    with LLM("ollama:tiny", threads=1) as llm:
        expected = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "presence_penalty": 1.5}
        assert llm.sampling_defaults == expected
        assert llm.generate(QUESTION, max_tokens=2, ignore_eos=True).token_ids
    ignored, stops = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert "sets num_predict, a messages layer, which" in ignored and "stops at 'User:', which" in stops
    checkpoint = open_checkpoint("ollama:tiny")
    tokenizer = checkpoint.tokenizer()
    assert end_tokens(checkpoint, tokenizer) >= {tokenizer.special_id(EOS), tokenizer.special_id(BOS)}


def test_the_system_prompt_begins_a_chat_that_has_none(stores, file):
    system = 'You\'re a "developer" \\ {{ 1 }} {% é 🦙\r\n'
    stores.pull("tiny/latest", model=file, system=system, template=GO_TEMPLATE)
    ollama, plain = open_checkpoint("ollama:tiny").tokenizer(), open_checkpoint(file).tokenizer()
    assert ollama.render_chat(QUESTION) == plain.render_chat([{"role": "system", "content": system}, *QUESTION])
    for role in ("system", "developer"):
        own = [{"role": role, "content": "Be brief."}, *QUESTION]
        assert ollama.encode_chat(own, None, 256) == plain.encode_chat(own, None, 256)


@pytest.mark.parametrize(
    ("layers", "is_for_chat"),
    [({"template": GO_TEMPLATE}, True), ({"config": {"renderer": "x"}}, True), ({"template": "{{ .Prompt }}"}, False)],
)
def test_a_chat_model_with_only_ollamas_template_is_not_taken_for_a_base_model(stores, source, layers, is_for_chat):
    file = write_gguf(stores.home / "bare.gguf", source, metadata={"tokenizer.chat_template": None})
    stores.pull("tiny/latest", model=file, **layers)
    with LLM("ollama:tiny", threads=1) as llm:
        assert llm.has_chat_template == is_for_chat and llm.tokenize("raw")
        with pytest.raises(ForedraftError, match="GGUF file from the Hub" if is_for_chat else "no chat template"):
            llm.tokenize(QUESTION)


@pytest.mark.parametrize(
    ("layers", "phrase"),
    [
        ({"adapter": "lora"}, "LoRA adapter"),
        ({"model": None, "tensor": "mlx"}, "no GGUF weights"),
        ({"model": "text"}, "begin as a GGUF file"),
        ({"params": "{"}, "params layer is damaged"),
        ({"params": {"top_p": 7}}, "top_p in its parameters"),
        ({"params": {"stop": "x"}}, "list of strings"),
    ],
)
def test_what_cannot_be_run_is_refused(stores, file, layers, phrase):
    stores.pull("tiny/latest", **{kind: value for kind, value in ({"model": file} | layers).items() if value})
    with refused("ollama:tiny:latest", phrase):
        open_checkpoint("ollama:tiny")


@pytest.mark.parametrize("digest", ["../tiny.gguf", "sha256:../../tiny.gguf", "sha256:" + "0" * 64, None, 7])
def test_a_digest_must_name_a_blob(stores, file, digest):
    path = stores.pull("tiny/latest", model=file)
    (stores.ollama / "tiny.gguf").write_bytes(file.read_bytes())
    manifest = json.loads(path.read_text())
    manifest["layers"][0]["digest"] = digest
    path.write_text(json.dumps(manifest))
    with refused("`ollama pull tiny:latest`"):
        open_checkpoint("ollama:tiny")


@pytest.mark.parametrize("text", ["", "[]", '{"layers": 3}', '{"layers": [3]}', pytest.param("[" * 100_000, id="deep")])
def test_a_damaged_manifest_is_explained(stores, file, text):
    stores.pull("tiny/latest", model=file).write_text(text)
    with refused("manifest is damaged"):
        open_checkpoint("ollama:tiny")
