"""The older route, which evaluation harnesses use."""

import math
from unittest import mock

import pytest
from openai.types import Completion

from foredraft import LLM
from tests.server.servers import CHAT, COMPLETIONS, HELLO, serving, strict_json
from tests.support.scripted import Rig, babbling
from tests.text import builders

ENDLESS = {"extra_body": {"ignore_eos": True}}


def test_a_completion_is_the_librarys_and_has_sixteen_tokens_by_default(server, llm):
    reply = Completion.model_validate(server.complete(seed=1, logprobs=1, **ENDLESS).to_dict(), strict=True)
    assert reply.choices[0].text == llm.generate("Hello", seed=1, max_tokens=16, ignore_eos=True).text
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_choices_go_prompt_by_prompt(server):
    prompts = ["One", "Two and two"]
    reply = server.complete(prompts, n=2, seed=2, **ENDLESS)
    alone = [server.complete(prompt, n=2, seed=2, **ENDLESS) for prompt in prompts]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(choice.text for each in alone for choice in each.choices)
    )
    assert reply.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_lists_of_token_ids(server, llm, max_tokens):
    prompts = [[50, 60, 70, 80], [90], list(range(100, 250))]
    reply = server.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = llm.generate(prompt, max_tokens=max_tokens, temperature=0, logprobs=1, prompt_logprobs=1)
        scores, found = expected.prompt_logprobs[1:] + expected.logprobs, choice.logprobs
        assert len(found.tokens) == len(found.text_offset) == len(prompt) + max_tokens
        assert found.token_logprobs == [None, *(score.logprob for score in scores)]
        assert found.top_logprobs[0] is None
        assert [max(top.values()) for top in found.top_logprobs[1:]] == [max(score.top.values()) for score in scores]
        assert [top[name] for name, top in zip(found.tokens[1:], found.top_logprobs[1:], strict=True)] == [
            score.logprob for score in scores
        ]


def test_an_end_token_keeps_its_place_in_the_arrays(server):
    """A harness drops the last entry, taking it for the one token that it asked for."""
    (choice,) = server.complete([50, 60], echo=True, logprobs=0, max_tokens=1, logit_bias={"1": 100}).choices
    assert choice.logprobs.tokens[2:] == ["<|eos|>"] and choice.finish_reason == "stop"


def test_offsets_point_at_the_tokens(server):
    prompt = "the <|turn|>café"
    (choice,) = server.complete(prompt, echo=True, logprobs=0, seed=3, extra_body={"regex": "[a-z ]{12}"}).choices
    assert choice.text.startswith(prompt) and len(choice.text) == len(prompt) + 12
    assert [name for name in choice.logprobs.tokens if name.startswith("bytes:")] == ["bytes:\\xc3", "bytes:\\xa9"]
    for name, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith("é" if name.startswith("bytes:") else name, offset)


@pytest.mark.parametrize(("echo", "logprobs"), [(False, None), (False, 2), (True, None), (True, 2)])
def test_a_stream_adds_up_to_the_whole(server, echo, logprobs):
    fields = {"echo": echo, "logprobs": logprobs, "seed": 4, **ENDLESS}
    (whole,) = server.complete(**fields).choices
    parts = [chunk.choices[0] for chunk in server.complete(stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    if logprobs:
        for name, values in whole.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_token_ids_get_no_bos_where_text_does(tmp_path, model):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(model / name)
    with LLM(builders.write(tmp_path), draft="none", threads=1) as llm, serving(llm) as server:
        text, ids = (server.complete(p, echo=True, logprobs=0, max_tokens=0).choices[0] for p in ("the cat", [9, 10]))
        refusal = server.fetch(CHAT, {"messages": HELLO})
    assert (text.text, text.logprobs.tokens[0], text.logprobs.text_offset[:2]) == ("the cat", "<s>", [0, 0])
    assert len(ids.logprobs.tokens) == 2 and "<s>" not in ids.logprobs.tokens
    assert refusal.status == 400 and "no chat template; use /v1/completions" in refusal.text


def test_minus_infinity_is_valid_json():
    llm = Rig(babbling(among=[50, 51])).llm
    assert llm.generate([50, 60], max_tokens=0, prompt_logprobs=0).prompt_logprobs[1].logprob == -math.inf
    with serving(llm) as server:
        scored = server.fetch(COMPLETIONS, {"prompt": [50, 60], "echo": True, "logprobs": 3, "max_tokens": 1})
        chat = server.fetch(CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "max_tokens": 1})
    assert strict_json(scored.text)["choices"][0]["logprobs"]["token_logprobs"][1] == -9999
    assert strict_json(chat.text)["choices"][0]["logprobs"]["content"][0]["top_logprobs"][2]["logprob"] == -9999


def test_the_choices_of_a_request_share_what_is_slow_to_prepare():
    llm = Rig(babbling()).llm
    grammars = llm._session._preparer._grammars
    fields = {"prompt": ["One", "Two"], "n": 3, "regex": "[a-z]{9}", "prediction": {"content": "abcdefghi"}}
    with (
        serving(llm) as server,
        mock.patch.object(grammars, "compile", wraps=grammars.compile) as compiled,
    ):
        assert len(strict_json(server.fetch(COMPLETIONS, fields).text)["choices"]) == 6
    assert compiled.call_count == 1
