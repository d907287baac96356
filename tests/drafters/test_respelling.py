"""Guessing text that the conversation holds with other escaping. The models recite, so only the tokenizers are real."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.conversation import turns
from foredraft import LLM
from foredraft.drafters import RespellingSource
from tests.support import scripted
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import Rig, ScriptedModel, favouring, ids, random_text
from tests.support.work import lines_run
from tests.text import builders

PYTHON = next(message["content"] for message in turns()[1].messages if message["role"] == "tool")
MAKEFILE = "".join(
    f'{name}: {name}.c\n\t@echo "café → {name} 😀" <C:\\new\\{name}>\r\n\tcc -o {name} {name}.c\n'
    for name in ("ferry", "harbour", "tide", "anchor", "keel", "mast")
)


def edited(text):
    lines = text.splitlines(keepends=True)
    return "".join([*lines[:4], "# checked\n", *lines[4:9], *lines[11:]])


def plain(text):
    return f"```\n{text}```"


def in_json(text):
    return json.dumps({"path": "a", "content": text}, ensure_ascii=False)


def in_ascii(text):
    return json.dumps({"path": "a", "content": text})


def numbered(text):
    return "".join(f"{number:6}\t{line}" for number, line in enumerate(text.splitlines(keepends=True), 1))


SPELLINGS = {
    "into JSON": (plain, in_json),
    "into ASCII": (plain, in_ascii),
    "out of JSON": (in_json, plain),
    "out of ASCII": (in_ascii, plain),
    "out of Python's repr": (repr, plain),
    "from ASCII to JSON": (in_ascii, in_json),
    "from JSON in JSON": (lambda text: json.dumps(in_json(text), ensure_ascii=False), in_json),
    "from numbered lines": (numbered, plain),
    "from numbered lines into JSON": (numbered, in_json),
    "from numbered lines in JSON": (lambda text: in_json("\n" + numbered(text)), in_json),
}


@pytest.fixture(scope="module", params=["prepend", pytest.param(builders.HUB_MODELS[0], marks=pytest.mark.hub)])
def tokenizer(request, tmp_path_factory):
    if request.param in builders.KINDS:
        return builders.load(builders.write(tmp_path_factory.mktemp(request.param), request.param))
    files = [hf_hub_download(request.param, f"{name}.json") for name in ("config", "tokenizer", "tokenizer_config")]
    return builders.load(Path(files[0]).parent)


def passes(tokenizer, prompt, reply, *, respelling=True):
    """The reply's tokens, and the passes in which a model that is sure of them writes them."""
    text, start, size = tokenizer.encode(prompt + reply), len(tokenizer.encode(prompt)), tokenizer.vocab_size

    def rule(history):
        return favouring(text[min(len(history), len(text) - 1)], size=size)

    model = ScriptedModel(rule, vocab_size=size, max_context=8192)
    rig = Rig(model, "lookup", *[RespellingSource(tokenizer, size)] * respelling, eos_ids=())
    result = rig.greedy(text[:start], max_tokens=len(text) - start)
    assert result.token_ids == text[start:]
    return len(result.token_ids), result.stats.target_calls


@pytest.mark.parametrize("file", [PYTHON, MAKEFILE], ids=["Python", "Makefile"])
@pytest.mark.parametrize(("held", "written"), SPELLINGS.values(), ids=SPELLINGS)
def test_an_edited_file_is_drafted_whatever_its_spellings(tokenizer, file, held, written):
    prompt, reply = f"The file:\n{held(file)}\nEdit it.\n", written(edited(file))
    tokens, calls = passes(tokenizer, prompt, reply)
    assert tokens >= 5 * calls
    assert calls <= passes(tokenizer, prompt, reply, respelling=False)[1]


@pytest.mark.parametrize("spelling", [plain, in_json])
def test_a_copy_in_the_same_spelling_takes_no_more_passes(tokenizer, spelling):
    prompt, reply = f"The file:\n{spelling(MAKEFILE)}\nEdit it.\n", spelling(edited(MAKEFILE))
    assert passes(tokenizer, prompt, reply)[1] <= passes(tokenizer, prompt, reply, respelling=False)[1] + 1


def test_a_file_is_drafted_from_earlier_in_the_same_reply(tokenizer):
    thought = f"I will write:\n{PYTHON}\n"
    before, after = passes(tokenizer, "Go.\n", thought), passes(tokenizer, "Go.\n", thought + in_json(PYTHON))
    assert after[0] - before[0] >= 8 * (after[1] - before[1])


def test_it_comes_with_lookup_and_leaves_a_seeded_reply_alone(tmp_path):
    folder, prompt = write_checkpoint(tmp_path), '"one\\nXYZ\\nQ"\n'
    with LLM(folder, draft="lookup", threads=1) as llm:
        ending = llm.generate(prompt + "one\nXYZ", max_tokens=2, lookahead=1, logit_bias={ids("\n")[0]: 100})
        assert ending.stats.accepted == 1, "plain lookup would guess a backslash"
        drafted, alone = (llm.generate(prompt + "one\n", max_tokens=24, seed=1, lookahead=n) for n in (8, 0))
    assert scripted.output(drafted) == scripted.output(alone)


@dataclass(eq=False)
class Text:
    tokens: list


def opened(tokens, vocab_size=scripted.TOKENIZER_SIZE):
    source, text = RespellingSource(scripted.tokenizer(), vocab_size), Text(tokens)
    source.open(text)
    return source, text


def chain(source, text):
    branch = ()
    while guess := source.hint(text, branch):
        branch += (guess.token,)
    return branch


@settings(max_examples=150)
@given(st.text('ab "\\\n\t/u0é😀\x01', max_size=40), st.booleans(), st.booleans())
def test_guesses_spell_the_rest_as_json_does(rest, is_ascii, is_written_escaped):
    start = 'Öl "x"\nfirst:'
    escaped = [json.dumps(part, ensure_ascii=is_ascii)[1:-1] for part in (start, rest + "$")]
    held, written = ([start, rest + "$"], escaped) if is_written_escaped else (escaped, [start, rest + "$"])
    source, text = opened(ids("".join(held) + "\n"))
    text.tokens += ids(written[0])
    assert scripted.tokenizer().decode(chain(source, text)).startswith(written[1])


@settings(max_examples=100)
@given(
    st.lists(
        st.sampled_from([ids(text) for text in ("\\", "\\u", "d83d", "\\n", "\n", "1\t", "then ")] + [[0], [299]])
        | st.lists(st.integers(0, 310), max_size=2),
        max_size=40,
    ),
    st.integers(0, 40),
)
def test_broken_escapes_and_characters_give_only_ids_that_the_model_has(pieces, prompt_pieces):
    source, text = opened([token for piece in pieces[:prompt_pieces] for token in piece], vocab_size=280)
    for piece in pieces:
        text.tokens += piece
        assert all(0 <= token < 280 for token in chain(source, text))


def test_text_without_escapes_gets_no_guesses_and_next_to_no_work():
    source, text = opened(ids("the cat and the hat\n" * 1000))
    source.hint(text, ())
    text.tokens += ids("the cat and")
    assert lines_run(lambda: source.hint(text, ())) < 80
    assert chain(source, text) == ()


def test_a_round_does_as_much_after_a_long_text_as_after_a_short_one():
    def work(length):
        source, text = opened(random_text(length) + ids(PYTHON))
        text.tokens += ids(in_json(PYTHON)[:200])
        source.hint(text, ())
        text.tokens += ids(in_json(PYTHON)[200:210] + "\n" + in_json(PYTHON)[:300])
        lines = lines_run(lambda: source.hint(text, ()))
        assert len(chain(source, text)) > 32
        return lines

    assert work(100_000) <= 1.1 * work(1000)
