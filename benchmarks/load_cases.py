"""The soak's load cases: what one heavy or stalled request costs a well-behaved stream, and the process's memory.

Each case has a fresh process of its own, under a memory cap. This needs Linux.
"""

import json
import random
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from benchmarks.servers import HOST, ask, foredraft_server
from tests.support.checkpoints import CHAT_TEMPLATE, write_checkpoint

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_MEMORY_CAP = 6 * 10**9
_LONGEST_STALL = 1.0
_HANG_SECONDS = 120
_MOST_GROWTH = 15
"""Of time and of added memory, for a job ten times the size. The rest is room for noise."""
_LEAST_MEGABYTES = 2
"""Less than this cannot be told from noise, so it counts as this much."""
_LOOPS = (
    "{% if messages[0].content == 'loop' %}" + "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3 + "{% endif %}"
)


def _write_model(folder: Path) -> Path:
    """A long context and next to no arithmetic, so that the time is the server's own."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    write_checkpoint(
        folder, chat_template=_LOOPS + CHAT_TEMPLATE, max_position_embeddings=2**17, vocab_size=320, **sizes
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["=" * 128])  # as real vocabularies have, so that a text's length alone rules little out
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class _Cost(NamedTuple):
    seconds: float
    longest_stall: float | None
    peak_megabytes: float
    added_megabytes: float
    """How far the peak is above that of the process when it was ready."""


class _CappedProcess:
    def cap(self, pid: int) -> None:
        resource.prlimit(pid, resource.RLIMIT_AS, (_MEMORY_CAP, _MEMORY_CAP))
        self._status, self._peak = Path(f"/proc/{pid}/status"), 0.0

    def peak_megabytes(self) -> float:
        """The last reading, if the process has ended since."""
        if found := re.search(r"VmHWM:\s*(\d+)", self._status.read_text()):
            self._peak = int(found[1]) * 1024 / 1e6
        return self._peak


@contextmanager
def _posting(port: int, path: str, fields: dict[str, Any], headers: Any = ()) -> Iterator[HTTPConnection]:
    with closing(HTTPConnection(HOST, port, timeout=_HANG_SECONDS)) as connection:
        connection.request("POST", path, json.dumps(fields), dict(headers))
        yield connection


def _send(port: int, fields: dict[str, Any], status: int = 200, times: int = 1, headers: Any = ()) -> None:
    def once(_: int) -> None:
        with _posting(port, _CHAT if "messages" in fields else _COMPLETIONS, fields, headers) as connection:
            response = connection.getresponse()
            if (text := response.read()) and response.status != status:
                raise HTTPException(f"{response.status}, not {status}: {text[:200]!r}")

    with ThreadPoolExecutor(times) as pool:
        list(pool.map(once, range(times)))


def _generate(port: int, tokens: int, n: int = 1, prompts: int = 1) -> None:
    start = random.Random(0).choices(range(4, 300), k=tokens - 1)
    _send(port, {"prompt": [[*start, 4 + last] for last in range(prompts)], "n": n, "ignore_eos": True})


def _continue_chat(port: int, turns: int) -> None:
    history = [
        {"role": role, "content": f"<b>Ferry {turn}</b>?"} for turn in range(turns) for role in ("assistant", "user")
    ]
    _send(port, {"messages": history, "max_tokens": 16, "ignore_eos": True})


def _stall(port: int) -> None:
    """Return once the server has dropped both clients."""
    endless = {"prompt": "Go", "n": 4, "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    with _posting(port, _COMPLETIONS, endless), _posting(port, _COMPLETIONS, {}, {"Content-Length": "99"}) as sending:
        sending.sock.recv(1)
        deadline = time.monotonic() + _HANG_SECONDS
        while 'finished_reason="abort"' not in ask(port, "/metrics"):
            if time.monotonic() > deadline:
                raise TimeoutError("the client that never reads was not dropped")
            time.sleep(0.5)


def _from_another_site(port: int) -> None:
    _send(port, {"prompt": "Go"}, 403, headers={"Origin": "http://site.example", "Host": "site.example"})


_CASES: dict[str, Callable[[int], None]] = {
    "A prompt of 3,000 tokens": partial(_generate, tokens=3000),
    "A prompt of 30,000 tokens": partial(_generate, tokens=30_000),
    "`n=3`, 3,000 tokens": partial(_generate, tokens=3000, n=3),
    "`n=30`, 3,000 tokens": partial(_generate, tokens=3000, n=30),
    "A history of 50 turns": partial(_continue_chat, turns=50),
    "A history of 500 turns": partial(_continue_chat, turns=500),
    "`n=32`, 30,000 tokens": partial(_generate, tokens=30_000, n=32),
    "`n=32`, 100,000 tokens": partial(_generate, tokens=100_000, n=32),
    "`n=32`, `lookahead=64`": partial(
        _send, fields={"prompt": [5] * 3000, "n": 32, "lookahead": 64, "max_tokens": 70, "ignore_eos": True}
    ),
    "200 prompts of 5,000 tokens": partial(_generate, tokens=5000, prompts=200),
    "Three prompts of 7 MB": partial(_send, fields={"prompt": "a ferry " * 875_000}, status=400, times=3),
    "Three messages of 7 MB": partial(
        _send, fields={"messages": [{"role": "user", "content": "a ferry " * 875_000}]}, status=400, times=3
    ),
    "Eight endless templates": partial(
        _send, fields={"messages": [{"role": "user", "content": "loop"}]}, status=400, times=8
    ),
    "One client never reads, one never finishes sending": _stall,
    "A page from another site": _from_another_site,
}
_TENFOLD = {
    "Prompt": ("A prompt of 3,000 tokens", "A prompt of 30,000 tokens"),
    "`n`": ("`n=3`, 3,000 tokens", "`n=30`, 3,000 tokens"),
    "History": ("A history of 50 turns", "A history of 500 turns"),
    "History of a piped chat": ("A mean turn in a piped chat of 50 turns", "A mean turn in a piped chat of 500 turns"),
}


def _longest_stall(port: int, finished: Callable[[], bool]) -> float:
    """Stream one short reply after another, and one more at the end. The wait for each first token counts too."""
    longest, last_one = 0.0, False
    while not last_one:
        last_one, since = finished(), time.monotonic()
        fields = {"prompt": "Hello", "max_tokens": 32, "ignore_eos": True, "stream": True, "origins": True}
        with _posting(port, _COMPLETIONS, fields) as connection:
            for line in (response := connection.getresponse()):
                if response.status != 200 or line.startswith(b'data: {"error"'):
                    raise HTTPException(f"the well-behaved stream failed: {line!r}")
                if line.startswith(b"data:"):
                    longest, since = max(longest, time.monotonic() - since), time.monotonic()
    return longest


def _serve(flags: list[str], case: Callable[[int], None]) -> _Cost:
    def timed(port: int) -> float:
        start = time.monotonic()
        case(port)
        return time.monotonic() - start

    process = _CappedProcess()
    with ThreadPoolExecutor(1) as pool, foredraft_server(*flags, on_start=process.cap) as port:
        _continue_chat(port, turns=1)  # so that no case is charged for first uses
        ready = process.peak_megabytes()
        seconds = pool.submit(timed, port)
        stall = _longest_stall(port, seconds.done)
        return _Cost(seconds.result(), stall, peak := process.peak_megabytes(), peak - ready)


def _chat(flags: list[str], turns: int) -> _Cost:
    """The time is for each turn after the first. A template reads the whole history, so later turns take longer."""
    # Random bytes would come back as other tokens, so unlike a real chat's, no turn would go on from the last.
    command, process = [sys.executable, "-m", "foredraft", "chat", *flags, "--regex", "[0-9]{8}"], _CappedProcess()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as chat:
        process.cap(chat.pid)
        chat.stdin.write(b"".join(b"When does ferry %d leave?\n" % turn for turn in range(1 + turns)))
        chat.stdin.close()
        chat.stdout.readline()
        start, ready = time.monotonic(), process.peak_megabytes()
        peak = max((process.peak_megabytes() for _ in chat.stdout), default=ready)
        seconds = (time.monotonic() - start) / turns
    if chat.returncode:
        raise ChildProcessError(f"foredraft chat ended with status {chat.returncode}")
    return _Cost(seconds, None, peak, peak - ready)


def _report_growth(costs: dict[str, _Cost]) -> list[str]:
    """Print a row for each pair of sizes that was run, and return the faults."""
    faults = []
    pairs = {kind: [costs[name] for name in names] for kind, names in _TENFOLD.items() if costs.keys() >= set(names)}
    if pairs:
        print("\n| Ten times the | Time | Added memory |\n|---|---|---|")
    for kind, (usual, large) in pairs.items():
        times = large.seconds / usual.seconds
        memory = max(large.added_megabytes, _LEAST_MEGABYTES) / max(usual.added_megabytes, _LEAST_MEGABYTES)
        print(f"| {kind} | {times:.1f}x | {memory:.1f}x |")
        if max(times, memory) > _MOST_GROWTH:
            faults.append(f"{kind}: ten times the job took {times:.1f}x the time and {memory:.1f}x the memory")
    return faults


def run_load_cases(folder: Path, matching: str) -> list[str]:
    """Print a row for each case whose name contains `matching`, and return the faults."""
    flags = ["--model", str(_write_model(folder)), "--draft", "lookup", "--cache-bytes", "400MB", "--threads", "1"]
    runs = {name: partial(_serve, flags, case) for name, case in _CASES.items()}
    runs |= {f"A mean turn in a piped chat of {turns} turns": partial(_chat, flags, turns) for turns in (50, 500)}
    if not (names := [name for name in runs if matching in name]):
        return [f"no case has {matching!r} in its name; the cases are: {'; '.join(runs)}"]
    costs, faults = {}, []
    print("| Case | Seconds | Longest stall, s | Peak MB | Added MB |\n|---|---|---|---|---|")
    for name in names:
        seconds, stall, peak, added = costs[name] = runs[name]()
        shown_stall = "" if stall is None else f"{stall:.2f}"
        print(f"| {name} | {seconds:.3f} | {shown_stall} | {peak:.0f} | {added:.0f} |", flush=True)
        if stall and stall > _LONGEST_STALL:
            faults.append(f"{name}: a stream stalled for {stall:.2f} s")
    return faults + _report_growth(costs)
