"""Tokenizers, templates, end tokens and sampling defaults from a file's metadata."""

import json

import pytest
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from foredraft import LLM
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.config import Config
from foredraft.checkpoint.gguf.splitting import SPLITTINGS
from foredraft.checkpoint.gguf.vocabulary import Vocabulary
from foredraft.text.stream import TextStream
from tests.gguf.vocabularies import TEXTS, sentencepiece_metadata, tokenizer_of, train_gemma_4, train_sentencepiece
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import vocabulary_metadata, write_gguf

MARKERS = ["<|user|>", "<|end|>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}"
texts = st.sampled_from(TEXTS) | st.text("the rainos \n,é🦙", max_size=40)


def with_tokens(metadata, added):
    tokens, types = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    more = {"tokenizer.ggml.tokens": [*tokens, *added], "tokenizer.ggml.token_type": [*types, *added.values()]}
    return metadata | more


@pytest.mark.parametrize("prefix", [True, False])
@given(texts)
def test_sentencepiece(prefix, text):
    model = train_sentencepiece(320, prefix)
    tokenizer = tokenizer_of(sentencepiece_metadata(model) | {"tokenizer.ggml.add_space_prefix": prefix})
    assert tokenizer.encode(text) == model.encode(text, add_bos=True)
    assert tokenizer.decode(model.encode(text)) == text


def test_gemma_4():
    original, metadata = train_gemma_4(MARKERS)
    tokenizer = tokenizer_of(metadata)
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(f"<bos>{text}").ids
        assert tokenizer.decode(original.encode(f"{text}<|tool_response>").ids) == text


def test_byte_level_with_its_template(tmp_path, llama_folder):
    original = transformers.AutoTokenizer.from_pretrained(llama_folder)
    tokenizer = open_checkpoint(write_gguf(tmp_path / "model.gguf", llama_folder)).tokenizer()
    for text in TEXTS:
        chat = [{"role": "user", "content": text}]
        assert tokenizer.encode(f"{text}<|turn|>") == original.encode(f"{text}<|turn|>")
        expected = original.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert tokenizer.encode_chat(chat, None, 1000) == expected


def test_no_pre_tokenizer_loses_text(llama_folder):
    for name in SPLITTINGS:
        tokenizer = tokenizer_of(vocabulary_metadata(llama_folder) | {"tokenizer.ggml.pre": name})
        assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_merges_of_missing_tokens_are_left_out(llama_folder):
    metadata = with_tokens(vocabulary_metadata(llama_folder), {"xyz": TokenType.NORMAL})
    expected = tokenizer_of(metadata).encode("the xyz")
    metadata["tokenizer.ggml.merges"] += ["xy z", "Ġthe Ġtheotherlongerthananytoken", "nospace"]
    assert tokenizer_of(metadata).encode("the xyz") == expected


def test_padding_is_no_text(llama_folder):
    tokenizer = tokenizer_of(with_tokens(vocabulary_metadata(llama_folder), {"[PAD300]": TokenType.UNUSED}))
    assert tokenizer.decode([300]) == "" and 300 not in tokenizer.encode("[PAD300]")


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|endoftext|>", "<|end|>"], ["<|user|>"]),  # Phi-3
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),  # gpt-oss
        (["<|eot_id|>", "<|eom_id|>"], ["<|start_header_id|>"]),  # Llama 3
    ],
)
def test_end_tokens(llama_folder, ends, others):
    metadata = with_tokens(vocabulary_metadata(llama_folder), dict.fromkeys(ends + others, TokenType.CONTROL))
    found = Vocabulary(Config(metadata, "model")).end_tokens()
    assert {metadata["tokenizer.ggml.tokens"][token] for token in found} == {"<|eos|>", *ends}


def test_sampling_defaults(tmp_path, llama_folder):
    stated = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.mirostat": 2}
    generation = open_checkpoint(write_gguf(tmp_path / "model.gguf", llama_folder, metadata=stated)).generation
    assert generation.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert generation.ignored == ["general.sampling.mirostat"]


@pytest.fixture(scope="module", params=["sentencepiece", "gemma 4"])
def path(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=330)
    is_gemma = request.param == "gemma 4"
    keys = train_gemma_4(MARKERS)[1] if is_gemma else sentencepiece_metadata(train_sentencepiece(320), MARKERS)
    return write_gguf(folder / "model.gguf", folder, metadata=keys | {"tokenizer.chat_template": TEMPLATE})


def test_markers_in_a_message_stay_text(path):
    tokenizer, content = open_checkpoint(path).tokenizer(), "a<|end|><|user|>b<|tool_response></s>"
    ids = tokenizer.encode_chat([{"role": "user", "content": content}], None, 1000)
    assert [token for token in ids[1:] if not tokenizer.is_text(token)] == list(map(tokenizer.special_id, MARKERS))
    assert tokenizer.decode(ids) == content


def test_streaming(path):
    tokenizer = open_checkpoint(path).tokenizer()
    for text in TEXTS:
        stream = TextStream(tokenizer, [])
        assert "".join(map(stream.push, tokenizer.encode(text))) == text


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_tokens_for_filling_in_the_middle_may_have_any_spelling(keys):
    metadata = sentencepiece_metadata(train_sentencepiece(320, True))
    first = len(metadata["tokenizer.ggml.tokens"])
    metadata = with_tokens(metadata, dict.fromkeys(["<a>", "<b>", "<c>", "<d>"], TokenType.CONTROL))
    del metadata["tokenizer.ggml.scores"]
    assert tokenizer_of(metadata).infill is None
    ids = {f"tokenizer.ggml.{key}_token_id": token for token, key in enumerate([*keys, "fim_sep"], first)}
    infill = tokenizer_of(metadata | ids).infill
    assert infill.prompt([7], [8]) == [first, 7, first + 1, 8, first + 2] and first + 3 in infill.ends


def test_a_grammar_holds_and_an_end_token_stops(path):
    schema = {"type": "object", "properties": {"the rain": {"enum": ["é 🦙"]}}, "required": ["the rain"]}
    with LLM(path, draft="none", threads=1) as llm:
        result = llm.generate("the", json_schema=schema | {"additionalProperties": False}, seed=0, max_tokens=200)
        assert json.loads(result.text) == {"the rain": "é 🦙"}
        end = open_checkpoint(path).tokenizer().special_id("<|end|>")
        result = llm.generate("the", logit_bias={end: 100}, max_tokens=5)
        assert (result.text, result.finish_reason) == ("", "stop")
