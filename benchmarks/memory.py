"""Peak memory and start-up time of `foredraft generate`. Flags that are not listed here go to that command."""

import argparse
import os
import subprocess
import sys
import time
from math import prod

from benchmarks.command import TARGET, cleaning_up, positive
from foredraft import ForedraftError
from foredraft.bench.hardware import processor_name
from foredraft.checkpoint import open_checkpoint


def stored_bytes(model: str) -> int:
    with open_checkpoint(model).weights() as weights:
        return sum(prod(weights.shape(name)) * (4 if weights.dtype(name) == "f32" else 2) for name in weights.names)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", "-m", default=TARGET)
    parser.add_argument("--runs", type=positive, default=3, help="the first may find the files on disk, not cached")
    flags, others = parser.parse_known_args()
    command = [sys.executable, "-m", "foredraft", "generate", "Name three rivers.", "--max-tokens", "32"]
    command += ["--model", flags.model, *others]
    with cleaning_up():
        weights = stored_bytes(flags.model)
        print(f"{processor_name()}. {flags.model} has {weights / 1e9:.2f} GB of weights as stored.", flush=True)
        for _ in range(flags.runs):
            start = time.perf_counter()
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
                process.stdout.read(1)
                seconds = time.perf_counter() - start
                process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise ForedraftError("foredraft generate failed")
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            memory = f"{peak / 1e9:.2f} GB, {peak / weights:.3f}x the weights"
            print(f"First token after {seconds:.1f} s. Peak memory {memory}.", flush=True)


if __name__ == "__main__":
    main()
