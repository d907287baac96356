"""Tokenizer files that disagree with one another, against AutoTokenizer."""

import json

import pytest
from tokenizers import AddedToken

from foredraft.text.files import read_tokenizer_files
from tests.text import builders

TEXTS = ["the cat", " the <tool> cat </s> a<end>the", "a<tool>t<new> <b><s>the hat<unk> <|endoftext|>"]
CLASSES = {"PreTrainedTokenizerFast": builders.byte_level, "GPT2Tokenizer": builders.byte_level}
CLASSES |= {"Qwen2Tokenizer": builders.byte_level, "LlamaTokenizerFast": builders.prepend}


def write(folder, backend, config, files=(), changes=None):
    """`changes` are to the entries of an added_tokens_decoder that otherwise repeats tokenizer.json."""
    backend.add_tokens([AddedToken("<tool>", normalized=False), AddedToken("<|endoftext|>", special=True)])
    if changes is not None:
        added = backend.get_added_tokens_decoder().items()
        config = config | {"added_tokens_decoder": {i: t.__getstate__() | changes.get(t.content, {}) for i, t in added}}
    builders.write(folder, backend, **config)
    for file, value in dict(files).items():
        (folder / file).write_text(json.dumps(value))
    return folder


def assert_same(folder):
    ours, theirs = builders.load(folder), builders.reference(folder)
    assert read_tokenizer_files(folder, "tiny").special_tokens == theirs.special_tokens_map
    assert ours.vocab_size == len(theirs)
    for text in TEXTS:
        for special in False, True:
            ids = ours.encode(text, add_special_tokens=special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for token in theirs.added_tokens_decoder:
        assert ours.is_text(token) == bool(theirs.decode([token], skip_special_tokens=True))


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({}, {}),
        ({}, {"<tool>": {"lstrip": True, "rstrip": True}}),
        ({}, {"<tool>": {"single_word": True}}),
        ({}, {"<tool>": {"special": True}}),
        ({}, {"<tool>": {"content": "<new>"}}),
        ({}, {"</s>": {"rstrip": True, "special": False}}),
        ({"unk_token": None}, {"<unk>": {"special": False}}),
        ({"eos_token": "<tool>"}, {}),
        ({"additional_special_tokens": ["<tool>", "<new>"]}, {}),
    ],
)
def test_added_tokens_decoder(tmp_path, kind, config, changes):
    assert_same(write(tmp_path, CLASSES[kind](), {"tokenizer_class": kind} | config, changes=changes))


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"image_token": "<b>", "pad_token": "<new>", "unk_token": "<end>"}, {}),
        ({"extra_special_tokens": {"image_token": "<b>"}, "additional_special_tokens": ["<new>"]}, {}),
        ({"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<new>"]}, {}),
        ({"add_bos_token": False, "add_eos_token": True}, {}),
        ({}, {"special_tokens_map.json": {"eos_token": {"content": "<end>", "lstrip": True}}}),
        ({}, {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}}),
        ({"additional_special_tokens": ["<b>"]}, {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}}),
        ({"extra_special_tokens": ["<b>"]}, {"special_tokens_map.json": {"extra_special_tokens": ["<new>"]}}),
        ({"eos_token": "<end>"}, {"added_tokens.json": {"<new>": 401, "<end>": 400}}),
    ],
)
def test_special_tokens_and_the_older_files(tmp_path, kind, config, files):
    assert_same(write(tmp_path, CLASSES[kind](), {"tokenizer_class": kind} | config, files))


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("space", [False, True])
def test_add_prefix_space(tmp_path, kind, space):
    assert_same(write(tmp_path, CLASSES[kind](), {"tokenizer_class": kind, "add_prefix_space": space}))


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "mistral3", "mixtral", "phi3", "phimoe", "granite", "olmo2", "jamba", "ernie4_5"]
)
def test_the_model_type_may_overrule_the_class(tmp_path, model_type):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    assert_same(write(tmp_path, builders.prepend(), config, {"config.json": {"model_type": model_type}}))


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "llama"])
def test_a_model_type_implies_special_tokens(tmp_path, model_type):
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": {}}
    assert_same(write(tmp_path, builders.byte_level(), {}, files))


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_keeps_combining_marks_in_their_words_whatever_its_files_say(tmp_path, model_type):
    files = {"config.json": {"model_type": model_type}}
    assert_same(write(tmp_path, builders.byte_level(), {"tokenizer_class": "Qwen2Tokenizer"}, files))
    ours, theirs = read_tokenizer_files(tmp_path, "tiny").backend, builders.reference(tmp_path).backend_tokenizer
    text = "नमस्ते दुनिया, it's 2026"
    assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)
