"""Peak memory and start-up time of `foredraft generate`. Flags that are not listed here go to that command.

With --gguf it takes turns with llama-server, which is timed from its start to its first token of the same prompt.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.command import TARGET, cleaning_up, positive
from benchmarks.servers import add_llama_flags, ask, llama_server
from benchmarks.workloads import Request
from foredraft import ForedraftError
from foredraft.bench.hardware import processor_name
from foredraft.checkpoint import Checkpoint, open_checkpoint
from foredraft.machine import default_threads

_PROMPT = "Name three rivers."


def stored_bytes(checkpoint: Checkpoint) -> int:
    if checkpoint.gguf_file:
        return sum(size for _, size, _ in checkpoint.version())
    checkpoint.weights().close()  # which downloads them
    return sum(file.stat().st_size for file in Path(checkpoint.version()[0]).glob("*.safetensors"))


def run_ours(arguments: list[str]) -> tuple[float, int]:
    """The seconds to the first output, and the peak bytes."""
    command = [sys.executable, "-m", "foredraft", "generate", _PROMPT, "--max-tokens", "32", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ForedraftError("foredraft generate failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_llama(flags: argparse.Namespace, prompt: list[int]) -> float:
    start = time.perf_counter()
    with llama_server(flags, [Request(prompt, seed=0, max_tokens=1, temperature=0)]) as port:
        ask(port, "/completion", {"prompt": prompt, "max_tokens": 1})
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", "-m", default=TARGET)
    parser.add_argument("--threads", type=positive, default=default_threads())
    parser.add_argument("--runs", type=positive, default=3, help="the first may find the files on disk, not cached")
    add_llama_flags(parser)
    flags, others = parser.parse_known_args()
    with cleaning_up():
        checkpoint = open_checkpoint(flags.model)
        weights = stored_bytes(checkpoint)
        print(f"{processor_name()}. {flags.model} has {weights / 1e9:.2f} GB of weights as stored.", flush=True)
        for _ in range(flags.runs):
            seconds, peak = run_ours(["--model", flags.model, "--threads", str(flags.threads), *others])
            memory = f"{peak / 1e9:.2f} GB, {peak / weights:.3f}x the weights"
            print(f"First token after {seconds:.2f} s. Peak memory {memory}.", flush=True)
            if flags.gguf:
                prompt = checkpoint.tokenizer().encode_chat([{"role": "user", "content": _PROMPT}], None, 1024)
                theirs = run_llama(flags, prompt)
                print(f"llama-server's after {theirs:.2f} s, so ours took {seconds / theirs:.2f}x as long.", flush=True)


if __name__ == "__main__":
    main()
