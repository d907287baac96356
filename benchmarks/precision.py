"""How far each weight format's predictions are from those of transformers in float32, which this script needs."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.command import TARGET, cleaning_up
from foredraft.backends.cpu import CpuBackend
from foredraft.bench.workloads import read_workloads
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed

FORMATS = [("original", True), ("original", False), ("int8", False), ("int4", False)]
TEXTS, TOKENS = 4, 150
"""Of news, and as many of code. One short text alone can reverse the order of two formats."""
OPENING = 4
"""A text's first tokens draw the attention that has nowhere else to go, and any rounding upsets them far more."""


def texts_in(data: Path, model: str) -> list[list[int]]:
    tokenizer, chosen = AutoTokenizer.from_pretrained(model), []
    for file in "xsum.jsonl", "humaneval.jsonl":
        prompts = [case.prompt for case in read_workloads(data / file)[0].cases]
        texts = [tokenizer(p if isinstance(p, str) else p[-1]["content"]).input_ids for p in reversed(prompts)]
        chosen += [ids[:TOKENS] for ids in texts if len(ids) >= TOKENS][:TEXTS]
    return chosen


def measure(flags: argparse.Namespace) -> None:
    texts = texts_in(flags.data, flags.model)

    def by_transformers(dtype: torch.dtype) -> torch.Tensor:
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype)(torch.tensor(texts)).logits

    def report(label: str, logits: torch.Tensor) -> None:
        divergence = (reference.exp() * (reference - logits.double().log_softmax(-1))).sum(-1)
        print(f"| {label} | {divergence.mean():.2g} | {divergence[:, OPENING:].mean():.2g} |", flush=True)

    reference = by_transformers(torch.float32).double().log_softmax(-1)
    print(f"| Weights | Mean KL | Past the first {OPENING} tokens |\n|---|---|---|")
    runs = {weights + ", dtype float32" * float32: (flags.model, weights, float32) for weights, float32 in FORMATS}
    runs |= {Path(name).name: (name, "original", False) for name in flags.gguf}
    for label, (name, weights, float32) in runs.items():
        model = CpuBackend().load(open_checkpoint(name), weights, float32=float32)
        logits = [model.forward([Feed(model.new_cache(), ids, want=range(len(ids)))])[0] for ids in texts]
        report(label, torch.from_numpy(np.stack(logits)))
    if flags.bf16:
        report("transformers, bf16", by_transformers(torch.bfloat16))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with xsum.jsonl and humaneval.jsonl")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--gguf", action="append", default=[], help="a file of the same model; repeatable")
    parser.add_argument("--bf16", action="store_true", help="add transformers in bf16, which is slow on most CPUs")
    with cleaning_up():
        measure(parser.parse_args())


if __name__ == "__main__":
    main()
