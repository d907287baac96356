"""Several models in one server. Most tests use scripted models, on a machine whose memory the test sets."""

import json
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import groupby
from unittest import mock

import ollama
import openai
import pytest

from foredraft import LLM, ModelError, loading, machine
from foredraft.cli.app import run
from foredraft.server import Settings, SwappingHost, offer
from foredraft.server.hosting import Listing
from foredraft.server.offers import Footprint
from tests.server.servers import CHAT, COMPLETIONS, HELLO, PATIENCE, Command, Turnstile, eventually, hosting
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import Meter, Rig, babbling, ids

GB = 10**9


class Shelved:
    """An offer of a scripted model that only ever writes its own name, and takes `size` of the machine's memory."""

    device, settings = "cpu", loading.Settings(cache_bytes=GB)

    def __init__(self, name, size, shelf):
        self.listing = Listing((name,), 4096, 1, size)
        self.free_memory = lambda: shelf.free
        self.may_load, self.failure = threading.Event(), None
        self.may_load.set()
        self._shelf, self._name = shelf, name

    def load(self, capacity, share):
        self._shelf.loads.append(self._name)
        assert self.may_load.wait(PATIENCE)
        if self.failure:
            raise self.failure
        rig = Rig(babbling(among=ids(self._name)))
        rig.target.before_pass = lambda: self._shelf.before_pass(self._name)
        self._shelf.take(self.listing.weight_bytes, until_freed=rig.target)
        return rig.llm._session, Footprint(self.listing.weight_bytes, GB)


class Shelf:
    """A machine with some memory, and the models that its operator named."""

    def __init__(self, free, sizes):
        self.free = self.least_free = free
        self.loads = []
        self.before_pass = lambda name: None
        self.offers = {name: Shelved(name, size * GB, self) for name, size in sizes.items()}

    def take(self, size, until_freed):
        self.free -= size
        self.least_free = min(self.least_free, self.free)
        weakref.finalize(until_freed, lambda: setattr(self, "free", self.free + size))

    def hold(self, name):
        """A turnstile for one model's passes."""
        turnstile = Turnstile(gate := mock.Mock())
        self.before_pass = lambda passing: passing == name and gate.before_pass()
        return turnstile


@contextmanager
def serving_offers(offers, **settings):
    settings = Settings(**{"max_queue": 256, "drain_seconds": PATIENCE, **settings})
    with hosting(SwappingHost(list(offers), settings), settings) as server:
        yield server


@contextmanager
def shelf_of(gigabytes, settings=None, **sizes):
    shelf = Shelf(gigabytes * GB, sizes)
    with serving_offers(shelf.offers.values(), **settings or {}) as server:
        yield server, shelf


def text(server, model, **fields):
    return server.complete(model=model, **{"max_tokens": 3, "seed": 1, **fields}).choices[0].text


def ask(server, model, **fields):
    return closing(server.send(COMPLETIONS, {"model": model, "prompt": "Go", "max_tokens": 3, **fields}))


def answer(connection):
    response = connection.getresponse()
    body = json.load(response)
    return body["choices"][0]["text"] if response.status == 200 else (response.status, body["error"]["code"])


def loaded(server):
    samples = server.metrics().items()
    return {name.removeprefix("model_loaded ") for name, value in samples if name.startswith("model_loaded ") and value}


def waiting(server, count):
    eventually(lambda: server.metrics()["num_requests_waiting"] == count)


def test_each_model_is_listed_at_once_and_loaded_on_first_use():
    with shelf_of(10, a=1, b=1) as (server, shelf):
        assert [each.id for each in server.client.models.list()] == ["a", "b"]
        assert server.fetch("/health").status == 200 and shelf.loads == []
        assert [text(server, name) for name in ("a", "a:latest", "b", "a")] == ["aaa", "aaa", "bbb", "aaa"]
        assert shelf.loads == ["a", "b"] and loaded(server) == {"a", "b"}
        assert server.metrics()["kv_cache_budget_bytes"] > 0


def test_a_name_is_known_as_ollamas_clients_spell_it():
    names = ["ollama:one", "ollama:two:latest", "ollama:two:3b", "one"]
    host = SwappingHost(list(Shelf(GB, dict.fromkeys(names, 0)).offers.values()), Settings(1, 0))
    assert [host.resolve(name) for name in ("one:latest", "two", "two:3b", "one")] == names


def test_the_least_recently_used_model_makes_room_and_its_memory_comes_back():
    with shelf_of(9, a=3, b=3, c=3) as (server, shelf):
        assert [text(server, name) for name in "abac"] == ["aaa", "bbb", "aaa", "ccc"]
        assert loaded(server) == {"a", "c"} and shelf.free == shelf.least_free == 3 * GB
        assert text(server, "b") == "bbb" and loaded(server) == {"b", "c"}


def test_a_cache_budget_counts_even_while_it_is_empty():
    with shelf_of(7, a=3, b=3) as (server, _):
        assert [text(server, name) for name in "ab"] == ["aaa", "bbb"] and loaded(server) == {"b"}


def test_a_gpu_keeps_as_much_free_as_its_backends_demand(monkeypatch):
    monkeypatch.setattr(Shelved, "device", "cuda:0")
    with shelf_of(8.5, a=3, b=3) as (server, _):  # on a CPU, both would stay
        assert [text(server, name) for name in "ab"] == ["aaa", "bbb"] and loaded(server) == {"b"}


def test_a_request_to_unload_a_model_does_not_load_it():
    with shelf_of(10, a=1, b=1) as (server, shelf):
        for path in ("/api/generate", "/api/chat"):
            assert server.fetch(path, {"model": "a", "keep_alive": 0}).status == 400
        assert shelf.loads == []


def test_memory_that_another_program_takes_is_not_counted_on():
    with shelf_of(10, a=3, b=3) as (server, shelf):
        text(server, "a")
        shelf.free -= 3 * GB
        assert text(server, "b") == "bbb" and loaded(server) == {"b"}


def test_an_idle_model_goes_before_a_busy_one_that_was_asked_for_earlier():
    with shelf_of(9, a=3, b=3, c=3) as (server, shelf), ask(server, "a", max_tokens=4000, stream=True) as busy:
        passes = threading.Semaphore(0)
        shelf.before_pass = lambda name: name == "a" and passes.acquire(timeout=0.01)
        assert busy.getresponse().status == 200
        assert [text(server, name) for name in "bc"] == ["bbb", "ccc"] and loaded(server) == {"a", "c"}


def test_a_busy_model_finishes_its_requests_but_cannot_keep_another_out():
    with shelf_of(5, a=3, b=3) as (server, shelf), shelf.hold("a") as turnstile, ask(server, "a") as first:
        turnstile.wait()
        with ask(server, "b") as second:
            waiting(server, 1)
            with ask(server, "a") as third:
                waiting(server, 2)
                assert shelf.loads == ["a"]
                turnstile.open()
                assert [answer(each) for each in (first, second, third)] == ["aaa", "bbb", "aaa"]
        assert shelf.loads == ["a", "b", "a"] and shelf.least_free == 2 * GB


def test_requests_for_a_model_that_is_leaving_hold_up_no_others():
    with shelf_of(7, a=3, b=3) as (server, shelf), shelf.hold("a") as turnstile, ask(server, "a") as first:
        turnstile.wait()
        with ask(server, "b") as second, ThreadPoolExecutor(20) as clients:
            waiting(server, 1)
            replies = [clients.submit(text, server, "a") for _ in range(20)]  # more than are prepared at once
            waiting(server, 21)
            assert server.fetch(COMPLETIONS, {"model": "nobody", "prompt": "Go"}).status == 404
            turnstile.open()
            assert [answer(first), answer(second), *{reply.result() for reply in replies}] == ["aaa", "bbb", "aaa"]


def test_a_load_holds_up_nothing_else_and_is_shared_by_its_requests():
    with shelf_of(10, a=1, b=1) as (server, shelf), ThreadPoolExecutor(20) as clients:
        text(server, "a")
        shelf.offers["b"].may_load.clear()
        replies = [clients.submit(text, server, "b") for _ in range(20)]  # more than are prepared at once
        waiting(server, 20)
        assert text(server, "a") == "aaa" and server.fetch("/health").status == 200
        shelf.offers["b"].may_load.set()
        assert {reply.result() for reply in replies} == {"bbb"} and shelf.loads == ["a", "b"]


def test_one_queue_limit_covers_every_model_and_those_that_are_loading():
    with shelf_of(10, {"max_queue": 2}, a=1, b=1, c=1) as (server, shelf), shelf.hold("a") as turnstile:
        shelf.offers["b"].may_load.clear()
        with ask(server, "a") as running:
            turnstile.wait()
            with ask(server, "b") as loading_:
                waiting(server, 1)
                for name in "abc":
                    with ask(server, name) as refused:
                        assert answer(refused) == (429, "queue_full")
                shelf.offers["b"].may_load.set()
                turnstile.open()
                assert [answer(running), answer(loading_)] == ["aaa", "bbb"]
        assert text(server, "a") == "aaa" and shelf.loads == ["a", "b"]


def test_a_client_that_leaves_during_a_load_gives_up_its_place():
    with shelf_of(10, a=1, b=1) as (server, shelf):
        shelf.offers["a"].may_load.clear()
        with ask(server, "a"):
            eventually(lambda: shelf.loads)
            with ask(server, "b"):
                waiting(server, 2)
        waiting(server, 0)
        shelf.offers["a"].may_load.set()
        assert text(server, "a") == "aaa" and shelf.loads == ["a"]


@pytest.mark.parametrize(
    ("failure", "message"),
    [(ModelError("it is cut short"), "it is cut short"), (MemoryError(), "memory"), (KeyError("x"), "KeyError")],
)
def test_a_failed_load_fails_its_requests_and_is_tried_again(failure, message):
    with shelf_of(10, a=1, b=1) as (server, shelf):
        shelf.offers["b"].failure = failure
        with pytest.raises(openai.InternalServerError, match=f"cannot load b: .*{message}"):
            text(server, "b")
        assert server.fetch("/health").status == 200 and text(server, "a") == "aaa"
        shelf.offers["b"].failure = None
        assert text(server, "b") == "bbb"
        assert [server.metrics()[f"model_loads_total b {outcome}"] for outcome in ("failed", "loaded")] == [1, 1]


def test_nothing_is_unloaded_for_a_model_that_could_never_fit(caplog):
    with shelf_of(5, a=1, b=6) as (server, shelf):
        assert "b will not load" in caplog.text
        text(server, "a")
        with pytest.raises(openai.InternalServerError, match=r"needs 6\.2 GB of memory, and 5\.0 GB is available"):
            text(server, "b")
        assert loaded(server) == {"a"} and shelf.loads == ["a"]


@pytest.mark.parametrize(("drain_seconds", "outcome"), [(PATIENCE, "aaa"), (0, (503, "shutting_down"))])
def test_a_request_that_waits_for_a_load_is_drained_like_any_other(drain_seconds, outcome):
    with shelf_of(10, {"drain_seconds": drain_seconds}, a=1, b=1) as (server, shelf):
        shelf.offers["a"].may_load.clear()
        with ask(server, "a") as connection:
            waiting(server, 1)
            server.stop()
            if drain_seconds:
                shelf.offers["a"].may_load.set()
            assert answer(connection) == outcome and server.stopped.wait(PATIENCE)
        shelf.offers["a"].may_load.set()


def test_models_take_turns_of_equal_time_in_one_thread():
    clock, passes, threads = Meter(), [], set()

    def record(name):
        clock.now += {"a": 0.1, "b": 0.01}[name]
        passes.append(name)
        threads.add(threading.get_ident())

    with shelf_of(10, a=1, b=1) as (server, shelf), mock.patch("foredraft.server.worker.time", monotonic=clock):
        text(server, "b")
        with shelf.hold("a") as turnstile, ask(server, "a", max_tokens=12) as slow:
            turnstile.wait()
            with closing(server.complete(model="b", max_tokens=300, stream=True)) as quick:
                shelf.before_pass = record
                turnstile.open()
                assert answer(slow) == "a" * 12 and "".join(each.choices[0].text for each in quick) == "b" * 300
    shared = "".join(passes).rstrip("b")
    assert len(threads) == 1 and 8 <= shared.count("b") / shared.count("a") <= 12
    assert min(len(list(turn)) for name, turn in groupby(shared) if name == "b") >= 5


def test_a_fault_in_one_model_fails_no_request_to_another():
    def break_b(name):
        if name == "b":
            raise KeyError(name)

    with shelf_of(10, a=1, b=1) as (server, shelf):
        text(server, "b")
        with shelf.hold("a") as turnstile, ask(server, "a", max_tokens=1000) as healthy:
            turnstile.wait()
            with closing(server.complete(model="b", stream=True)) as faulty:
                shelf.before_pass = break_b
                turnstile.open()
                with pytest.raises(openai.APIError):
                    list(faulty)
            assert answer(healthy) == "a" * 1000


def test_many_clients_swapping_models_all_get_their_own_models_text():
    names = list("abcbacabbcca" * 4)
    with shelf_of(9, a=3, b=3, c=3) as (server, shelf), ThreadPoolExecutor(6) as clients:
        assert list(clients.map(lambda name: text(server, name), names)) == [3 * name for name in names]
        assert shelf.least_free == 3 * GB


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=5)


def real_offers(*folders, **settings):
    settings = loading.Settings(threads=1, **settings)
    return [offer(str(folder), (f"m{at}",), settings, lambda _: None) for at, folder in enumerate(folders)]


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_an_unloaded_model_is_freed_and_gives_the_same_text_when_it_is_back(model, other, backend, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2 * machine.WORKING_BYTES)
    references = []

    def remember(session):
        references.extend(map(weakref.ref, (session, session.tokenizer, session.engine.target)))

    first = offer(str(model), ("first",), loading.Settings(threads=1, backend=backend), remember)
    with serving_offers([first, *real_offers(other)]) as server:
        before = server.chat(model="first", seed=1, max_tokens=8).choices
        text(server, "m0")
        assert loaded(server) == {"m0"} and [reference() for reference in references] == [None] * 3
        assert server.chat(model="first", seed=1, max_tokens=8).choices == before


def test_on_triton_a_model_is_sized_and_placed_as_that_backend_loads_it(model, other):
    pytest.importorskip("triton")
    offers = real_offers(model, other, backend="triton", dtype="float16", draft="none")
    with LLM(model, backend="triton", dtype="float16", draft="none") as alone, serving_offers(offers) as server:
        in_float32 = (model / "model.safetensors").stat().st_size
        assert offers[0].listing.weight_bytes == pytest.approx(in_float32 / 2, rel=0.05)
        assert text(server, "m0") == alone.generate("Hello", seed=1, max_tokens=3).text


def test_on_triton_a_model_is_charged_to_the_gpu(model, monkeypatch):
    pytest.importorskip("triton")
    place = pytest.importorskip("torch").device("cuda", 1)
    monkeypatch.setattr("foredraft.backends.triton.loader.DeviceQueue", mock.Mock())
    monkeypatch.setattr("foredraft.backends.triton.loader.Device.named", lambda name: mock.Mock(place=place))
    monkeypatch.setattr("foredraft.backends.cuda.free_gpu_memory", {place: 7 * GB}.get)
    (offered,) = real_offers(model, backend="triton")
    assert (offered.device, offered.settings.device, offered.free_memory()) == ("cuda:1", "cuda:1", 7 * GB)


def test_ollamas_listing_says_what_each_model_is(model, other, server):
    def details(server):
        listed = ollama.Client(server.url).list().models
        return {(each.details.family, each.details.format, each.details.quantization_level) for each in listed}

    assert details(server) == {("llama", "safetensors", "F32")}
    with serving_offers(real_offers(model, other, weights="int8")) as several:
        assert details(several) == {("llama", "safetensors", "INT8")}


def test_the_caches_of_models_that_fit_together_share_what_is_left(model, other, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 2 * machine.WORKING_BYTES + GB)
    with serving_offers(real_offers(model, other)) as server:
        text(server, "m0"), text(server, "m1")
        assert loaded(server) == {"m0", "m1"} and 0.69 * GB < server.metrics()["kv_cache_budget_bytes"] < 0.7 * GB


def test_max_context_is_an_upper_limit_for_each_model(model, other):
    with serving_offers(real_offers(model, other, max_context=300)) as server:
        assert text(server, "m1") and [each.max_model_len for each in server.client.models.list()] == [300, 256]


def test_a_folder_that_has_gone_is_not_looked_for_on_the_hub(model, other, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(other, "owner/model")
    with serving_offers(real_offers("owner/model", model)) as server:
        shutil.rmtree("owner")
        with pytest.raises(openai.InternalServerError, match="no such folder"):
            text(server, "m0")


def test_the_command_serves_the_models_that_it_was_given_and_no_other(model, other, draft, llm):
    with Command(model, "-m", other, "--served-model-name", "other") as server, LLM(other, threads=1) as second:
        for name in (str(draft), str(model), "../tiny", "tiny:Q4_K_M"):
            assert server.fetch(CHAT, {"model": name, "messages": HELLO}).status == 404
        assert "Loading" not in server.log
        expected = [each.generate("Hello", seed=1, max_tokens=12).text for each in (llm, second)]
        assert [text(server, name, max_tokens=12) for name in ("tiny", "other")] == expected
        assert expected[0] != expected[1]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log


def test_a_repeated_flag_still_gives_its_name_and_nameless_requests_to_the_last_model(model, other):
    with Command(other, "-m", model) as server:
        assert [each.id for each in server.client.models.list()] == [str(other), "tiny"]
        assert json.loads(server.fetch(COMPLETIONS, {"prompt": "Go"}).text)["model"] == "tiny"
        assert loaded(server) == {"tiny"}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-m", "./missing"], 1, "./missing: no such folder"),
        (["-d", "lokup"], 1, "did you mean lookup"),
        (["--served-model-name", "a"] * 3, 2, "one for each of the 2 models"),
        (["--served-model-name", "a"] * 2, 2, "two models are called a"),
        (["--tensor-parallel", "2"], 2, "give one --model"),
    ],
)
def test_mistakes_are_reported_at_the_start(model, other, capsys, monkeypatch, flags, status, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert run(["serve", "--port", "0", "-m", str(model), "-m", str(other), *flags]) == status
    assert message in capsys.readouterr().err
