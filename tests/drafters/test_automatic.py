"""What draft="auto" picks. No test here reaches the Hub."""

from types import SimpleNamespace

import pytest

from foredraft import LLM, ModelError
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.config import Config
from foredraft.loading.siblings import sibling_of
from tests.support.checkpoints import write_checkpoint

FAMILIES = [
    ("llama", 49_152, 1.7e9, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("llama", 128_256, 8e9, "meta-llama/Llama-3.2-1B-Instruct"),
    ("qwen2", 152_064, 7e9, "Qwen/Qwen2.5-0.5B-Instruct"),
    ("qwen3", 151_936, 8e9, "Qwen/Qwen3-0.6B"),
    ("gpt2", 50_257, 1.5e9, "distilbert/distilgpt2"),
    ("granite", 100_352, 3e9, "ibm-granite/granite-4.0-350m"),
    ("gemma3_text", 262_208, 4e9, "google/gemma-3-270m-it"),
    ("ministral3", 131_072, 13e9, "mistralai/Ministral-3-3B-Instruct-2512-BF16"),
    ("olmo3", 100_278, 7e9, "allenai/OLMo-2-0425-1B-Instruct"),
]
NARROW = {"hidden_size": 8, "num_attention_heads": 2, "head_dim": 4, "n_embd": 8, "n_head": 2}


@pytest.fixture
def load(tmp_path, monkeypatch, caplog):
    """Load a tiny model that claims to be large. `sibling` stands in for whatever is asked of the Hub."""
    caplog.set_level("INFO", "foredraft")

    def load(family="llama", vocab_size=49_152, parameters=1.7e9, weight_bytes=1, sibling=None, **arguments):
        folder, asked, real_load = tmp_path / "target", [], CpuBackend.load

        def inflated(backend, checkpoint, weights, **options):
            model = real_load(backend, checkpoint, weights, **options)
            if checkpoint.name == str(folder) and weights == "original":
                model.parameters, model.weight_bytes = int(parameters), int(weight_bytes)
            return model

        def from_hub(name):
            asked.append(name)
            if sibling is None:
                raise ModelError(f"{name} cannot be reached")
            return open_checkpoint(sibling)

        monkeypatch.setattr(CpuBackend, "load", inflated)
        monkeypatch.setattr("foredraft.loading.drafts.open_checkpoint", from_hub)
        llm = LLM(write_checkpoint(folder, family, vocab_size=vocab_size, **NARROW), threads=1, **arguments)
        return llm, asked

    return load


def drafted(llm):
    """How many tokens were guessed in one round, where lookup has nothing to go on."""
    return llm.generate([5], max_tokens=2, temperature=0, lookahead=1).stats.drafted


@pytest.mark.parametrize(("family", "vocab_size", "parameters", "name"), FAMILIES)
def test_each_family_gets_its_sibling_and_says_so(load, tmp_path, caplog, family, vocab_size, parameters, name):
    llm, asked = load(family, vocab_size, parameters, sibling=write_checkpoint(tmp_path / "sibling", family))
    assert asked == [name]
    assert f"Drafting with {name}" in caplog.text
    assert drafted(llm) == 1


@pytest.mark.parametrize("broken", [False, True], ids=["unreachable", "truncated"])
def test_it_carries_on_when_the_sibling_cannot_be_had(load, tmp_path, caplog, broken):
    sibling = write_checkpoint(tmp_path / "sibling") if broken else None
    if broken:
        (sibling / "model.safetensors").write_bytes(b"\0" * 20)
    llm, _ = load(sibling=sibling)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "without the draft model" in warning and "\n" not in warning
    assert drafted(llm) == 0
    assert llm.generate([5, 6, 5], max_tokens=2, lookahead=1).stats.drafted == 1, "lookup is still there"


def test_a_large_model_with_no_sibling_drafts_with_its_own_copy(load, caplog):
    llm, asked = load("mistral", 300, weight_bytes=14e9)
    assert not asked and "int4 copy" in caplog.text
    assert drafted(llm) == 1


def test_no_copy_is_made_without_the_memory_for_it(load, caplog, monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory_needed", lambda *_, **__: 4_000_000_000)
    monkeypatch.setattr("foredraft.machine.available_memory", lambda: 3_000_000_000)
    llm, _ = load("mistral", 300, weight_bytes=14e9)
    assert "lookup and recycled tokens" in caplog.text
    assert drafted(llm) == 0


def test_an_unreachable_sibling_gives_way_to_the_copy(load, caplog):
    llm, asked = load("qwen3", 151_936, 8e9, weight_bytes=16e9)
    assert asked == ["Qwen/Qwen3-0.6B"] and "Drafting with an int4 copy" in caplog.text
    assert drafted(llm) == 1


@pytest.mark.parametrize(("weight_bytes", "expected"), [(14e9, ["HuggingFaceTB/SmolLM2-135M-Instruct"]), (1e9, [])])
def test_with_no_copy_a_large_model_drafts_with_another_familys(load, tmp_path, monkeypatch, weight_bytes, expected):
    monkeypatch.setattr("foredraft.loading.automatic._LARGEST_SELF_SHARE", 0)
    stranger = write_checkpoint(tmp_path / "stranger", tokenizer="other")
    llm, asked = load("mistral", 300, weight_bytes=weight_bytes, sibling=stranger)
    assert asked == expected and drafted(llm) == len(expected)


def test_a_multimodal_model_gets_its_text_models_sibling():
    config = Config({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, "gemma-3-4b-it")
    assert sibling_of(SimpleNamespace(name="x", config=config), 4 * 10**9, chat=True) == "google/gemma-3-270m-it"


@pytest.mark.parametrize("arguments", [{"parameters": 135e6}, {"draft": "none"}, {"draft": None}, {"draft": "lookup"}])
def test_no_sibling_is_fetched_for_the_smallest_model_or_another_choice(load, arguments):
    llm, asked = load(**arguments)
    assert not asked and drafted(llm) == 0


@pytest.mark.parametrize(
    ("name", "model_type", "vocab_size", "chat", "sibling"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B", "llama", 49_152, False, "HuggingFaceTB/SmolLM2-135M"),
        ("Qwen/Qwen3-8B-Base", "qwen3", 151_936, True, "Qwen/Qwen3-0.6B-Base"),
        ("Qwen/Qwen3-8B-Base+someone/lora", "qwen3", 151_936, True, "Qwen/Qwen3-0.6B-Base"),
        ("google/gemma-4-E4B-it", "gemma4_text", 262_144, True, None),
        ("someone/llama-2", "llama", 32_000, True, None),
        ("someone/llama-without-a-size", "llama", None, True, None),
    ],
)
def test_a_base_model_gets_a_base_sibling_and_a_stranger_none(name, model_type, vocab_size, chat, sibling):
    checkpoint = SimpleNamespace(name=name, config=Config({"model_type": model_type, "vocab_size": vocab_size}, name))
    assert sibling_of(checkpoint, 8 * 10**9, chat=chat) == sibling
