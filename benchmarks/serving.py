"""The server's throughput, against the library, against itself without speculation, and against llama-server.

A turn is one wave of streamed requests, one for each client, timed from the first byte sent to the last received, so
reading the prompts counts. Every contender takes each turn, and a different one goes first each time.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.command import cleaning_up, positive
from benchmarks.peers.engine import WARM_UP, Models, PeerError, Request, Setting, require
from benchmarks.peers.llama_cpp import DRAFT_TYPE, TARGET_TYPES, llama_server
from benchmarks.peers.turns import described
from benchmarks.workloads import DRAFT, NAMES, TARGET, load_workload, other_prompts
from foredraft import LLM
from foredraft.bench.intervals import speedup
from foredraft.bench.trials import in_turn
from foredraft.machine import default_threads

HOST = "127.0.0.1"

Timing: TypeAlias = tuple[float, int]
"""Seconds, and the new tokens that they gave."""
Contender: TypeAlias = Callable[[Sequence[Request]], Timing]

_SERVER, _PLAIN, _LIBRARY, _LLAMA = "Server", "Server without speculation", "Library", "llama-server"
_TURNS = {1: 8, 4: 4}
"""By the number of clients. More get two."""
_LLAMA_PLAIN: Setting = {"flash-attn": "on", "load-mode": "none"}
_LLAMA_SETTINGS: list[Setting] = [
    _LLAMA_PLAIN,
    _LLAMA_PLAIN | {"spec-type": "draft-simple", "spec-draft-n-max": 3, "spec-draft-sampling": "probabilistic"},
]
_SPARE_CONTEXT = 128


@contextmanager
def foredraft_server(*flags: object) -> Iterator[int]:
    """Run `foredraft serve` on a free loopback port."""
    command = [sys.executable, "-m", "foredraft", "serve", "--host", HOST, "--port", "0", *map(str, flags)]
    environment = {name: value for name, value in os.environ.items() if name != "FOREDRAFT_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not (found := re.search(r"^Serving .* at http://[\d.]+:(\d+)/v1", Path(log.name).read_text(), re.M)):
                if process.poll() is not None:
                    raise PeerError(f"the server did not start. Its log:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield int(found[1])
        finally:
            process.kill()


def _streamed(port: int, extensions: dict[str, Any], request: Request) -> int:
    """Read a whole stream, and return its number of tokens."""
    body = asdict(request) | extensions | {"stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        text = connection.getresponse().read().decode()
    events = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: {")]
    if not events or not (usage := events[-1].get("usage")):
        raise PeerError(f"a request failed: {text[-300:]}")
    if usage["prompt_tokens"] != len(request.prompt) or usage.get("prompt_tokens_details", {}).get("cached_tokens"):
        raise PeerError(f"a server did not read exactly the prompt's {len(request.prompt)} tokens: {usage}")
    return int(usage["completion_tokens"])


def _wave(answer: Callable[[Request], int], requests: Sequence[Request]) -> Timing:
    with ThreadPoolExecutor(len(requests)) as clients:
        start = time.perf_counter()
        tokens = sum(clients.map(answer, requests))
        return time.perf_counter() - start, tokens


def _in_library(llm: LLM, request: Request) -> int:
    return sum(len(delta.token_ids) for delta in llm.stream(**asdict(request), use_cache=False))


def _ours(options: argparse.Namespace, stack: ExitStack, *flags: object) -> Callable[[Request], int]:
    common = ["--model", options.model, "--weights", options.weights, "--threads", options.threads]
    return partial(_streamed, stack.enter_context(foredraft_server(*common, *flags)), {"use_cache": False})


def _llama(options: argparse.Namespace, setting: Setting, warm_up: Request, requests: Sequence[Request]) -> Timing:
    """A server for this wave alone, with a slot for each client, which holds no memory during the others' turns."""
    server, target, draft = _llama_files(options)
    context = len(requests) * (max(len(each.prompt) + each.max_tokens for each in requests) + _SPARE_CONTEXT)
    flags = {"model": target, "threads": options.threads, "parallel": len(requests), "ctx-size": context}
    if "draft-simple" in setting.get("spec-type", ""):
        flags["spec-draft-model"] = draft
    with llama_server(server, flags | {"cache-ram": 0} | setting) as port:
        # Its default chain of samplers adds top-k and min-p, and applies the temperature last.
        answer = partial(_streamed, port, {"samplers": ["temperature", "top_p"], "cache_prompt": False})
        answer(warm_up)
        return _wave(answer, requests)


def _llama_files(options: argparse.Namespace) -> tuple[Path, Path, Path]:
    models = Models(options.model, options.draft, options.models)
    target, draft = models.gguf(models.target, TARGET_TYPES[options.weights]), models.gguf(models.draft, DRAFT_TYPE)
    return options.llama_cpp.absolute() / "bin" / "llama-server", target, draft


def _measure(contenders: dict[str, Contender], waves: Sequence[Sequence[Request]]) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for turn, wave in enumerate(waves):
        for name in in_turn(list(contenders), turn):
            seconds, tokens = contenders[name](wave)
            timings[name].append((seconds, tokens))
            place = f"{len(wave)} at once, turn {turn + 1}/{len(waves)}"
            print(f"{place}: {name}: {tokens} tokens in {seconds:.2f} s", file=sys.stderr)
    return timings


def _rows(clients: int, timings: dict[str, list[Timing]]) -> Iterator[str]:
    speeds = {name: sum(tokens for _, tokens in each) / sum(time for time, _ in each) for name, each in timings.items()}
    best_llama = max((name for name in speeds if name.startswith(_LLAMA)), key=speeds.__getitem__, default=None)
    for name, speed in speeds.items():
        ratio = ""
        if name != _SERVER and (estimate := speedup(timings[name], timings[_SERVER])):
            by_turn = [(a / m) / (b / n) for (a, m), (b, n) in zip(timings[name], timings[_SERVER], strict=True)]
            ratio = f"{estimate.value:.2f}x ({min(by_turn):.2f}-{max(by_turn):.2f})"
        label = f"{name} (its best)" if name == best_llama else name
        yield f"| {clients} | {len(timings[name])} | {label} | {speed:.1f} | {ratio} |"


def _run(options: argparse.Namespace, stack: ExitStack) -> None:
    if options.llama_cpp:
        require(*_llama_files(options))
    workload = load_workload(options.workload, options.data)
    prompts = workload.prompts + other_prompts(options.workload, options.data)
    if max(options.clients) > len(prompts):
        raise PeerError(f"{workload.name} has only {len(prompts)} prompts; use fewer clients")
    sampling = workload.options | ({"max_tokens": options.max_tokens} if options.max_tokens else {})

    llm = stack.enter_context(LLM(options.model, weights=options.weights, threads=options.threads))
    requests = [Request(llm.tokenize(prompt), seed, **sampling) for seed, prompt in enumerate(prompts)]
    warm_up = replace(requests[0], prompt=llm.tokenize(WARM_UP), max_tokens=12, stop=())
    answers = {_SERVER: _ours(options, stack), _PLAIN: _ours(options, stack, "--lookahead", 0)}
    if 1 in options.clients:
        answers[_LIBRARY] = partial(_in_library, llm)
    for answer in answers.values():
        answer(warm_up)
    contenders: dict[str, Contender] = {name: partial(_wave, answer) for name, answer in answers.items()}
    for setting in (options.llama_setting or _LLAMA_SETTINGS) if options.llama_cpp else []:
        contenders[f"{_LLAMA} {described(setting)}".strip()] = partial(_llama, options, setting, warm_up)

    limit = f"replies of at most {sampling['max_tokens']} tokens"
    print(f"{options.model}, {options.weights} weights, {options.threads} threads; {workload.name}, {limit}.\n")
    print("| Clients | Turns | Contender | Tokens/s | The server against it (least and most in a turn) |")
    print("|---|---|---|---|---|")
    for clients in options.clients:
        count = clients * min(options.turns or _TURNS.get(clients, 2), len(requests) // clients)
        # The reported prompts come first. Any others are spread over the rest.
        first, rest = requests[: len(workload.prompts)][:count], requests[len(workload.prompts) :]
        chosen = first + [rest[index * len(rest) // (count - len(first))] for index in range(count - len(first))]
        waves = [chosen[start : start + clients] for start in range(0, count, clients)]
        field = {name: contender for name, contender in contenders.items() if name != _LIBRARY or clients == 1}
        print("\n".join(_rows(clients, _measure(field, waves))), flush=True)


def _setting(text: str) -> Setting:
    if not all("=" in pair for pair in text.split()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of flags such as 'flash-attn=on spec-draft-n-max=3'")
    return dict(pair.split("=", 1) for pair in text.split())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder with humaneval.jsonl, xsum.jsonl and spec_bench.jsonl")
    add("--llama-cpp", type=Path, metavar="BUILD", help="the folder that holds bin/llama-server")
    add("--models", type=Path, default=Path(), metavar="FOLDER", help="the converted models")
    add("--llama-setting", type=_setting, action="append", metavar="'FLAG=VALUE ...'", help="a candidate; repeatable")
    add("--model", default=TARGET)
    add("--draft", default=DRAFT, help="llama-server's draft model; Foredraft chooses its own")
    add("--weights", choices=TARGET_TYPES, default="original")
    add("--workload", choices=NAMES, default="chat")
    add("--clients", type=positive, nargs="+", default=[1, 4, 16])
    add("--turns", type=positive, help="at each number of clients (default: 8 for one, 4 for four, and otherwise 2)")
    add("--max-tokens", type=positive, help="instead of the workload's")
    add("--threads", type=positive, default=default_threads())
    options = parser.parse_args()
    with cleaning_up() as stack:
        _run(options, stack)


if __name__ == "__main__":
    main()
