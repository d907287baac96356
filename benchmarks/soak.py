"""Many clients send a mix of good, bad and abandoned requests to a server that this script starts on loopback.

It fails on a 5xx, a hang, a wrong answer, growing memory, or a cache or connection that is still held at the end.
With --load it measures what single heavy requests cost the others, and fails if a stream stalls for over a second.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.command import cleaning_up, positive
from benchmarks.load_cases import run_load_cases
from benchmarks.servers import HOST, foredraft_server
from tests.support.checkpoints import write_checkpoint

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HANG_SECONDS = 120
_PHASES = 8
_WARM_PHASES = 2
_MOST_GROWTH = 0.1
"""Of resident memory, once the first phases have filled the prefix cache and the allocator's pools."""
_HELD = ("num_requests_running", "num_requests_waiting", "kv_cache_bytes")

_WORDS = ("the", "ferry", "leaves", "at", "nine", "and", "calls", "on", "both", "islands", "café", "世界", "😀")
_SCHEMA = {
    "type": "object",
    "properties": {"day": {"enum": ["Monday", "Friday"]}, "hour": {"type": "integer", "minimum": 0, "maximum": 23}},
    "required": ["day", "hour"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "book", "parameters": _SCHEMA}}]


class WrongAnswerError(Exception):
    pass


def _expect(condition: object, complaint: object) -> None:
    if not condition:
        raise WrongAnswerError(str(complaint)[:300])


def _text(rng: random.Random) -> str:
    """Half of the prompts share a start, as those with a system message do."""
    return rng.choice(["", "You answer questions about ferries. " * 3]) + " ".join(
        rng.choices(_WORDS, k=rng.randint(1, 30))
    )


def _chat(rng: random.Random, **fields: Any) -> dict[str, Any]:
    sampling = {"temperature": rng.choice([0, 0.7, 1]), "top_p": rng.choice([0.9, 1]), "max_tokens": rng.randint(1, 32)}
    extras = {"n": rng.choice([1, 1, 3]), "lookahead": rng.choice([None, 0, 2, 5]), "stream": rng.random() < 0.5}
    return {"messages": [{"role": "user", "content": _text(rng)}], **sampling, **extras, **fields}


class Soak:
    def __init__(self, port: int) -> None:
        self.sent: Counter[str] = Counter()
        self.faults: list[str] = []
        self._port = port
        self._seeded: dict[int, Any] = {}
        self._kinds: list[Callable[[random.Random], None]] = [
            *[self.chat] * 4,
            *[self.seeded, self.scored, self.structured, self.tool_call, self.predicted, self.listing],
            *[self.left_while_sending, self.left_while_waiting, self.left_while_reading],
            *[self.malformed, self.bad_field, self.too_long],
        ]

    def run(self, numbers: range, clients: int) -> None:
        """A request's number decides what it is."""
        with ThreadPoolExecutor(clients) as pool:
            self.sent.update(pool.map(self._one, numbers))

    def settled_metrics(self) -> dict[str, float]:
        """Wait for the server to notice the last disconnects, and note whatever it still holds then."""
        deadline = time.monotonic() + _HANG_SECONDS
        while any((metrics := self._metrics())[name] for name in _HELD) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.faults += [f"{name} is {metrics[name]:g} with no client left" for name in _HELD if metrics[name]]
        if metrics["prefix_cache_bytes"] > metrics["kv_cache_budget_bytes"]:
            self.faults.append("the prefix cache is over its budget")
        # These include the requests whose clients had left.
        failures = ("http_responses_total 5", "request_success_total error")
        self.faults += [f"{name} is {count:g}" for name, count in metrics.items() if name.startswith(failures)]
        return metrics

    def chat(self, rng: random.Random) -> None:
        self._answer(_CHAT, _chat(rng, logprobs=rng.random() < 0.3, stop=["e t", "\n\n"], frequency_penalty=0.5))

    def seeded(self, rng: random.Random) -> None:
        seed = rng.randrange(8)
        fields = _chat(random.Random(seed), seed=seed, stream=False, lookahead=rng.choice([None, 0, 4]))
        choices = self._answer(_CHAT, fields)
        _expect(choices == self._seeded.setdefault(seed, choices), f"seed {seed} gave two texts")

    def scored(self, rng: random.Random) -> None:
        prompt = rng.choices(range(4, 250), k=rng.randint(1, 150))
        (choice,) = self._answer(_COMPLETIONS, {"prompt": [prompt], "echo": True, "logprobs": 1, "max_tokens": 0})
        _expect(len(choice["logprobs"]["token_logprobs"]) == len(prompt), choice)

    def structured(self, rng: random.Random) -> None:
        wanted = {"type": "json_schema", "json_schema": {"name": "slot", "schema": _SCHEMA}}
        for choice in self._answer(_CHAT, _chat(rng, response_format=wanted, max_tokens=64, stream=False)):
            _expect(json.loads(choice["message"]["content"]).keys() == {"day", "hour"}, choice)

    def tool_call(self, rng: random.Random) -> None:
        fields = _chat(rng, tools=_TOOLS, tool_choice=_TOOLS[0], max_tokens=128, n=1, stream=False)
        (choice,) = self._answer(_CHAT, fields)
        _expect(
            json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]).keys() == {"day", "hour"}, choice
        )

    def predicted(self, rng: random.Random) -> None:
        self._answer(_CHAT, _chat(rng, prediction={"type": "content", "content": _text(rng)}))

    def listing(self, rng: random.Random) -> None:
        with self._sending(rng.choice(["/v1/models", "/health", "/"])) as connection:
            _expect((status := connection.getresponse().status) == 200, status)

    def left_while_sending(self, rng: random.Random) -> None:
        with self._sending(_CHAT, b'{"messages": [', {"Content-Length": "1000"}):
            time.sleep(rng.random() / 50)

    def left_while_waiting(self, rng: random.Random) -> None:
        with self._sending(_CHAT, json.dumps(_chat(rng, max_tokens=None, ignore_eos=True)).encode()):
            time.sleep(rng.random() / 5)

    def left_while_reading(self, rng: random.Random) -> None:
        fields = _chat(rng, max_tokens=None, ignore_eos=True, stream=True)
        with self._sending(_CHAT, json.dumps(fields).encode()) as connection:
            response = connection.getresponse()
            _expect(response.status == 200 and all(response.readline() for _ in range(rng.randint(1, 16))), "no stream")

    def malformed(self, rng: random.Random) -> None:
        whole = json.dumps(_chat(rng)).encode()
        self._refusal(rng.choice([whole[: rng.randrange(len(whole))], rng.randbytes(200), b"[" * 50_000, b"[]"]))

    def bad_field(self, rng: random.Random) -> None:
        name = rng.choice(["messages", "n", "temperature", "max_tokens", "tools", "response_format", "logit_bias"])
        self._refusal(json.dumps(_chat(rng, **{name: rng.choice([-1, "x", [[]], {"type": []}])})).encode())

    def too_long(self, rng: random.Random) -> None:
        self._refusal(json.dumps(_chat(rng, messages=[{"role": "user", "content": "x " * 200_000}])).encode())

    def _one(self, number: int) -> str:
        rng = random.Random(number)
        kind = rng.choice(self._kinds)
        try:
            kind(rng)
        except (WrongAnswerError, OSError, HTTPException, LookupError, ValueError) as error:
            self.faults.append(f"request {number} ({kind.__name__}): {error!r}")
        return kind.__name__

    def _answer(self, path: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
        """Every entry of `choices`, checked to hold one ending for each choice."""
        with self._sending(path, json.dumps(fields).encode()) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        _expect(response.status == 200, f"{response.status} {text}")
        bodies = [text]
        if fields.get("stream"):
            *bodies, last = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
            _expect(last == "[DONE]", last)
        choices = [choice for body in bodies for choice in json.loads(body)["choices"]]
        _expect(sum(choice["finish_reason"] is not None for choice in choices) == fields.get("n", 1), text)
        return choices

    def _refusal(self, body: bytes) -> None:
        with self._sending(_CHAT, body) as connection:
            response = connection.getresponse()
            _expect(response.status == 400 and json.load(response)["error"]["message"], response.status)

    def _metrics(self) -> dict[str, float]:
        with self._sending("/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name.removeprefix("foredraft:"), *each.labels.values()]): each.value for each in samples}

    @contextmanager
    def _sending(self, path: str, body: bytes | None = None, headers: Any = ()) -> Iterator[HTTPConnection]:
        with closing(HTTPConnection(HOST, self._port, timeout=_HANG_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, body, dict(headers))
            yield connection


def _soak(port: int, requests: int, clients: int) -> list[str]:
    soak, readings, start = Soak(port), [], time.monotonic()
    print("| Requests | Seconds | Resident MB | Open files | Prefix cache MB |\n|---|---|---|---|---|")
    for phase in range(_PHASES):
        numbers = range(phase * requests // _PHASES, (phase + 1) * requests // _PHASES)
        soak.run(numbers, clients)
        metrics = soak.settled_metrics()
        memory, files = metrics.get("process_resident_memory_bytes", 0), metrics.get("process_open_fds", 0)
        readings.append((memory, files))
        cells = [numbers.stop, time.monotonic() - start, memory / 1e6, files, metrics["prefix_cache_bytes"] / 1e6]
        print("| {} | {:.0f} | {:.1f} | {:.0f} | {:.1f} |".format(*cells), flush=True)

    (warm_memory, _), (memory, files) = readings[_WARM_PHASES - 1], readings[-1]
    if not memory:
        print("\nMemory and open files were not checked: the server reports them only on Linux.")
    if memory > warm_memory * (1 + _MOST_GROWTH):
        soak.faults.append(f"resident memory grew from {warm_memory / 1e6:.1f} to {memory / 1e6:.1f} MB")
    if files > readings[0][1]:
        soak.faults.append(f"open files grew from {readings[0][1]:.0f} to {files:.0f}")
    print("\nSent: " + ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in soak.sent.most_common()) + ".")
    prefix = "request_success_total "
    endings = [f"{count:.0f} {name.removeprefix(prefix)}" for name, count in metrics.items() if name.startswith(prefix)]
    print(f"Choices ended: {', '.join(endings)}.")
    return list(dict.fromkeys(soak.faults))


def _flags(model: str | None, folder: Path) -> list[object]:
    if model is not None:
        return ["--model", model]
    sizes = {"max_position_embeddings": 1024, "num_key_value_heads": 4}
    target, draft = (write_checkpoint(folder / str(noise), perturb=noise, **sizes) for noise in (0, 0.1))
    # So little cache memory that requests have to wait for it.
    return ["--model", target, "--draft", draft, "--draft", "lookup", "--cache-bytes", "12MB", "--threads", 1]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", help="a model with a chat template (default: a tiny random one, with a draft)")
    parser.add_argument("--requests", type=positive, default=2000)
    parser.add_argument("--clients", type=positive, default=32)
    parser.add_argument(
        "--load",
        nargs="?",
        const="",
        metavar="TEXT",
        help="run the load cases instead, or those with TEXT in their name",
    )
    options = parser.parse_args()
    with cleaning_up(), tempfile.TemporaryDirectory() as folder:
        if options.load is not None:
            faults = run_load_cases(Path(folder), options.load)
        else:
            flags = [*_flags(options.model, Path(folder)), "--max-queue", max(256, 8 * options.clients)]
            with foredraft_server(*flags) as port:
                faults = _soak(port, options.requests, options.clients)
    if faults:
        sys.exit("\n".join([f"Failed, with {len(faults)} faults:", *faults[:20]]))
    print("Passed.")


if __name__ == "__main__":
    main()
