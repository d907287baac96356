"""Foredraft against other engines, which take turns prompt by prompt. docs/peers.md has the set-up and the method."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import product
from pathlib import Path

from benchmarks.command import cleaning_up, positive
from benchmarks.peers import ours
from benchmarks.peers.comparison import compare
from benchmarks.peers.engine import WARM_UP, Models, Peer, Request
from benchmarks.peers.llama_cpp import TARGET_TYPES, LlamaCpp
from benchmarks.peers.python_peers import OpenVino, Transformers
from benchmarks.peers.tables import markdown
from benchmarks.peers.tuning import BestSettings, tune
from benchmarks.peers.turns import Prompts, Turns
from benchmarks.workloads import DRAFT, NAMES, REPORTED, TARGET, Workload, load_workload
from foredraft.bench.contenders import Contenders
from foredraft.bench.hardware import describe_hardware
from foredraft.files.journal import Journal
from foredraft.machine import default_threads
from foredraft.text.prompts import Prompt

_TUNING_PROMPTS = 4


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers.compare", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder with humaneval.jsonl, xsum.jsonl and spec_bench.jsonl")
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="for the journals and the best settings")
    add("--tune", action="store_true", help="find each peer's best settings, instead of comparing")
    add("--llama-cpp", type=Path, metavar="BUILD", help="the folder that holds bin/llama-server")
    add("--transformers", type=Path, metavar="PYTHON", help="an interpreter that has transformers")
    add("--openvino", type=Path, metavar="PYTHON", help="an interpreter that has openvino-genai")
    add("--models", type=Path, default=Path(), metavar="FOLDER", help="the converted models")
    add("--model", default=TARGET)
    add("--draft", default=DRAFT, help="the peers' draft model; Foredraft chooses its own")
    add("--weights", nargs="+", choices=TARGET_TYPES, default=["original"])
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--prompts", type=positive, help=f"the most a workload (default: {REPORTED}, or {_TUNING_PROMPTS} when tuning)")
    add("--max-tokens", type=positive, help="instead of the workload's")
    add("--threads", type=positive, default=default_threads())
    options = parser.parse_args()
    if not (options.llama_cpp or options.transformers or options.openvino):
        parser.error("give at least one of --llama-cpp, --transformers and --openvino")
    if not options.llama_cpp and options.weights != ["original"]:
        parser.error("only llama.cpp is compared at int8 and int4; give --llama-cpp")
    return options


def _peers(options: argparse.Namespace) -> list[Peer]:
    models, threads = Models(options.model, options.draft, options.models), options.threads
    peers: list[Peer] = []
    if options.llama_cpp:
        peers.append(LlamaCpp(options.llama_cpp.absolute(), models, options.weights, threads))
    if options.transformers:
        peers.append(Transformers(options.transformers, models, threads))
    if options.openvino:
        peers.append(OpenVino(options.openvino, models, threads))
    return peers


def _prompts(workload: Workload, tokenize: Callable[[Prompt], list[int]], options: argparse.Namespace) -> Prompts:
    available = len(workload.prompts)
    count = min(available, options.prompts or (_TUNING_PROMPTS if options.tune else REPORTED))
    sampling = workload.options | {"stop": tuple(workload.options.get("stop", ()))}
    sampling["max_tokens"] = options.max_tokens or sampling["max_tokens"]
    picked = [index * available // count for index in range(count)]
    return Prompts(workload.name, [Request(tokenize(workload.prompts[index]), index, **sampling) for index in picked])


def _run(options: argparse.Namespace, stack: ExitStack) -> None:
    peers = [stack.enter_context(closing(peer)) for peer in _peers(options)]
    workloads = [load_workload(name, options.data, tuning=options.tune) for name in dict.fromkeys(options.workloads)]
    options.output.mkdir(parents=True, exist_ok=True)
    best = BestSettings(options.output / "best.json")

    targets = {
        weights: stack.enter_context(closing(Contenders(options.model, weights=weights, threads=options.threads)))
        for weights in dict.fromkeys(options.weights)
    }
    first = targets[options.weights[0]]
    tokenize = first.session(**ours.PLAIN).tokenize
    cells = list(product(targets, [_prompts(workload, tokenize, options) for workload in workloads]))

    hardware = describe_hardware(first.instruction_set, options.threads)
    kind = "tuning" if options.tune else "comparison"
    settings = {"model": options.model, "draft": options.draft}
    settings |= {name: asdict(hardware)[name] for name in ("processor", "instruction_set", "threads")}
    journal = stack.enter_context(Journal(options.output / f"{kind}.jsonl", f"peer {kind}", settings))
    turns = Turns(journal, tokenize(WARM_UP))

    if options.tune:
        for peer, (weights, prompts) in product(peers, cells):
            tune(peer, weights, prompts, turns, best)
        print(f"The best settings are in {options.output / 'best.json'}.")
        return
    foredraft = ours.Foredraft(targets)
    comparisons = [compare(foredraft, peers, weights, prompts, turns, best) for weights, prompts in cells]
    sizes = ", ".join(dict.fromkeys(f"{prompts.workload} {len(prompts.requests)}" for _, prompts in cells))
    limit = f" Replies of at most {options.max_tokens} tokens." if options.max_tokens else ""
    print(f"{options.model} on {hardware.processor}, {hardware.threads} threads. Prompts: {sizes}.{limit}\n")
    print(markdown(comparisons))


def main() -> None:
    options = _arguments()
    with cleaning_up("Interrupted. The same command carries on from the last whole turn.") as stack:
        _run(options, stack)


if __name__ == "__main__":
    main()
