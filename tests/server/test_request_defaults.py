"""The flags of `serve` that stand in for what a request leaves out."""

import json

import pytest

from foredraft.cli.app import run
from foredraft.cli.request_defaults import DefaultChatFlags
from foredraft.server.hosting import Hosted
from tests.server.servers import Command, Parrot, serving

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ mood }}{% if enable_thinking is false %} at once{% endif %}\n"
)
FLAGS = {"max_tokens": 20, "temperature": 0.5, "top_k": 5, "seed": 3, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def configured(model, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    flags = [part for name, value in FLAGS.items() for part in (f"--{name.replace('_', '-')}", value)]
    flags += ["--chat-template", template, "--no-think", "--chat-template-kwargs", '{"mood": "calm"}']
    with Command(model, *flags) as server:
        yield server


@pytest.mark.parametrize("own", [{}, {"temperature": 0}, {"seed": 0, "max_tokens": 30}])
def test_sampling_flags_fill_in_what_a_request_leaves_out(configured, llm, own):
    assert configured.complete(**own).choices[0].text == llm.generate("Hello", **FLAGS | own).text


@pytest.mark.parametrize(
    ("own", "ending"),
    [
        ({}, "calm at once"),
        ({"chat_template_kwargs": {"mood": "gruff"}}, "gruff at once"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "calm"),
        ({"reasoning_effort": "high"}, "calm"),
    ],
)
def test_chats_go_through_the_given_template_and_its_variables(configured, llm, own, ending):
    reply, expected = configured.chat(extra_body=own), llm.generate(f"user: Hello\n{ending}", **FLAGS)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (
        expected.stats.prompt_tokens,
        expected.text,
    )


def test_thoughts_are_separate_by_default_if_the_server_is_told_so(llm):
    parrot = Parrot(llm._session.tokenizer)
    parrot.reply = "<think>Hmm.</think>Yes."
    defaults = DefaultChatFlags(reasoning_format="separate", reasoning_effort="low", max_reasoning_tokens=99).keywords()
    with serving(parrot.llm, defaults=defaults) as server:
        message = server.chat().choices[0].message
        assert (message.reasoning_content, message.content) == ("Hmm.", "Yes.")
        assert server.chat(extra_body={"reasoning_format": "inline"}).choices[0].message.content == parrot.reply
        assert server.complete("<|turn|>assistant\n", max_tokens=99).choices[0].text == parrot.reply


def test_the_default_limit_gives_way_to_a_requests_minimum():
    hosted = Hosted("tiny", None, None, {"max_tokens": 8})
    assert [hosted.keywords({"min_tokens": least})["max_tokens"] for least in (2, 20)] == [8, 20]


@pytest.mark.parametrize(
    "data",
    [
        (TEMPLATE + "\n").encode(),
        (TEMPLATE + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        (TEMPLATE + "\n").encode("utf-16"),
        json.dumps({"chat_template": TEMPLATE + "\n", "eos_token": "</s>"}).encode(),
    ],
)
def test_a_template_is_read_as_it_was_written(tmp_path, data):
    (path := tmp_path / "template").write_bytes(data)
    assert DefaultChatFlags(chat_template=path).template() == TEMPLATE + "\n"


def test_a_template_that_needs_tools_is_taken_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "template").write_text("{% for tool in tools %}{{ tool }}{% endfor %}" + TEMPLATE)
    assert DefaultChatFlags(chat_template=path).template() == path.read_text()
    assert "A plain chat will fail" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("", "leaves the messages out"),
        ("chatml", "leaves the messages out"),
        ("{{ if .System }}{{ .System }}{{ end }}", "is not valid"),
        ('{"eos_token": "</s>"}', "no single chat_template"),
    ],
)
def test_a_bad_template_is_reported_before_the_model_is_looked_for(capsys, tmp_path, content, message):
    if content is not None:
        (tmp_path / "template").write_text(content)
    assert run(["serve", "-m", str(tmp_path / "missing"), "--chat-template", str(tmp_path / "template")]) == 1
    error = capsys.readouterr().err
    assert message in error and str(tmp_path / "template") in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "-1"], "temperature"),
        (["--top-p", "2"], "top_p"),
        (["--reasoning-format", "deepseek"], "inline, separate"),
        (["--no-think", "--reasoning-effort", "high"], "not both"),
        (["--chat-template-kwargs", "[]"], "--chat-template-kwargs"),
    ],
)
def test_a_bad_default_is_reported_before_the_model_is_looked_for(capsys, tmp_path, flags, message):
    assert run(["serve", "-m", str(tmp_path / "missing"), *flags]) in (1, 2)
    assert message in capsys.readouterr().err
