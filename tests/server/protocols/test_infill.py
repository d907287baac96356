"""Filling in the middle through each route that offers it, and llama-server's routes for tokens."""

import json

import pytest

from tests.server.protocols.clients import MIDDLE, PREFIX, SUFFIX, served
from tests.server.servers import COMPLETIONS, Parrot, strict_json
from tests.support import scripted

AROUND = {"input_prefix": "def f():", "input_suffix": "\nf()"}
BODY = "\n    a = 1\n    b = 2\nprint(a)\n"


class Filler(Parrot):
    """Gives `reply` after the token that asks for the middle."""

    def _rule(self, history, wrong=False):
        middle = self.tokenizer.special_id(MIDDLE)
        start = history.index(middle) + 1 if middle in history else len(history)
        self.prompt = b"".join(map(self.tokenizer.token_bytes, history[:start])).decode(errors="replace")
        token = [*self.tokenizer.encode(self.reply), *[scripted.EOS] * 8][len(history) - start]
        return scripted.favouring(scripted.other_than(token) if wrong else token, size=self.tokenizer.vocab_size)


@pytest.fixture(scope="module")
def filler(tagged):
    model = Filler(tagged)
    model.reply = BODY
    with served(model.llm, defaults={"temperature": 0}) as model.server:
        yield model


def post(server, path, fields, status=200):
    response = server.fetch(path, fields)
    assert response.status == status, response.text
    return strict_json(response.text)


def infill(filler, stream=False, **fields):
    """The text, and the last event."""
    if not stream:
        return (answer := post(filler.server, "/infill", AROUND | fields))["content"], answer
    text = filler.server.fetch("/infill", AROUND | fields | {"stream": True}).text
    events = [strict_json(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    return "".join(event["content"] for event in events), events[-1]


def test_every_route_asks_for_the_middle_alike(filler):
    server, prefix, suffix = filler.server, *AROUND.values()
    for ask in (
        lambda: infill(filler)[0],
        lambda: infill(filler, stream=True)[0],
        lambda: server.complete(prefix, suffix=suffix, max_tokens=99).choices[0].text,
        lambda: server.ollama.generate("tiny", prefix, suffix).response,
    ):
        filler.prompt = None
        assert ask() == BODY and filler.prompt == f"{PREFIX}{prefix}{SUFFIX}{suffix}{MIDDLE}"


def test_other_files_and_the_line_so_far_come_before_an_empty_suffix(filler):
    infill(filler, input_extra=[{"filename": "a.py", "text": "A = 1"}], prompt=" # b", input_suffix="")
    assert filler.prompt == f"{PREFIX}a.py\nA = 1\n\ndef f(): # b{SUFFIX}{MIDDLE}"
    assert infill(filler, input_prefix="")[0] == BODY and filler.prompt == f"{PREFIX}{SUFFIX}\nf(){MIDDLE}"


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_stop(filler, stream):
    def ending(**fields):
        text, last = infill(filler, stream, **fields)
        return text, last["stop_type"], last["stopping_word"]

    assert ending() == (BODY, "eos", "")
    assert ending(stop=[" = 2"]) == ("\n    a = 1\n    b", "word", " = 2")
    assert ending(n_predict=5) == (filler.tokenizer.decode(filler.tokenizer.encode(BODY)[:5]), "limit", "")
    for lookahead in (0, 6):
        assert ending(n_indent=4, lookahead=lookahead) == ("\n    a = 1\n    b = 2\n", "limit", "")
    assert ending(t_max_predict_ms=1e-9, lookahead=0) == ("\n    a = 1\n", "limit", "")


def test_what_an_editor_plugin_sends(filler):
    wanted = ["content", "timings/predicted_n", "tokens_cached", "absent"]
    fields = {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "cache_prompt": True}
    _, answer = infill(filler, **fields, n_indent=0, t_max_prompt_ms=500, t_max_predict_ms=6e4, response_fields=wanted)
    tokens = [*filler.tokenizer.encode(BODY), scripted.EOS]
    assert list(answer) == wanted[:3] and (answer["content"], answer["timings/predicted_n"]) == (BODY, len(tokens))
    assert infill(filler, n_predict=0, samplers=[])[0] == ""
    assert infill(filler, return_tokens=True)[1]["tokens"] == tokens


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"input_suffix": None}, "input_suffix: field required"),
        ({"n_probs": 3}, "n_probs is not supported"),
        ({"dry_multiplier": 0.8}, "dry_multiplier is not supported"),
        ({"grammar": 'root ::= "a"'}, "grammar is not supported"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(filler, fields, complaint):
    error = post(filler.server, "/infill", AROUND | fields, 400)["error"]
    assert (error["code"], error["type"]) == (400, "invalid_request_error") and complaint in error["message"]


def test_a_suffix_is_refused_with_echo_or_for_too_many_prompts(filler):
    for fields, param in [({"echo": True}, "echo"), ({"prompt": ["a"] * 256, "suffix": "b" * 40_000}, "suffix")]:
        assert post(filler.server, COMPLETIONS, {"prompt": "a", "suffix": "b"} | fields, 400)["error"]["param"] == param


def test_a_model_without_the_tokens_says_so(llm):
    with served(llm) as server:
        assert "middle" in post(server, "/infill", AROUND, 400)["error"]["message"]


def test_tokenize_and_detokenize(filler):
    server, text = filler.server, f"Zürich {MIDDLE}"
    tokens = post(server, "/tokenize", {"content": text})["tokens"]
    assert tokens == filler.tokenizer.encode(text, False) and tokens[-1] == filler.tokenizer.special_id(MIDDLE)
    assert post(server, "/detokenize", {"tokens": tokens}) == {"content": text}
    pieces = post(server, "/tokenize", {"content": "Zü", "with_pieces": True})["tokens"]
    assert [(each["id"], each["piece"]) for each in pieces] == list(zip(tokens, ["Z", [0xC3], [0xBC]], strict=False))
    plain = post(server, "/tokenize", {"content": MIDDLE, "parse_special": False})["tokens"]
    assert len(plain) > 1 and filler.tokenizer.decode(plain) == MIDDLE
    assert post(server, "/tokenize", {"content": ""}) == {"tokens": []}
    assert len(post(server, "/tokenize", {"content": "x" * 5000})["tokens"]) == 5000


@pytest.mark.parametrize(
    ("path", "fields", "complaint"),
    [
        ("/tokenize", {"content": "x" * 1_000_001}, "at most 1000000"),
        ("/tokenize", {"content": "\ud800"}, "unicode"),
        ("/detokenize", {"tokens": [10**6]}, "1000000"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
        ("/detokenize", {"tokens": ["a"]}, "integer"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_bad_text_and_tokens(filler, path, fields, complaint):
    assert complaint in post(filler.server, path, fields, 400)["error"]["message"].lower()
