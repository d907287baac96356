"""The server's throughput, against itself without speculation and against llama-server.

A turn is one wave of streamed requests, one for each client, timed from the first byte sent to the last received, so
reading the prompts counts. Every contender takes each turn, and a different one goes first each time.
"""

import argparse
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from benchmarks.command import cleaning_up, positive
from benchmarks.servers import LLAMA_SAMPLERS, add_llama_flags, ask, foredraft_server, llama_server, llama_settings
from benchmarks.workloads import NAMES, Request, add_workload_flags, requests_for
from foredraft import LLM, ForedraftError
from foredraft.bench.hardware import processor_name
from foredraft.bench.intervals import speedup
from foredraft.bench.tables import interval
from foredraft.bench.trials import in_turn

_OURS = "Foredraft, defaults"


def streamed_tokens(port: int, fields: dict[str, Any], request: Request) -> int:
    body = asdict(request) | fields | {"stream": True, "stream_options": {"include_usage": True}}
    lines = ask(port, "/v1/completions", body).split("\n")
    last = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")][-1]
    usage = last.get("usage") or {}
    if usage.get("prompt_tokens") != len(request.prompt) or usage.get("prompt_tokens_details", {}).get("cached_tokens"):
        raise ForedraftError(f"a server failed, or did not read the prompt's {len(request.prompt)} tokens: {last}")
    return usage["completion_tokens"]


def time_wave(port: int, fields: dict[str, Any], wave: Sequence[Request]) -> tuple[float, int]:
    """The seconds that the requests take together, and their new tokens."""
    with ThreadPoolExecutor(len(wave)) as clients:
        start = time.perf_counter()
        tokens = sum(clients.map(partial(streamed_tokens, port, fields), wave))
        return time.perf_counter() - start, tokens


def time_llama(flags: argparse.Namespace, setting: Sequence[object], wave: Sequence[Request]) -> tuple[float, int]:
    """On a server for this wave alone, which holds no memory during the others' turns."""
    with llama_server(flags, wave, *setting) as port:
        return time_wave(port, LLAMA_SAMPLERS | {"cache_prompt": False}, wave)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.throughput", description=__doc__)
    add_workload_flags(parser)
    add_llama_flags(parser)
    parser.add_argument("--workload", choices=NAMES, default="chat")
    parser.add_argument("--clients", type=positive, nargs="+", default=[1, 4, 16])
    parser.add_argument("--turns", type=positive, help="(default: enough for 8 prompts, and at least 2)")
    flags = parser.parse_args()
    with cleaning_up() as stack:
        turns = {clients: flags.turns or max(2, 8 // clients) for clients in flags.clients}
        with LLM(flags.model, draft="none", weights=flags.weights) as llm:
            requests = {n: requests_for(flags.workload, n * turns[n], llm.tokenize, flags) for n in flags.clients}
            warm_up = Request(llm.tokenize("The ferry"), seed=0, max_tokens=8, temperature=0)
        contenders = {}
        for name, setting in {_OURS: [], "Foredraft, plain": ["--lookahead", 0]}.items():
            model = ["--model", flags.model, "--weights", flags.weights, "--threads", flags.threads]
            port = stack.enter_context(foredraft_server(*model, *setting))
            contenders[name] = partial(time_wave, port, {"use_cache": False})
            contenders[name]([warm_up])
        for name, setting in llama_settings(flags.workload, flags).items():
            contenders[f"llama.cpp, {name}"] = partial(time_llama, flags, setting)

        print(f"{processor_name()}, {flags.threads} threads. {flags.model} ({flags.weights}), {flags.workload}.\n")
        print("| Clients | Contender | Tokens/s | Our lead (95% interval) |\n|---|---|---|---|", flush=True)
        for clients in requests:
            timings: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
            for turn in range(turns[clients]):
                for name in in_turn(list(contenders), turn):
                    timings[name].append(contenders[name](requests[clients][turn :: turns[clients]]))
            for name, waves in timings.items():
                seconds, tokens = map(sum, zip(*waves, strict=True))
                lead = "" if name == _OURS else interval(speedup(waves, timings[_OURS]))
                print(f"| {clients} | {name} | {tokens / seconds:.1f} | {lead} |", flush=True)


if __name__ == "__main__":
    main()
