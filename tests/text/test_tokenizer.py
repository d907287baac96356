import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from foredraft.errors import ModelError, RequestError
from tests.text import builders
from tests.text.builders import BOS, EOS, load, write

FRAGMENTS = ["the", " cat", " ", "  ", "\n", "é", "世", "😀", "<s>", "</s>", "<|im_end|>", "<|endoftext|>", " .", "n't"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


@given(text=TEXTS, special=st.booleans())
def test_encoding_and_decoding_equal_transformers(tokenizer, reference, text, special):
    ids = tokenizer.encode(text, add_special_tokens=special)
    assert ids == reference.encode(text, add_special_tokens=special)
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_size_and_eos_equal_transformers(tokenizer, reference):
    assert (tokenizer.vocab_size, tokenizer.eos_token_id) == (len(reference), reference.eos_token_id)


@pytest.mark.parametrize("kind", ["metaspace", "prepend"])
@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
def test_llama_spacing_equals_transformers(tmp_path, kind, config):
    folder = write(tmp_path, kind, tokenizer_class="LlamaTokenizer", **config)
    ours, theirs = load(folder), builders.reference(folder)
    for text in ("the cat", " the cat", "<s>the cat</s>the hat", "<s> the"):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"300": {"content": "<end>", "special": True, "normalized": False}}},
        {"eos_token": {"__type": "AddedToken", "content": "<end>", "special": True}},
        {"additional_special_tokens": ["<end>"]},
    ],
)
def test_a_token_listed_only_in_the_config_is_added(tmp_path, config):
    folder = write(tmp_path, **config)
    ours, theirs = load(folder), builders.reference(folder)
    assert ours.encode("a<end>") == theirs.encode("a<end>")
    assert ours.encode("a<end>")[-1] == 300
    assert ours.decode(ours.encode("a<end>")) == "a"
    assert ours.eos_token_id == theirs.eos_token_id


@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}])
def test_the_special_tokens_map_counts_as_in_transformers(tmp_path, config):
    (write(tmp_path, **config) / "special_tokens_map.json").write_text('{"eos_token": {"content": "<unk>"}}')
    assert load(tmp_path).eos_token_id == builders.reference(tmp_path).eos_token_id


def test_tokenizer_json_alone_is_enough(tmp_path):
    (write(tmp_path) / "tokenizer_config.json").unlink()
    tokenizer = load(tmp_path)
    assert tokenizer.eos_token_id is None
    assert tokenizer.decode(tokenizer.encode("the cat")) == "the cat"


def test_stored_truncation_and_padding_are_off(tmp_path):
    backend = builders.byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    assert load(write(tmp_path / "a", backend)).encode("x" * 9) == load(write(tmp_path / "b")).encode("x" * 9)


def test_a_lone_surrogate_is_refused(tmp_path):
    with pytest.raises(RequestError, match=r"U\+D83D.*character 2"):
        load(write(tmp_path)).encode("ab\ud83d")


def test_padding_ids_are_ignored(tokenizer):
    padding = [tokenizer.vocab_size, 2**40, -1]
    assert tokenizer.decode([*tokenizer.encode("the cat"), *padding]) == "the cat"
    assert [tokenizer.token_bytes(token) for token in padding] == [b""] * 3


@given(text=st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_token_bytes_spell_characters_that_span_tokens(tokenizer, text):
    ids = list(filter(tokenizer.is_text, tokenizer.encode("x𝄞" + text)))
    assert b"".join(map(tokenizer.token_bytes, ids)).removeprefix(b" ") == tokenizer.decode(ids).encode()


def test_every_token_adds_the_text_that_decoding_gives(tokenizer):
    before = tokenizer.encode("the", add_special_tokens=False)
    for token in filter(tokenizer.is_text, range(tokenizer.vocab_size)):
        assert "the" + tokenizer.token_bytes(token).decode(errors="replace") == tokenizer.decode([*before, token])


@pytest.mark.parametrize("kind", builders.KINDS)
def test_special_and_added_tokens_are_spelled_literally(tmp_path, kind):
    added = {"999": {"content": "<my tool>", "special": False, "normalized": False}}
    tokenizer = load(write(tmp_path, kind, added_tokens_decoder=added))
    assert [tokenizer.token_bytes(t) for t in (BOS, EOS, tokenizer.vocab_size - 1)] == [b"<s>", b"</s>", b"<my tool>"]


@pytest.mark.parametrize(
    ("decoder", "entries", "expected"),
    [
        (decoders.Metaspace(), ["▁cat", "s"], [b" cat", b"s"]),
        (decoders.WordPiece(), ["cat", "##s"], [b" cat", b"s"]),
        (decoders.BPEDecoder(), ["cat", "s</w>"], [b"cat", b"s "]),
        (None, ["cat", "s"], [b" cat", b" s"]),
    ],
)
def test_token_bytes_under_other_decoders(tmp_path, decoder, entries, expected):
    vocab = {entry: index for index, entry in enumerate([*builders.SPECIAL, *entries])}
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    backend.decoder = decoder
    tokenizer = load(write(tmp_path, backend))
    assert [tokenizer.token_bytes(3), tokenizer.token_bytes(4)] == expected


@given(fragment=st.sampled_from([*FRAGMENTS, "=", "-", "\t"]), count=st.integers(1, 300))
def test_max_token_chars_bounds_the_token_count(tokenizer, fragment, count):
    text = fragment * count
    assert len(tokenizer.encode(text, add_special_tokens=False)) * tokenizer.max_token_chars >= len(text)


def test_max_token_chars_allows_for_composition(tmp_path):
    vocab = {entry: index for index, entry in enumerate([*builders.SPECIAL, "é" * 9])}
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    backend.normalizer = normalizers.NFC()
    tokenizer, text = load(write(tmp_path, backend)), "e\u0301" * 9
    assert tokenizer.encode(text, add_special_tokens=False) == [3]
    assert tokenizer.max_token_chars >= len(text)


def test_shares_ids_with(tmp_path):
    def variant(name, *, added=(), edit=lambda vocab: None):
        data = json.loads(builders.metaspace().to_str())
        edit(data["model"]["vocab"])
        backend = tokenizers.Tokenizer.from_str(json.dumps(data))
        backend.add_special_tokens(list(added))
        return load(write(tmp_path / name, backend))

    def shared(one, other):
        assert one.shares_ids_with(other) == other.shares_ids_with(one)
        return one.shares_ids_with(other)

    base, extended = variant("base"), variant("extended", added=["<a>"])
    assert shared(base, variant("same"))
    assert shared(base, extended)
    assert not shared(extended, variant("renamed", added=["<b>"]))
    assert shared(variant("marks", added=["▁▁▁"]), variant("spaces", added=["   "]))
    assert not shared(variant("more marks", added=["▁▁▁▁"]), variant("spaces", added=["   "]))
    assert not shared(base, variant("swapped", edit=lambda vocab: vocab.update(n=vocab["o"], o=vocab["n"])))
    assert not shared(base, variant("larger", edit=lambda vocab: vocab.update(word=len(vocab))))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b'{"version": "1.0", "mod'),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"\xff\xfe\x00"),
        ("tokenizer_config.json", b"{\n"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"x": {}}}'),
        ("tokenizer_config.json", b'{"eos_token": {"content": 3}}'),
        ("tokenizer_config.json", b'{"chat_template": [1]}'),
        ("special_tokens_map.json", b"nonsense"),
        ("chat_template.json", b'{"chat_template": 3}'),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_corrupt_file_is_named_in_one_line(tmp_path, file, content):
    path = write(tmp_path) / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ModelError, match=file) as caught:
        load(tmp_path)
    assert "tiny" in str(caught.value)
    assert "\n" not in str(caught.value)
