"""The drafts, weights and backends that a GGUF model gets."""

import pytest

from foredraft import LLM, ForedraftError
from foredraft.loading import siblings
from foredraft.loading.nearby import copies_of
from foredraft.loading.preview import previews
from tests.support.checkpoints import TOKENIZER_SIZE, write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.stores import Stores, put

SIBLING = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture
def stores(tmp_path, monkeypatch, caplog):
    """Tiny models count as SmolLM2's family."""
    caplog.set_level("INFO", "foredraft")
    monkeypatch.setattr(siblings, "_SIBLINGS", [siblings._Sibling(("llama",), (TOKENIZER_SIZE,), 0, SIBLING, "a/base")])
    return Stores(tmp_path, monkeypatch)


@pytest.fixture
def target(stores, source):
    return write_gguf(stores.home / ".lmstudio/models/a/b/Large-Q8_0.gguf", source, "q8_0")


def greedy(model, **arguments):
    with LLM(model, threads=1, **arguments) as llm:
        return llm.generate([5], max_tokens=8, temperature=0, lookahead=1, ignore_eos=True)


@pytest.mark.parametrize("place", ["beside", "hub", "safetensors", "ollama", "llama.cpp"])
def test_auto_finds_a_sibling_on_the_machine(stores, source, target, caplog, place):
    folder = {"beside": target.parent, "llama.cpp": stores.home / "llama.cpp"}.get(place, stores.home / "upload")
    name = file = write_gguf(folder / "HuggingFaceTB_smollm2-135m-instruct-q4_0.gguf", source, "q4_0")
    if place == "hub":
        stores.cache("someone/SmolLM2-135M-Instruct-GGUF", folder)
        name = "someone/SmolLM2-135M-Instruct-GGUF:Q4_0"
    elif place == "safetensors":
        stores.cache(name := SIBLING, source)
    elif place == "ollama":
        stores.pull("smollm2/135m", model=file)
        name = "ollama:smollm2:135m"
    result = greedy(target)
    assert f"Drafting with {name} and" in caplog.text and result.stats.accepted
    assert result.token_ids == greedy(target, draft="none").token_ids == greedy(target, draft=name).token_ids
    assert {model.name: model.draft for model in previews()}[str(target)] == str(name)


def test_a_copy_that_is_broken_or_has_another_tokenizer_is_passed_over(stores, source, target, caplog):
    other = write_checkpoint(stores.home / "other", tokenizer="other")
    write_gguf(target.with_name("SmolLM2-135M-Instruct-Q8_0.gguf"), other, "q8_0")
    put(target.with_name("SmolLM2-135M-Instruct-Q4_K_M.gguf"), b"GGUF")
    write_gguf(target.with_name("SmolLM2-135M-Instruct-F16.gguf"), source, "f16")
    greedy(target)
    assert "Instruct-F16.gguf and lookup" in caplog.text and "Passing over" in caplog.text


def test_copies_are_known_by_name_and_the_best_draft_comes_first(stores, target):
    names = ["Qwen_Qwen3-0.6B-Q8_0", "Qwen3-0.6B.i1-Q4_K_M", "Qwen3-0.6B-BF16", "Qwen3-0.6B-UD-IQ2_M"]
    for name in [*names, "Qwen3-0.6B-Base-Q8_0", "Qwen3-Embedding-0.6B-Q8_0", "Qwen3-8B-Q8_0"]:
        target.with_name(f"{name}.gguf").touch()
    for place in ("qwen3/0.6b-q8_0", "qwen3/0.6b-base", "qwen3/8b", "hf.co/a/Qwen3-0.6B-GGUF/latest"):
        stores.pull(place)
    found = list(dict.fromkeys(copy.name for copy in copies_of("Qwen/Qwen3-0.6B", target)))
    assert [name.removeprefix(f"{target.parent}/").removesuffix(".gguf") for name in found] == [
        *names[:2],
        "ollama:hf.co/a/Qwen3-0.6B-GGUF:latest",
        "ollama:qwen3:0.6b-q8_0",
        *names[2:],
    ]


def test_only_a_float_file_drafts_with_its_own_copy(target, source, monkeypatch, caplog):
    monkeypatch.setattr("foredraft.loading.automatic._SMALLEST_SELF_DRAFTED", 0)
    monkeypatch.setattr("foredraft.loading.automatic._LARGEST_SELF_SHARE", 9)
    greedy(target)
    assert "lookup and recycled tokens" in caplog.text
    greedy(write_gguf(target.with_name("Large-F16.gguf"), source, "f16"))
    assert "Drafting with an int4 copy" in caplog.text


def test_a_quantised_file_keeps_its_values(target, caplog):
    def scores(**arguments):
        with LLM(target, draft="none", threads=1, **arguments) as llm:
            return llm.generate([5, 6], max_tokens=3, temperature=0, logprobs=2).logprobs

    assert scores(weights="int4") == scores()
    assert caplog.text.count("keeps its values") == 1


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({"draft": "self"}, "quantised already; use auto"),
        ({"backend": "transformers"}, "only on the native backend, or on a GPU with backend 'triton'; drop backend"),
        ({"device": "cuda"}, "drop device"),
        ({"dtype": "bfloat16"}, "drop dtype"),
        ({"tensor_parallel": 2}, "drop tensor_parallel"),
    ],
)
def test_what_a_gguf_file_cannot_do_is_refused(target, arguments, phrase):
    with pytest.raises(ForedraftError, match=phrase):
        LLM(target, **arguments)


def test_a_gpu_is_not_asked_about(target, monkeypatch):
    monkeypatch.setattr("foredraft.machine.has_gpu_driver", lambda: True)
    monkeypatch.setattr("foredraft.loading.placement.Backends.transformers", None)
    assert len(greedy(target, draft="none").token_ids) == 8


def test_a_gguf_file_drafts_for_a_model_on_transformers(source, target):
    assert greedy(source, backend="transformers", draft=target).stats.accepted
    with pytest.raises(ForedraftError, match="drop compile_draft"):
        LLM(source, draft=target, compile_draft=True)
