"""Filling in the middle, in each family's spelling."""

import pytest

from foredraft import ContextLengthError, RequestError
from foredraft.text.dialect import Dialect, PromptOptions
from foredraft.text.prompts import prompt_ids
from tests.replies.speakers import ASK, Speaker, parse
from tests.text import builders

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
CODE_LLAMA = ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")


def ids_of(tokenizer, prefix, suffix):
    return prompt_ids(prefix, PromptOptions(suffix=suffix), Dialect(tokenizer), tokenizer.vocab_size, 100)


@pytest.mark.parametrize("kind", ["added", "special"])
@pytest.mark.parametrize(
    "markers",
    [
        QWEN,
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"),
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"),
    ],
)
def test_the_gap_is_filled_up_to_the_family_s_end_marker(markers, kind):
    model, (prefix, suffix, middle, end) = Speaker(**{kind: markers}), markers
    assert model.rig.session.fills_in
    assert model.prompt("def f(", suffix="):") == f"{prefix}def f({suffix}):{middle}"
    assert model.prompt("", suffix="") == prefix + suffix + middle
    for marker in (end, prefix):
        result = model.say(f"<think>x{marker}more", "def f(", suffix="):")
        assert (result.text, parse(result), result.finish_reason) == ("<think>x", ("", "<think>x", []), "stop")
    assert model.say(f"x{end}more", "def f(").text.endswith("more")


def test_a_file_that_spells_markers_stays_text():
    model, code = Speaker(added=QWEN), 'end = "<|fim_middle|><|eos|><|file_sep|>"'
    ids = model.llm.tokenize(code, suffix=code)
    assert sum(token in model.tokenizer.added_ids.values() for token in ids) == 3
    assert model.llm.detokenize(ids) == f"<|fim_prefix|>{code}<|fim_suffix|>{code}<|fim_middle|>"


@pytest.mark.parametrize("kind", ["metaspace", "prepend"])
@pytest.mark.parametrize(("prefix", "suffix"), [("the cat", "the hat"), ("  the", " cat")])
def test_code_llama_has_a_space_before_the_prefix_but_not_the_suffix(tmp_path, kind, prefix, suffix):
    backend = getattr(builders, kind)()
    backend.add_special_tokens(list(CODE_LLAMA))
    ids = ids_of(builders.load(builders.write(tmp_path, backend)), prefix, suffix)
    assert "".join(map(backend.id_to_token, ids)).replace("▁", " ") == f"<s> <PRE> {prefix} <SUF>{suffix} <MID>"


def test_codestral_reads_the_suffix_first(tmp_path):
    backend = builders.metaspace()
    backend.add_special_tokens(["[PREFIX]", "[MIDDLE]", "[SUFFIX]"])
    ids = ids_of(builders.load(builders.write(tmp_path, backend)), "the", "cat")
    assert "".join(map(backend.id_to_token, ids)) == "<s>[SUFFIX]cat[PREFIX]▁the"


def test_mistakes():
    llm = Speaker(added=QWEN).llm
    for prompt in (ASK, [5, 6]):
        with pytest.raises(RequestError, match="as a string"):
            llm.generate(prompt, suffix="")
    with pytest.raises(ContextLengthError):
        llm.generate("a", suffix="b" * 100_000)
