"""Race Foredraft's defaults against its own plain decoding and against llama-server, one prompt at a time.

Each reply's time goes to stderr as it is measured, and each workload's table to stdout.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.command import cleaning_up, positive
from benchmarks.servers import LLAMA_SAMPLERS, add_llama_flags, ask, llama_server, llama_settings
from benchmarks.workloads import NAMES, Request, add_workload_flags, requests_for
from foredraft import ForedraftError
from foredraft.bench.contenders import Contenders
from foredraft.bench.hardware import describe_hardware
from foredraft.bench.intervals import speedup
from foredraft.bench.tables import interval, number
from foredraft.bench.trials import in_turn, run_trial
from foredraft.engine.session import Session
from foredraft.files.journal import fingerprint

_OURS, _OURS_PLAIN, _PEER = "Foredraft, defaults", "Foredraft, plain", "llama.cpp"
_WARM_UP_PROMPTS = 16
_PLAIN_TOKENS = 17
"""A plain step's time does not depend on the text, so the first token and 16 steps are enough."""


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    first_token_seconds: float
    decoding: tuple[float, int]
    """The seconds after the first output, and the tokens after it."""


def our_reply(session: Session, request: Request, *, warm: bool = False) -> Reply:
    trial = run_trial(session, warm=warm, **asdict(request))
    return Reply(trial.text, trial.token_ids, trial.first_token_seconds, trial.decoding)


def warm_up(session: Session, workload: str, flags: argparse.Namespace) -> None:
    """Generate `--warm-up` tokens, from prompts that are not reported."""
    others, left = argparse.Namespace(**vars(flags) | {"tuning": True}), flags.warm_up
    for request in requests_for(workload, _WARM_UP_PROMPTS, session.tokenize, others):
        if left > 0:
            left -= len(
                our_reply(session, replace(request, max_tokens=min(left, request.max_tokens)), warm=True).token_ids
            )


class LlamaCpp:
    """Starts a server for each reply, so that only one copy of its weights is ever in memory.

    Reading a prompt is slow, and no part of the decoding time. So settings with the same kind of KV cache read it once:
    the first saves its slot, and the others restore that, which the server then cuts back to the prompt.
    """

    def __init__(self, flags: argparse.Namespace, folder: Path, max_tokens: int) -> None:
        self._flags, self._folder, self._max_tokens = flags, folder, max_tokens
        self._first_token_seconds: dict[str, float] = {}

    def reply(self, setting: Sequence[object], request: Request) -> Reply:
        name = fingerprint([request.prompt, "--flash-attn" in setting, "--spec-draft-model" in setting])
        is_saved = name in self._first_token_seconds
        body = asdict(request) | LLAMA_SAMPLERS | {"cache_prompt": is_saved, "return_tokens": True}
        whole = replace(request, max_tokens=self._max_tokens)  # the slot that is restored may hold a whole reply
        with llama_server(self._flags, [whole], *setting, "--slot-save-path", self._folder) as port:
            if is_saved:
                ask(port, "/slots/0?action=restore", {"filename": name})
            reply = json.loads(ask(port, "/completion", body))
            if not is_saved:
                ask(port, "/slots/0?action=save", {"filename": name})
        timings = reply["timings"]  # the server's own clock leaves HTTP out, and its first output is one token
        if timings["prompt_n"] + timings["cache_n"] != len(request.prompt):
            raise ForedraftError(f"llama-server did not take the prompt's {len(request.prompt)} tokens: {timings}")
        first_token = self._first_token_seconds.setdefault(name, timings["prompt_ms"] / 1e3)
        decoding = timings["predicted_ms"] / 1e3, timings["predicted_n"] - 1
        return Reply(reply["content"], reply["tokens"], first_token, decoding)


def race(
    workload: str, requests: Sequence[Request], contenders: dict[str, Callable[[Request], Reply]]
) -> dict[str, list[Reply]]:
    replies: dict[str, list[Reply]] = {name: [] for name in contenders}
    for turn, request in enumerate(requests):
        short = replace(request, max_tokens=min(request.max_tokens, _PLAIN_TOKENS))
        for name in in_turn(list(contenders), turn):
            replies[name].append(reply := contenders[name](short if "plain" in name else request))
            pace = f"{reply.decoding[1]} at {number(milliseconds([reply]), '.1f')} ms"
            place = f"{workload} {turn + 1}/{len(requests)}, {len(request.prompt)} tokens, {name}"
            print(f"{place}: {reply.first_token_seconds:.1f} s, then {pace}: {reply.text[:40]!r}", file=sys.stderr)
    return replies


def milliseconds(replies: Sequence[Reply]) -> float | None:
    seconds, tokens = map(sum, zip(*(reply.decoding for reply in replies), strict=True))
    return 1e3 * seconds / tokens if tokens else None


def agree(one: Reply, other: Reply) -> bool:
    """Whether two replies have the same tokens, as far as both go."""
    return all(a == b for a, b in zip(one.token_ids, other.token_ids, strict=False))


def report(workload: str, replies: dict[str, list[Reply]], *, greedy: bool) -> None:
    ours, paces = replies[_OURS], {name: milliseconds(each) for name, each in replies.items()}
    best = min((name for name in paces if name.startswith(_PEER) and paces[name]), key=paces.get, default=None)
    for name, theirs in replies.items():
        lead = interval(speedup([reply.decoding for reply in theirs], [reply.decoding for reply in ours]))
        first_token = statistics.fmean(reply.first_token_seconds for reply in theirs)
        comparable = name == _OURS_PLAIN or (greedy and name != _OURS)  # another engine samples other tokens
        same = f"{sum(map(agree, ours, theirs))} of {len(ours)}" if comparable else ""
        cells = [number(paces[name], ".1f"), "" if name == _OURS else lead, f"{first_token:.2f}", same]
        print("|", " | ".join([workload, f"**{name}**" if name == best else name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    add_workload_flags(parser)
    add_llama_flags(parser)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--prompts", type=positive, default=8, help="in each workload")
    parser.add_argument("--draft", action="append", help="Foredraft's, in place of its own choice; repeatable")
    parser.add_argument("--warm-up", type=positive, metavar="TOKENS", help="let recycling learn on other prompts first")
    flags = parser.parse_args()
    with cleaning_up() as stack:
        shared = stack.enter_context(closing(Contenders(flags.model, weights=flags.weights, threads=flags.threads)))
        sessions = {_OURS: shared.session(draft=flags.draft or "auto"), _OURS_PLAIN: shared.session(draft="none")}
        tokenize = sessions[_OURS].tokenize
        requests = {name: requests_for(name, flags.prompts, tokenize, flags) for name in flags.workloads}
        for session in sessions.values():
            run_trial(session, "The ferry", max_tokens=8, seed=0, ignore_eos=True)  # warms up threads and memory

        hardware = describe_hardware(shared.instruction_set, shared.threads)
        print(f"{hardware.processor}, {hardware.instruction_set}, {hardware.threads} threads.")
        print(f"{', '.join(model.name for model in shared.models)}. The peer's fastest setting is in bold.\n")
        print("| Workload | Contender | ms a token | Our lead (95% interval) | First token, s | Same reply as ours |")
        print("|---|---|---|---|---|---|", flush=True)
        for workload in requests:
            if flags.warm_up:
                warm_up(sessions[_OURS], workload, flags)
            with tempfile.TemporaryDirectory() as folder:
                contenders = {
                    name: partial(our_reply, session, warm=bool(flags.warm_up)) for name, session in sessions.items()
                }
                peer = LlamaCpp(flags, Path(folder), requests[workload][0].max_tokens)
                for name, setting in llama_settings(workload, flags).items():
                    contenders[f"{_PEER}, {name}"] = partial(peer.reply, setting)
                replies = race(workload, requests[workload], contenders)
            report(workload, replies, greedy=requests[workload][0].temperature == 0)


if __name__ == "__main__":
    main()
