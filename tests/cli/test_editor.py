"""`chat` on a real pseudo-terminal."""

import json
import re
import termios

import pytest

from tests.cli.processes import READY, Child

FLAGS = ("-d", "none", "--backend", "native", "--threads", 1)
UP, LEFT, ENTER, CTRL_A, CTRL_C, CTRL_D = b"\x1b[A", b"\x1b[D", b"\r", b"\x01", b"\x03", b"\x04"


def pasted(text):
    return b"\x1b[200~" + text.encode() + b"\x1b[201~"


def chatting(model, *flags, terminal=("stdin", "stdout", "stderr"), **keywords):
    return Child("chat", "-m", model, *FLAGS, *flags, terminal=terminal, **keywords)


def test_editing_history_and_pastes(model, llm):
    keys_and_messages = [
        (b"wrld" + 3 * LEFT + b"o" + CTRL_A + b"hello ", "hello world"),
        (UP + UP + b"!", "hello world!"),
        (pasted("one\r/exit\r\n\n\tfoür"), "one\n/exit\n\n\tfoür"),
        (b"up\x1b" + ENTER + b"down", "up\ndown"),
        (b"never mind" + CTRL_C + b"kept", "kept"),
    ]
    flags = ("--max-tokens", 1, "--json", "--prompt-logprobs", 0)
    with chatting(model, *flags, terminal=("stdin", "stderr")) as child:
        for keys, message in keys_and_messages:
            child.read(until=READY)
            child.type(keys + ENTER)
            result = json.loads(child.read("stdout", until=b"\n"))
            expected = llm.tokenize([{"role": "user", "content": message}])
            assert [entry["token_id"] for entry in result["prompt_logprobs"][1:]] == expected[1:]
            child.read(until=READY)
            child.type(b"/clear" + ENTER)
        child.read(until=READY)
        child.type(CTRL_D)
        assert (child.wait(), child.read("stdout")) == (0, b"")


def test_ctrl_c_on_an_empty_line_leaves_the_terminal_as_it_was(model):
    with chatting(model) as child:
        child.read(until=READY)
        child.type(CTRL_C)
        assert b"Traceback" not in child.read() and child.wait() == 130
        assert termios.tcgetattr(child.screen)[3] & termios.ECHO


def test_a_dumb_terminal_gets_no_escapes(model):
    with chatting(model, "--regex", "Yes", env={"TERM": "dumb"}) as child:
        screen = child.read(until=b">>> ")
        child.type(b"hello\n" + CTRL_D)
        screen += child.read()
        assert b"Yes" in screen and b"\x1b" not in screen and child.wait() == 0


@pytest.mark.parametrize(("env", "dimmed"), [({}, b"<think>Hmm</think>"), ({"NO_COLOR": "1"}, b"")])
def test_thoughts_are_dimmed_and_the_answer_is_not(model, env, dimmed):
    with chatting(model, "--regex", "<think>Hmm</think>Yes", env=env) as child:
        child.read(until=READY)
        child.type(b"hello" + ENTER)
        screen = child.read(until=b"tokens/s")
    dim = rb"\x1b\[2m(.*?)\x1b\[0m"
    assert b"".join(re.findall(dim, screen)) == dimmed
    assert b"Yes" in re.sub(dim, b"", screen)
