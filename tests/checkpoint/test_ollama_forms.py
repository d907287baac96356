"""Files with the keys of Ollama's converter, as its source and its own compatibility layer describe them."""

import numpy as np
import pytest

from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.gguf.header import Header
from foredraft.checkpoint.gguf.ollama_forms import in_usual_form
from foredraft.models import graph_for
from tests.support.checkpoints import BOS, TOKENIZER_SIZE, write_checkpoint
from tests.support.gguf_files import vocabulary_metadata, write_file

SIZES = {"block_count": 6, "embedding_length": 64, "feed_forward_length": 64, "attention.head_count": 4}
EPSILON = {"attention.layer_norm_rms_epsilon": 1e-5}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return vocabulary_metadata(write_checkpoint(tmp_path_factory.mktemp("source"), chat_template=False))


@pytest.fixture
def opened(tmp_path, vocabulary):
    def opened(architecture, keys, rows=TOKENIZER_SIZE, tensor=None):
        own = {f"{architecture}.{key}": value for key, value in ({"context_length": 131_072} | SIZES | keys).items()}
        tensors = {"token_embd.weight": np.zeros((rows, 64))} | ({tensor: np.zeros(4)} if tensor else {})
        metadata = {"general.architecture": architecture} | own | vocabulary
        checkpoint = open_checkpoint(write_file(tmp_path / "model.gguf", metadata, tensors))
        assert graph_for(checkpoint.config).parameters
        return checkpoint

    return opened


@pytest.mark.parametrize(
    ("keys", "tensor", "factor"),
    [
        ({}, None, 8),
        (EPSILON, "v.post_layernorm.weight", 8),
        ({"context_length": 32_768}, None, None),
        (EPSILON, None, None),
    ],
)
def test_only_ollamas_larger_gemma_3_gets_the_rope_scaling_that_it_left_out(opened, keys, tensor, factor):
    config = opened("gemma3", keys | {"attention.sliding_window": 8}, tensor=tensor).config
    assert config.get("rope_parameters")["full_attention"].get("factor") == factor


def test_gemma_3_gets_a_chat_template_and_loses_the_token_without_a_row(opened):
    tokenizer = opened("gemma3", {"attention.sliding_window": 8}, rows=TOKENIZER_SIZE - 1).tokenizer()
    turns = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Hello"), ("user", "Bye")]
    assert tokenizer.render_chat([{"role": role, "content": text} for role, text in turns]) == (
        f"{BOS}<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
    assert tokenizer.vocab_size == TOKENIZER_SIZE - 1


def test_ministral_3_and_olmo_3_are_read_under_ollamas_keys(opened):
    yarn = {"type": "yarn", "factor": 16.0, "original_context_length": 8192, "beta_fast": 24.0, "mscale_all_dim": 1.0}
    keys = {f"rope.scaling.{key}": value for key, value in yarn.items()} | {"rope.scaling_beta": 0.1}
    rope = opened("mistral3", EPSILON | keys).config.get("rope_parameters")
    assert (rope["beta_fast"], rope["mscale_all_dim"], rope["llama_4_scaling_beta"]) == (24, 1, 0.1)
    assert opened("olmo3", EPSILON | {"attention.sliding_window": 8}).config.model_type == "olmo3"


@pytest.mark.parametrize(
    ("architecture", "keys", "key", "expected"),
    [
        ("llama", {"tokens": [""] * 128_009 + ["<|eot_id|>"], "pre": "default"}, "pre", "llama-bpe"),
        ("llama", {"tokens": [""] * 128_009 + ["<|eot_id|>"], "pre": "smaug-bpe"}, "pre", "smaug-bpe"),
        ("llama", {"tokens": 7, "pre": "default"}, "pre", "default"),
        ("gemma4", {"model": "llama", "merges": ["a b"]}, "model", "gemma4"),
    ],
)
def test_a_mislabelled_tokenizer_gets_its_name(architecture, keys, key, expected):
    metadata = {"general.architecture": architecture} | {f"tokenizer.ggml.{own}": value for own, value in keys.items()}
    assert in_usual_form(Header(metadata, {})).metadata[f"tokenizer.ggml.{key}"] == expected
