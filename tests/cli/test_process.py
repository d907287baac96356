"""Signals, pipes and terminals, which only a real process shows."""

import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.cli.progress import PrefillBar
from foredraft.cli.terminal import Output
from tests.cli.processes import READY, Child
from tests.support.checkpoints import write_checkpoint

EVERYTHING = ("stdin", "stdout", "stderr")


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Flags for a reply of "cccc..." that outlasts any test."""
    folder = write_checkpoint(tmp_path_factory.mktemp("endless"), max_position_embeddings=100_000)
    return ("-m", folder, "-d", "none", "--backend", "native", "--threads", 1, "--logit-bias", "70=99")


class Terminal(io.TextIOWrapper):
    def __init__(self, encoding="utf-8"):
        super().__init__(io.BytesIO(), encoding, write_through=True)

    def isatty(self):
        return True


def test_help_does_not_import_the_engine():
    with Child("generate", "--help", python=["-X", "importtime"]) as child:
        out, err = child.process.communicate()
    assert b"--show-drafts" in out
    assert b"typer" in err
    assert not re.search(rb"\| +(numpy|tokenizers|huggingface_hub|jinja2)\n", err)


@pytest.mark.parametrize("module", [b"typer", b"numpy"])
def test_ctrl_c_during_imports(endless, module):
    with Child("generate", "hi", *endless, python=["-X", "importtime"], stdin=subprocess.DEVNULL) as child:
        child.read("stderr", until=module)
        child.interrupt()
        assert b"Traceback" not in child.read("stderr")
        assert child.wait() == 130


def test_ctrl_c_during_a_reply(endless):
    with Child("generate", "hi", *endless, stdin=subprocess.DEVNULL) as child:
        child.read("stdout", until=b"ccc")
        child.interrupt()
        assert (child.wait(), child.read("stderr")) == (130, b"")


def test_a_closed_pipe_ends_quietly(endless):
    with Child("generate", "hi", *endless, stdin=subprocess.DEVNULL) as child:
        child.read("stdout", until=b"ccc")
        child.process.stdout.close()
        assert (child.wait(), child.read("stderr")) == (141, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line(endless):
    with (
        Path("/dev/full").open("wb") as full,
        Child("generate", "hi", *endless, stdout=full, stdin=subprocess.DEVNULL) as child,
    ):
        assert child.read("stderr") == b"error: cannot write the output: No space left on device\n"
        assert child.wait() == 1


def test_no_prompt_on_a_terminal_is_an_error(model):
    with Child("generate", "-m", model, terminal=["stdin"]) as child:
        assert child.read("stderr").startswith(b"error: no prompt")
        assert child.wait() == 2


def test_the_figures_get_their_own_line_in_a_shared_pipe(endless):
    with Child(
        "generate", "hi", *endless, "--max-tokens", 3, stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL
    ) as child:
        assert child.read("stdout").startswith(b"ccc\n3 tokens")


def test_a_pipe_gets_utf8_in_an_ascii_locale(model, llm):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    expected = llm.generate("é世", seed=1, temperature=3, max_tokens=200, ignore_eos=True).text
    assert not expected.isascii()
    flags = ("--raw", "--seed", 1, "--temperature", 3, "--max-tokens", 200, "--ignore-eos", "--threads", 1)
    with Child("generate", "é世", "-m", model, *flags, env=env) as child:
        assert child.read("stdout") == expected.encode()


@pytest.mark.parametrize(
    ("env", "expected"), [({}, b"\x1b[32mcc\x1b[0m\x1b[34mc\x1b[0m"), ({"NO_COLOR": "1"}, b"cc<<c>>")]
)
def test_show_drafts_on_a_terminal(model, env, expected):
    flags = ("-m", model, "-d", model, "--lookahead", 2, "--logit-bias", "70=99", "--max-tokens", 9, "--threads", 1)
    with Child("generate", "hi", *flags, "--show-drafts", terminal=EVERYTHING, env=env) as child:
        screen = child.read()
    assert expected in screen
    assert (b"\x1b" in screen) == (not env)


def test_ctrl_c_in_a_chat_stops_the_reply_and_ctrl_d_leaves(endless):
    with Child("chat", *endless, terminal=EVERYTHING) as child:
        for _ in range(2):
            child.read(until=b">>> ")
            child.type(b"hello\n")
            child.read(until=b"ccc")
            child.interrupt()
        assert b"stopped" in child.read(until=b">>> ")
        child.type(b"\x04")
        assert b"Traceback" not in child.read()
        assert child.wait() == 0


def test_a_stopped_reply_stays_in_the_conversation(tmp_path):
    template = "{{ raise_exception(messages[0].content ~ '/' ~ messages[1].content[:6]) if messages[1] else 'x' }}"
    folder = write_checkpoint(tmp_path, chat_template=template, max_position_embeddings=100_000)
    with Child(
        "chat", "-m", folder, "-d", "none", "--backend", "native", "--threads", 1, "--logit-bias", "70=99"
    ) as child:
        child.process.stdin.write(b"hello\nagain\n")
        child.read("stdout", until=b"c" * 6)
        child.interrupt()
        assert child.read("stderr").endswith(b"hello/cccccc\n")


def test_a_typed_chat_keeps_its_prompt_off_a_redirected_stdout(endless):
    with Child("chat", *endless, "--max-tokens", 3, terminal=["stdin", "stderr"]) as child:
        child.read(until=b">>> ")
        child.type(b"hello\n")
        child.read(until=READY)
        child.interrupt()
        assert (child.wait(), child.read("stdout")) == (130, b"ccc\n")


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é"), ("ascii", "?")])
def test_a_terminal_shows_control_characters_and_markup_as_text(monkeypatch, encoding, accent):
    monkeypatch.setattr(sys, "stdout", Terminal(encoding))
    Output().write("[bold]é\x1b]0;title\x07\x9b2J\r\n\tend")
    assert sys.stdout.buffer.getvalue().decode() == f"[bold]{accent}\\x1b]0;title\\x07\\x9b2J\n\tend"


@pytest.mark.parametrize(
    ("terminal", "steps", "shown"), [(True, [10, 20], True), (True, [], False), (False, [10], False)]
)
def test_the_prefill_bar_needs_a_terminal_and_a_long_prompt(monkeypatch, terminal, steps, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal() if terminal else io.TextIOWrapper(io.BytesIO(), write_through=True))
    bar = PrefillBar()
    for done in [*steps, 30]:
        bar.update(done, 30)
    written = sys.stderr.buffer.getvalue()
    assert (b"20/30" in written and written.endswith(b"\x1b[2K")) if shown else written == b""
