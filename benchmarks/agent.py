"""Race a whole scripted conversation with tools through HTTP, against our own plain decoding and llama-server.

Each conversation gets a fresh server, so its turns share a prompt cache and nothing comes from an earlier run.
Each turn's time goes to stderr as it is measured, and the tables to stdout.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.command import cleaning_up, positive
from benchmarks.conversation import TOOLS, Message, Turn, called, turns
from benchmarks.servers import LLAMA_SAMPLERS, add_llama_flags, ask, foredraft_server, llama_settings, llama_slots
from foredraft import ForedraftError
from foredraft.bench.hardware import processor_name
from foredraft.bench.intervals import speedup
from foredraft.bench.tables import interval
from foredraft.bench.trials import in_turn
from foredraft.machine import default_threads

_OURS, _OURS_PLAIN, _PEER = "Foredraft, defaults", "Foredraft, plain", "llama.cpp"
_CONTEXT = 6144
_WARM_UP = {"messages": [{"role": "user", "content": "When does the ferry leave?"}], "max_tokens": 8}
_SAME_PROMPT = 0.02
"""Each engine renders the template itself, and their prompts' lengths may differ by this share."""


@dataclass(frozen=True)
class Contender:
    serve: Callable[[], AbstractContextManager[int]]
    fields: dict[str, Any]
    """Added to each request."""


@dataclass(frozen=True)
class Reply:
    message: Message
    seconds: float
    prompt_tokens: int
    read: int
    """The prompt's tokens that did not come from the cache."""
    written: int
    passes: int

    @property
    def gist(self) -> tuple[str, list[tuple[str, str]]]:
        """What it said and called, without the ids that differ from run to run."""
        functions = [call["function"] for call in self.message.get("tool_calls") or []]
        return (self.message.get("content") or "").strip(), [(each["name"], each["arguments"]) for each in functions]


Conversation = list[Reply]


def chat(port: int, body: dict[str, Any]) -> Reply:
    start = time.perf_counter()
    answer = json.loads(ask(port, "/v1/chat/completions", body | {"temperature": 0}))
    seconds, choice, usage = time.perf_counter() - start, answer["choices"][0], answer["usage"]
    prompt_tokens, written = usage["prompt_tokens"], usage["completion_tokens"]
    if "origins" in choice:  # a pass ends with a token of the model's own, unless the reply ends first
        passes = 1 + sum(token["origin"] != "accepted" for token in choice["origins"][:-1])
    else:
        passes = written - answer["timings"].get("draft_n_accepted", 0)
    read = prompt_tokens - usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(choice["message"], seconds, prompt_tokens, read, written, passes)


def converse(name: str, contender: Contender, script: Sequence[Turn]) -> Conversation:
    replies = []
    with contender.serve() as port:
        chat(port, _WARM_UP | contender.fields)  # warms up threads and memory
        for number, turn in enumerate(script, 1):
            body = {"messages": turn.messages, "tools": TOOLS, "max_tokens": turn.max_tokens}
            replies.append(reply := chat(port, body | contender.fields))
            work = f"read {reply.read} of {reply.prompt_tokens}, wrote {reply.written} in {reply.passes} passes"
            print(f"{name}, turn {number}: {reply.seconds:.1f} s, {work}: {reply.gist!s:.100}", file=sys.stderr)
    return replies


def contenders_for(flags: argparse.Namespace) -> dict[str, Contender]:
    ours = ["--model", flags.model or flags.gguf, "--weights", flags.weights, "--threads", flags.threads]
    drafts = {_OURS: flags.draft or ["auto"], _OURS_PLAIN: ["none"]}
    contenders = {
        name: Contender(
            partial(foredraft_server, *ours, *(f"--draft={each}" for each in drafts[name])), {"origins": True}
        )
        for name in drafts
    }
    for name, setting in llama_settings("agent", flags).items():
        serve = partial(llama_slots, flags, 1, _CONTEXT, "--jinja", *setting)
        contenders[f"{_PEER}, {name}"] = Contender(serve, LLAMA_SAMPLERS | {"cache_prompt": True})
    return contenders


def race(contenders: dict[str, Contender], script: Sequence[Turn], rounds: int) -> dict[str, list[Conversation]]:
    """We go first, and then no reply may be longer than ours was, so a peer that rambles adds nothing to a lead."""
    runs: dict[str, list[Conversation]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in in_turn(list(contenders), number):
            runs[name].append(conversation := converse(name, contenders[name], script))
            first = runs[_OURS][0]
            script = [replace(turn, max_tokens=reply.written) for turn, reply in zip(script, first, strict=True)]
            theirs, ours = conversation[-1].prompt_tokens, first[-1].prompt_tokens
            if abs(theirs - ours) > _SAME_PROMPT * ours:
                raise ForedraftError(
                    f"the last prompt has {ours} tokens for us and {theirs} for {name}, so the work differs; "
                    "use a model whose own template takes tools"
                )
    return runs


def report(runs: dict[str, list[Conversation]], script: Sequence[Turn]) -> None:
    """Counts are means over the rounds."""
    totals = {name: [(sum(reply.seconds for reply in each), 1) for each in runs[name]] for name in runs}
    seconds = {name: statistics.fmean(total for total, _ in totals[name]) for name in runs}
    best = min((name for name in runs if name.startswith(_PEER)), key=seconds.__getitem__, default=None)
    by_turn = {name: list(zip(*runs[name], strict=True)) for name in runs}

    _heading(
        "Contender", "Seconds", "Our lead (95% interval)", "Read", "Written", "Calls as scripted", "Same reply as ours"
    )
    for name, each in by_turn.items():
        lead = "" if name == _OURS else interval(speedup(totals[name], totals[_OURS]))
        counts = [f"{sum(_mean(replies, field) for replies in each):.0f}" for field in ("read", "written")]
        first = runs[name][0]
        right = sum(called(reply.message) == called(turn.scripted) for reply, turn in zip(first, script, strict=True))
        same = sum(reply.gist == ours.gist for reply, ours in zip(first, runs[_OURS][0], strict=True))
        shares = [f"{right} of {len(script)}", "" if name == _OURS else f"{same} of {len(script)}"]
        _row(f"**{name}**" if name == best else name, f"{seconds[name]:.1f}", lead, *counts, *shares)

    _heading("Contender", "Measure", *(f"{at}{', an edit' * turn.is_edit}" for at, turn in enumerate(script, 1)))
    for name, each in by_turn.items():
        _row(name, "Seconds", *(f"{_mean(replies, 'seconds'):.1f}" for replies in each))
        _row("", "Tokens read", *(f"{_mean(replies, 'read'):.0f}" for replies in each))
        _row("", "Tokens written", *(f"{_mean(replies, 'written'):.0f}" for replies in each))
        _row("", "Tokens a pass", *(f"{_mean(replies, 'written') / _mean(replies, 'passes'):.1f}" for replies in each))


def _mean(replies: Sequence[Reply], field: str) -> float:
    return statistics.fmean(getattr(reply, field) for reply in replies)


def _heading(*cells: str) -> None:
    print()
    _row(*cells)
    print("|---" * len(cells) + "|")


def _row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agent", description=__doc__)
    parser.add_argument("--model", help="Foredraft's (default: --gguf)")
    parser.add_argument("--weights", choices=["original", "int8", "int4"], default="original")
    parser.add_argument("--draft", action="append", help="Foredraft's, in place of its own choice; repeatable")
    parser.add_argument("--threads", type=positive, default=default_threads(), help="for every engine")
    parser.add_argument("--rounds", type=positive, default=3, help="conversations for each contender")
    parser.add_argument("--turns", type=positive, help="stop after this many, for a quick trial")
    add_llama_flags(parser)
    flags = parser.parse_args()
    if not (flags.model or flags.gguf):
        parser.error("give --gguf, or --model to leave llama.cpp out")
    with cleaning_up():
        script = turns()[: flags.turns]
        runs = race(contenders_for(flags), script, flags.rounds)
        print(f"{processor_name()}, {flags.threads} threads. {flags.model or flags.gguf}.")
        print("The peer's fastest setting is in bold.")
        report(runs, script)


if __name__ == "__main__":
    main()
