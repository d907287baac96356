import json

import pytest

from foredraft.text.encoder import Encoder
from tests.support.checkpoints import write_checkpoint

# Every reply is "cccc", which is token 70 four times.
FLAGS = ("--logit-bias", "70=99", "--max-tokens", 4, "--threads", 1, "-d", "none", "--backend", "native")
THINKS = "<think>Hmm</think>Yes"


def said(*contents, system=None):
    messages = [] if system is None else [{"role": "system", "content": system}]
    for content in contents:
        messages += [{"role": "user", "content": content}, {"role": "assistant", "content": "cccc"}]
    return messages[:-1]


@pytest.fixture
def chat(cli, model):
    """Returns the outcome, and the prompt of each turn less its first token."""

    def call(lines, *flags):
        stdin = "\n".join(lines).encode()
        outcome = cli("chat", "-m", model, *FLAGS, "--json", "--prompt-logprobs", 0, *flags, stdin=stdin)
        results = map(json.loads, outcome.out.splitlines())
        return outcome, [[entry["token_id"] for entry in result["prompt_logprobs"][1:]] for result in results]

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_piped_line_gets_a_reply_on_its_own_line(cli, model, encoding):
    status, out, err = cli("chat", "-m", model, *FLAGS, stdin="/clear\r\né\r\n\r\ntwo\r\n/exit\r\nx".encode(encoding))
    assert (status, out) == (0, "cccc\ncccc\n")
    assert err.count("tokens/s") == 2


def test_history_grows_until_it_is_cleared(chat, llm):
    _, prompts = chat(["one", "two", " /clear ", "three"], "--system", "S")
    expected = [said("one", system="S"), said("one", "two", system="S"), said("three", system="S")]
    assert prompts == [llm.tokenize(messages)[1:] for messages in expected]


@pytest.mark.parametrize(("spare", "kept"), [(4, ["two", "three"]), (3, ["three"])])
def test_a_full_context_drops_only_the_turns_that_it_must(chat, llm, spare, kept):
    context = len(llm.tokenize(said("two", "three", system="S"))) + spare
    outcome, prompts = chat(["1", "two", "three"], "--system", "S", "--max-context", context)
    assert prompts[-1] == llm.tokenize(said(*kept, system="S"))[1:]
    assert ("dropped the oldest turn" if len(kept) == 2 else "dropped the 2 oldest turns") in outcome.err


def test_an_overlong_message_costs_neither_the_chat_nor_its_history(chat, llm):
    outcome, prompts = chat(["one", "x" * 300, "two"])
    assert prompts == [llm.tokenize(messages)[1:] for messages in (said("one"), said("one", "two"))]
    assert (outcome.status, outcome.err.count("error: ")) == (1, 1)


def test_without_a_template_the_chat_is_one_running_text(chat, llm, tmp_path):
    outcome, prompts = chat(["one", "two"], "-m", write_checkpoint(tmp_path, chat_template=False))
    assert prompts[-1] == llm.tokenize("onecccc\ntwo")[1:]
    assert outcome.err.count("no chat template") == 1


def test_a_thought_goes_back_as_reasoning_content_and_a_pipe_still_gets_it(cli, tmp_path):
    template = "{{ raise_exception(messages[1].reasoning_content ~ messages[1].content) if messages[1] else 'x' }}"
    flags = ("-m", write_checkpoint(tmp_path, chat_template=template), "-d", "none", "--regex", THINKS)
    _, out, err = cli("chat", *flags, stdin=b"one\ntwo")
    assert out == f"{THINKS}\n" and err.endswith(" HmmYes\n")


def test_separate_thoughts_go_to_stderr(cli, model):
    _, out, err = cli("chat", "-m", model, "--regex", THINKS, "--reasoning-format", "separate", stdin=b"one")
    assert out == "Yes\n" and "Hmm" in err.splitlines()


def test_binary_input_ends_the_chat(cli, model):
    outcome = cli("chat", "-m", model, *FLAGS, stdin=bytes(range(256)))
    assert outcome == (1, "", "error: standard input is not text; save it as plain UTF-8\n")


def test_a_long_chat_tokenises_each_turn_about_once(cli, model, monkeypatch):
    lengths, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *args: lengths.append(len(args[1])) or encode(*args))
    lines = [f"message {number}" for number in range(60)]
    outcome = cli("chat", "-m", model, *FLAGS, stdin="\n".join(lines).encode())
    assert (outcome.out, "dropped" in outcome.err) == ("cccc\n" * 60, True)
    assert sum(lengths) < 2 * sum(len(f"<|turn|>user\n{line}<|eos|>\n") for line in lines)
