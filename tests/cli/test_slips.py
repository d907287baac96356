"""A newcomer's mistakes get a word on what to do instead."""

import os
import sys

import pytest

from foredraft import LLM, ModelError
from foredraft.cli.app import run
from foredraft.loading import drafts
from tests.cli.processes import Child


def test_an_unquoted_prompt(cli):
    status, _, err = cli("generate", "Why", "is", "it")
    assert status == 2
    assert "put the prompt in quotes" in err
    assert "quotes" not in cli("chat", "Why", "is", "it").err


def test_a_file_given_as_the_prompt(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("hi")
    flags = ("-m", model, "-d", "none", "--max-tokens", 1)
    assert "--file reads" in cli("generate", "p.txt", *flags).err
    assert "--file reads" not in cli("generate", "q.txt", *flags).err


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [(["Summarise"], "--file -"), (["-f", "p.txt"], "--file -"), (["--input", "p.txt", "--output", "o"], "--input -")],
)
@pytest.mark.parametrize("kind", ["full pipe", "slow pipe", "empty pipe", "file", "/dev/null"])
def test_input_that_is_left_unread_gets_a_notice(arguments, remedy, kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("notes")
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe, os.fdopen(writer, "w") as feed, (tmp_path / "p.txt").open() as file:
        feed.write("notes" if kind == "full pipe" else "")
        if kind != "slow pipe":
            feed.close()
        with open(os.devnull) as null:  # noqa: PTH123
            monkeypatch.setattr(sys, "stdin", {"file": file, "/dev/null": null}.get(kind, pipe))
            run(["generate", "-m", str(tmp_path), *arguments])
            feed.close()
            assert sys.stdin.read() == ("notes" if kind in ("full pipe", "file") else "")
    assert (remedy in capsys.readouterr().err) == (kind in ("full pipe", "slow pipe", "file"))


@pytest.mark.parametrize("flag", ["--regex", "--json-schema"])
def test_a_missing_extra_is_reported_before_the_model_is_fetched(cli, monkeypatch, flag):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert f"{flag} needs llguidance" in cli("generate", "hi", "-m", "./absent", flag, "{}").err


@pytest.mark.parametrize(("name", "phrase"), [("lokup", "did you mean lookup?"), ("./self", "not on the Hub")])
def test_a_misspelt_draft(cli, model, monkeypatch, name, phrase):
    def refuse(name):
        raise ModelError("not on the Hub")

    monkeypatch.setattr(drafts, "open_checkpoint", refuse)
    assert phrase in cli("generate", "hi", "-m", model, "-d", name).err


def test_an_unknown_chat_command_lists_the_commands(model):
    with Child("chat", "-m", model, "-d", "none", "--max-tokens", 2, terminal=["stdin"]) as child:
        child.type(b"/help\n/exit\n")
        err = child.read("stderr")
    assert err.count(b"/clear forgets") == 2
    assert b"tokens/s" not in err


@pytest.mark.parametrize("command", [[], ["generate"], ["chat"], ["serve"], ["bench"], ["check"]])
def test_help_shows_no_value_for_a_switch(cli, command):
    text = cli(*command, "--help").out
    assert "--help" in text and "bool" not in text.lower()


ASKING = {
    "generate": LLM.generate,
    "stream": lambda llm, prompt, **options: list(llm.stream(prompt, **options)),
    "generate_batch": lambda llm, prompt, **options: llm.generate_batch(iter([[70], prompt]), **options),
}


@pytest.mark.parametrize("ask", ASKING.values(), ids=ASKING)
def test_an_empty_reply_to_a_string_is_explained_once(model, caplog, ask):
    with LLM(model, draft="none", threads=1) as llm:
        ending = {"logit_bias": {min(llm._session.eos_ids): 99}}
        ask(llm, [{"role": "user", "content": "hi"}], **ending)
        ask(llm, "hi", max_tokens=1, logit_bias={70: 99})
        assert "only continued" not in caplog.text
        for _ in range(2):
            ask(llm, "hi", **ending)
    assert caplog.text.count("only continued") == 1
