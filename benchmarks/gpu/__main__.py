"""The command: which measurements there are, and in what order they are taken."""

import argparse
import os
import sys

from benchmarks import gpu
from benchmarks.command import cleaning_up, positive
from benchmarks.gpu.runner import Measurement, Runner
from benchmarks.gpu.sizes import REAL, TINY, Size
from benchmarks.gpu.tables import cpu_table, gpu_tables
from foredraft import machine

GROUPS = ("foredraft", "cpu", "transformers")


def thread_counts() -> list[int]:
    cores = machine.default_threads()
    return sorted({*(1 << power for power in range(cores.bit_length())), cores})


def plan(size: Size) -> dict[str, list[Measurement]]:
    """torch.compile comes last, as it is the likeliest to run out of time."""

    def of(name: str, function: str, *arguments: object) -> Measurement:
        return Measurement(name, f"benchmarks.gpu.{function}", (size, *arguments))

    device = of("the device", "ours:machine")
    theirs = [of(f"transformers, {name}", f"theirs:{name}") for name in ("prefill", "eager", "assisted", "compiled")]
    return {
        "foredraft": [
            device,
            of("a bare read", "ours:bare_read"),
            of("passes", "ours:passes"),
            of("plain decoding", "ours:decoding", "none"),
            of("prefill", "ours:prefill"),
            of("the draft's agreement", "ours:agreement", "draft"),
            of("decoding with the draft", "ours:decoding", "draft"),
            of("the head's agreement", "ours:agreement", "head"),
            of("decoding with the head", "ours:decoding", "head"),
        ],
        "cpu": [of(f"CPU threads: {threads}", "cores:with_threads", threads) for threads in thread_counts()],
        "transformers": [device, *theirs],
    }


def has_gpu() -> bool:
    try:
        import torch
    except ImportError:
        sys.exit('error: this needs PyTorch; pip install ".[gpu,transformers]"')
    return torch.cuda.is_available()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=gpu.__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="cpu alone needs no GPU")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark itself, on a CPU under the interpreter")
    parser.add_argument("--limit", type=positive, default=150, help="seconds for each measurement (%(default)s)")
    parser.add_argument("--total", type=positive, default=330, help="seconds for all of them (%(default)s)")
    flags = parser.parse_args()
    size, times_gpu = TINY if flags.tiny else REAL, set(flags.only) != {"cpu"}
    if flags.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not has_gpu() and times_gpu:
        sys.exit("error: PyTorch finds no GPU; check its build and the driver, or give --tiny or --only cpu")
    else:
        os.environ.pop("TRITON_INTERPRET", None)

    runner = Runner(flags.limit, flags.total)
    with cleaning_up():
        for group, measurements in plan(size).items():
            if group in flags.only:
                runner.take(measurements)
    if times_gpu:
        print(f"\n{gpu_tables(runner.figures, size)}")
    if "cpu" in flags.only:
        print(f"\n{cpu_table(runner.figures, size, thread_counts())}")
    if runner.failures:
        sys.exit("\n".join(["", *(f"Not measured: {name} ({reason})" for name, reason in runner.failures.items())]))


if __name__ == "__main__":
    main()
