"""The work between a prompt and its ids is bounded, whatever the prompt and the template."""

import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken

from foredraft.chat import sandbox
from foredraft.errors import ContextLengthError, RequestError
from foredraft.text.dialect import Dialect, PromptOptions
from foredraft.text.encoder import WINDOW_CHARS
from foredraft.text.prompts import prediction_ids, prompt_ids
from tests.text import builders

PLAIN = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


class Spy:
    """A tokenizer's backend that notes how long each text is."""

    def __init__(self, backend):
        self._backend, self.lengths = backend, []

    def __getattr__(self, name):
        def encode(texts, **options):
            self.lengths += map(len, [texts] if isinstance(texts, str) else texts)
            return getattr(self._backend, name)(texts, **options)

        return encode if name.startswith("encode") else getattr(self._backend, name)


def spy_on(tokenizer):
    tokenizer._encoder.backend = Spy(tokenizer._encoder.backend)
    return tokenizer._encoder.backend.lengths


def ids_of(tokenizer, prompt, context=10_000):
    return prompt_ids(prompt, PromptOptions(), Dialect(tokenizer), tokenizer.vocab_size, context)


def user(content):
    return [{"role": "user", "content": content}]


def with_long_tokens(folder):
    backend = builders.byte_level()
    backend.add_tokens(["=" * 128])  # so that a text's length alone proves nothing
    return builders.load(builders.write(folder, backend, chat_template=PLAIN))


@pytest.mark.parametrize("shape", [str, user, lambda text: user(text[:70]) * 20_000], ids=["raw", "one", "many"])
@pytest.mark.parametrize("unit", ["the cat ", "a", " ", "世"])
def test_a_huge_prompt_is_refused_after_reading_about_a_context(tmp_path, unit, shape):
    tokenizer = with_long_tokens(tmp_path)
    lengths = spy_on(tokenizer)
    with pytest.raises(ContextLengthError, match="the context holds 65536 tokens"):
        ids_of(tokenizer, shape(unit * (7_000_000 // len(unit))), 65_536)
    assert max(lengths) <= WINDOW_CHARS
    assert sum(lengths) < 400_000


@pytest.mark.parametrize("units", [["a"], [" "], ["世"], ["123"], ["the", " cat", "\n", " ", "😀", "</s>", "é", "="]])
def test_a_long_prompt_that_just_fits_is_not_refused(tokenizer, units):
    text = "".join(random.Random(0).choices(units, k=70_000 // len(units[0])))
    expected = tokenizer.encode(text)
    assert ids_of(tokenizer, text, len(expected) + 1) == expected
    with pytest.raises(ContextLengthError):
        ids_of(tokenizer, text, len(expected))


def test_spaces_that_a_token_swallows_do_not_count(tmp_path):
    backend = builders.byte_level()
    backend.add_special_tokens([AddedToken("<|user|>", rstrip=True)])
    tokenizer = builders.load(builders.write(tmp_path, backend))
    assert ids_of(tokenizer, "<|user|>" + " " * 100_000 + "the", 10) == tokenizer.encode("<|user|>the")


@pytest.mark.parametrize("ids", [range(10**12), np.broadcast_to(5, 10**12)], ids=["sequence", "array"])
def test_too_many_ids_are_refused_unread(tmp_path, ids):
    with pytest.raises(ContextLengthError, match="1000000000000 tokens"):
        ids_of(with_long_tokens(tmp_path), ids)


def test_a_long_prediction_is_encoded_in_windows(tmp_path):
    tokenizer, text = with_long_tokens(tmp_path), "the 世界 " * 10_000
    lengths = spy_on(tokenizer)
    assert tokenizer.decode(prediction_ids(text, tokenizer, tokenizer.vocab_size)) == text
    assert max(lengths) <= WINDOW_CHARS


def misbehaving(folder, body):
    template = "{% if messages[0].content == 'bad' %}" + body + "{% endif %}" + PLAIN
    return builders.load(builders.write(folder, chat_template=template))


LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory")
DOUBLING = "{% set n = namespace(x='ab') %}{% for _ in range(99) %}{% set n.x = BODY %}{% endfor %}{{ n.x }}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (FOR_EVER.replace("BODY", ""), "ran for over"),
        ("{{ (messages | length + 8) ** (9 ** 9) > 0 }}", "ran for over"),
        (FOR_EVER.replace("BODY", "the cat "), "the context holds"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param("{{ messages[0].content * 10**10 }}", "512 MiB", marks=LINUX),
        pytest.param("{{ messages[0].content.center(10**10) }}", "512 MiB", marks=LINUX),
        pytest.param(DOUBLING.replace("BODY", "n.x ~ n.x"), "512 MiB|ran for over", marks=LINUX),
        (DOUBLING.replace("BODY", "[n.x, n.x]"), "512 MiB|ran for over"),
    ],
)
def test_a_runaway_template_fails_its_request_and_not_the_next(tmp_path, monkeypatch, body, expected):
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 0.5)
    tokenizer = misbehaving(tmp_path, body)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RequestError, match=expected) as caught:
        thread.submit(ids_of, tokenizer, user("bad")).result()
    assert "\n" not in str(caught.value)
    assert ids_of(tokenizer, user("the")) == tokenizer.encode("the</s>")


def test_a_long_chat_is_given_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_SECONDS", 0.01)
    tokenizer = misbehaving(tmp_path, "{% for a in range(99999) %}{% for b in range(30) %}{% endfor %}{% endfor %}")
    with pytest.raises(RequestError, match="ran for over"):
        tokenizer.render_chat(user("bad"))
    assert tokenizer.render_chat(user("bad") * 2000) == "<s>bad</s>" * 2000


def test_others_are_served_while_a_template_loops_and_after_ctrl_c_ends_it(tmp_path):
    tokenizer, served = misbehaving(tmp_path, FOR_EVER.replace("BODY", "")), []

    def serve_then_interrupt():
        served.append(tokenizer.render_chat(user("the")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Timer(0.2, serve_then_interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        tokenizer.render_chat(user("bad"))
    assert [*served, tokenizer.render_chat(user("cat"))] == ["<s>the</s>", "<s>cat</s>"]


def test_threads_get_their_own_answers_even_after_a_renderer_is_killed(tmp_path):
    tokenizer = misbehaving(tmp_path, "")
    tokenizer.render_chat(user("the"))
    process = sandbox._renderers._idle.queue[-1]
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(lambda number: tokenizer.render_chat(user(str(number))), range(200)))
    assert texts == [f"<s>{number}</s>" for number in range(200)]
