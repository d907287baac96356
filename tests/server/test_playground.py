import json
import re

import pytest

from foredraft import LLM
from tests.server.browser import CHROMIUM, Browser
from tests.server.servers import HELLO, Command, Parrot, Turnstile, eventually, serving
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import Rig, babbling, ids, small, tokenizer

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")

CODE = 'if a < b:\n    print("<img src=x onerror=alert(1)> ``")'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as started:
        yield started


class Page:
    def __init__(self, browser, url):
        self.browser, self.text, self.of, self.click = browser, browser.text, browser.of, browser.click
        browser.open(url)
        eventually(lambda: self.text("#model, #status"))

    def fill(self, **values):
        for name, value in values.items():
            self.browser.fill(f"#{name.replace('_', '-')}", value)

    def press(self, selector):
        """Click, and return the status once the work has ended."""
        self.click(selector)
        eventually(lambda: self.of("#stop", "it.hidden") == [True])
        return self.text("#status")

    def send(self, prompt, **values):
        self.fill(prompt=prompt, **values)
        return self.press("#generate")

    def figure(self, name):
        return self.text(f"[data-figure={name}]")

    def answers(self):
        return self.of(".answer", "it.textContent")

    def requests(self):
        sent = (event["request"] for event in self.browser.seen("Network.requestWillBeSent"))
        return [json.loads(request["postData"]) for request in sent if request["method"] == "POST"]


@pytest.fixture(scope="module")
def parrot_server():
    parrot = Parrot(tokenizer())
    with serving(parrot.llm) as server:
        yield parrot, server


@pytest.fixture
def parrot(parrot_server):
    parrot_server[0].reply = "A reply that is long enough to time."
    return parrot_server[0]


@pytest.fixture
def page(browser, parrot_server, parrot):
    yield Page(browser, parrot_server[1].url)
    assert not browser.seen("Runtime.exceptionThrown")


def test_tokens_are_marked_by_origin_and_compared_with_plain_decoding(browser, server):
    page = Page(browser, server.url)
    page.send("Hello", seed=3, max_tokens=48, mode="text")
    (choice,) = server.complete("Hello", seed=3, max_tokens=48, temperature=0.7, extra_body={"origins": True}).choices
    spans = page.of(".answer span", "[it.className, it.textContent]")
    marked = [(character, origin) for origin, text in spans for character in text]
    assert marked == [(character, token["origin"]) for token in choice.origins for character in token["text"]]
    assert len(set(page.of(".answer span", "getComputedStyle(it).backgroundColor"))) == 3
    origins = [token["origin"] for token in choice.origins]
    kept, checked = origins.count("accepted"), len(origins) - origins.count("bonus")
    assert float(page.figure("acceptance").rstrip("%")) == pytest.approx(100 * kept / checked, abs=0.5)

    page.press(".compare")
    assert re.match(r"The same text, at [\d.]+ tokens/s with speculation and [\d.]+ without", page.text(".verdict"))
    assert page.answers() == [choice.text] * 2
    assert page.of(".reply + .reply .answer span", "it.className") == ["bonus"]
    assert not browser.seen("Log.entryAdded") and not browser.seen("Runtime.exceptionThrown")
    urls = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
    assert len(urls) >= 4 and all(url.startswith((server.url, "data:")) for url in urls)


def test_a_follow_up_carries_the_conversation_until_it_is_cleared(page, parrot):
    parrot.reply = "<think>Hmm.</think>Rain."
    page.send("One", system="Be brief")
    page.send("Two")
    assert page.requests()[-1]["messages"] == [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "One"},
        {"role": "assistant", "content": "Rain.", "reasoning_content": "Hmm."},
        {"role": "user", "content": "Two"},
    ]
    assert re.search("One.*Rain.*Two", parrot.prompt, re.DOTALL) and page.answers() == ["Rain."] * 2
    page.click("#clear")
    page.send("Three")
    assert "One" not in parrot.prompt and page.of(".asked", "it.textContent") == ["Three"]


def test_thoughts_are_folded_away(page, parrot):
    parrot.reply = "<think>\nIs it ```wet```?\n</think>\n\nIt is wet."
    page.send("Rain?")
    assert (page.text(".thought div"), page.answers()) == ("Is it ```wet```?", ["It is wet."])
    assert page.of(".thought div", "it.checkVisibility()") == [False]
    page.click(".thought summary")
    assert page.of(".thought div", "it.checkVisibility()") == [True]
    assert set(page.of(".thought span, .answer span", "it.className")) == {"accepted", "corrected"}


def test_enter_sends_and_shift_enter_does_not(page):
    for modifiers, turns in ((8, 0), (0, 1)):
        page.browser.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", modifiers=modifiers)
        assert len(page.of(".turn", "1")) == turns


@pytest.mark.parametrize(
    ("reply", "prose", "blocks"),
    [
        (f"Try `f`:\n\n```python\n{CODE}\n```\n\n**Done** <b>&amp;", ["Try f:", "Done <b>&amp;"], [CODE]),
        ("1. Run:\n   ```sh\n   ls\n\n     -l\n   ```\n2. 2 ** 3 ** 4", ["1. Run:", "2. 2 ** 3 ** 4"], ["ls\n\n  -l"]),
        ("````md\n```\na\n```\n````\n~~~\nb\n~~~\n```\n```", [], ["```\na\n```", "b", ""]),
        ("## Open\n```js\nlet a\nlet b", ["Open"], ["let a\nlet b"]),
    ],
    ids=["python", "in a list", "nested", "unfinished"],
)
def test_code_gets_blocks_and_model_text_is_never_html(page, parrot, reply, prose, blocks):
    parrot.reply = reply
    page.send("<i>Code</i>")
    assert (page.of(".answer > p", "it.textContent"), page.of("figure code", "it.textContent")) == (prose, blocks)
    assert page.text(".asked") == "<i>Code</i>" and not page.of(".answer img, .answer b, .asked i", "1")


@pytest.mark.parametrize("is_secure", [True, False])
def test_copy_puts_the_code_on_the_clipboard(page, parrot, is_secure):
    parrot.reply = f"So:\n```python\n{CODE} # {is_secure}\n```"
    page.send("Code")
    if not is_secure:
        page.browser.evaluate("delete Navigator.prototype.clipboard")
    page.click("figure button")
    eventually(lambda: page.text("figure button") == "Copied")
    page.of("#prompt", "it.focus()")
    page.browser.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    assert page.of("#prompt", "it.value") == [f"{CODE} # {is_secure}"]


def test_the_browser_refuses_html_and_inline_scripts(page, parrot_server):
    attempt = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }"
    assert page.browser.evaluate(attempt) == "TypeError"
    policy = parrot_server[1].fetch("/").getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_a_reply_that_is_cut_off_says_so_and_can_be_asked_again(page, parrot):
    assert re.match("Cut off at the limit of 5 tokens. Raise Max tokens", page.send("Hello", max_tokens=5))
    page.fill(max_tokens="")
    assert (page.press(".again"), page.answers()) == ("Finished.", [parrot.reply])
    assert page.requests()[-1]["messages"] == HELLO


def test_a_full_context_says_so(browser):
    rig = Rig(babbling(among=ids("abc")), max_context=64)
    with serving(rig.llm) as server:
        assert re.search("context is full.*Clear", Page(browser, server.url).send("Go"))


def test_a_failed_request_keeps_the_last_reply_and_the_message(page, parrot):
    page.send("Hello")
    assert re.search("shorten the prompt.*Clear", page.send("x\1" * 5000))
    assert (page.answers(), page.of("#prompt", "it.value.length")) == ([parrot.reply], [10_000])
    page.fill(system="x\1" * 5000)
    assert "shorten the prompt" in page.press(".again") and page.answers() == [parrot.reply]
    page.send("Next", system="")
    assert [message["content"] for message in page.requests()[-1]["messages"]] == ["Hello", parrot.reply, "Next"]


def test_a_stopped_server_says_so(browser):
    with serving(Parrot(tokenizer()).llm) as server:
        page = Page(browser, server.url)
    assert re.match(rf"Cannot reach the server at 127.0.0.1:{server.port}. Start it", page.send("Hello"))


def test_a_model_that_is_no_longer_served_gives_way_to_one_that_is(page, parrot):
    page.of("#model option", "it.value = 'gone'")
    assert "no longer served" in page.send("Hello")
    assert (page.press("#generate"), page.answers()) == ("Finished.", [parrot.reply])


def test_a_server_that_dies_during_a_reply_says_so_and_the_text_stays(browser, tmp_path):
    folder = write_checkpoint(tmp_path, max_position_embeddings=100_000)
    with Command(folder, "-d", "none", "--frequency-penalty", -2) as server:  # so that it repeats itself and never ends
        page = Page(browser, server.url)
        page.fill(prompt="Go", max_tokens="", temperature=0)
        page.click("#generate")
        eventually(lambda: page.figure("tokens"))
        server.process.kill()
        eventually(lambda: page.text("#status").startswith("The connection closed before the reply ended. Check"))
        assert int(page.figure("tokens")) > 0


def test_a_missing_key_and_a_wrong_one_differ(browser):
    parrot = Parrot(tokenizer())
    parrot.reply = "Hi 😀"
    with serving(parrot.llm, api_key="key", names=("<i>name</i>",)) as server:
        page = Page(browser, server.url)
        assert page.text("#status") == "Enter this server's API key."
        assert page.of("#key", "it.checkVisibility()") == [True]
        for wrong in ("guess", "ключ"):
            assert page.send("Hello", key=wrong).startswith("The server refused that API key. Enter")
        page.send("Hello", key="key")
        assert page.of("#key", "it.checkVisibility()") == [False]
        assert (page.answers(), page.text("#model")) == ([parrot.reply], "<i>name</i>")


def test_compare_repeats_the_replys_own_request_whatever_was_edited_since(page):
    page.send("One")
    page.send("Two")
    page.fill(prompt="Edited", temperature=2, max_tokens=3, seed=9)
    page.press(".turn:first-child .compare")
    first, _, repeated = page.requests()
    assert repeated == first | {"lookahead": 0} and page.text(".verdict").startswith("The same text")


def test_compare_without_a_draft_says_so_and_runs_nothing(browser, llm):
    with serving(llm) as server:
        page = Page(browser, server.url)
        page.send("Hello", max_tokens=20)
        page.press(".compare")
    assert "has no draft" in page.text(".verdict") and len(page.requests()) == 1


def test_a_model_without_a_template_starts_in_completion_mode(browser, tmp_path):
    with LLM(write_checkpoint(tmp_path, chat_template=False), draft="none", threads=1) as llm, serving(llm) as server:
        page = Page(browser, server.url)
        assert page.of("#mode", "it.value") == ["text"] and "no chat template" in page.text("#status")
        page.fill(max_tokens=8, temperature=0)
        page.press("#generate")
        assert page.answers() == [llm.generate(page.text(".asked"), max_tokens=8, temperature=0).text]


def test_choosing_among_models_of_which_one_turns_out_to_have_no_template(browser, model, tmp_path):
    base = write_checkpoint(tmp_path / "base", chat_template=False, seed=1)
    with Command(model, "-m", base, "--served-model-name", "base", "-d", "none") as server:
        page = Page(browser, server.url)
        assert page.of("#model option", "it.value") == ["tiny", "base"]
        page.send("Hello", max_tokens=8, temperature=0)
        page.send("Once", model="base")
        assert page.answers()[1] == server.complete("Once", model="base", max_tokens=8, temperature=0).choices[0].text
        page.fill(model="tiny")
        assert page.of("#mode", "it.value") == ["chat"]


def test_figures_are_live_and_stop_ends_the_work(browser):
    rule = babbling(among=ids("abcdefg"))
    rig = Rig(rule, small(rule), lookahead=2)
    with serving(rig.llm) as server, Turnstile(rig.target) as turnstile:
        page = Page(browser, server.url)
        page.fill(mode="text", prompt="Go")
        page.click("#generate")
        turnstile.wait()
        for tokens in ("3", "6"):
            turnstile.let_through()
            eventually(lambda tokens=tokens: page.figure("tokens") == tokens)
        assert float(page.figure("speed")) > 0
        assert (page.figure("acceptance"), page.figure("yield")) == ("100%", "3.00")
        assert page.press("#stop") == "Stopped." and page.answers()[0]


def test_all_is_readable_on_a_phone(page, parrot):
    parrot.reply = f"<think>Hmm</think>{'long' * 30}\n```python\n{CODE * 2}\n```"
    with page.browser.on_phone():
        page.send("word" * 30)
        page.press(".compare")
        page.of("details", "it.open = true")
        assert page.browser.unreadable(scrolling="pre") == []
        assert page.of("dt, button", "it.getClientRects().length && it.scrollHeight > 46").count(True) == 0
    assert not page.of("[title]", "1")
