"""How far each weight format's predictions are from those of transformers in float32, which this script needs."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.command import TARGET
from foredraft.backends.cpu import CpuBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed

TEXT = (
    "The tide had been out for an hour when the two surveyors reached the marsh. They had come to measure how far the "
    "sea wall had sunk since the spring, and neither expected good news. By noon they had eleven readings, all lower "
    "than the last, and a long walk back to the car in which to decide what to tell the council.\n\n"
)
FORMATS = [("original", True), ("original", False), ("int8", False), ("int4", False)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--model", default=TARGET)
    name = parser.parse_args().model
    ids = AutoTokenizer.from_pretrained(name)(TEXT + Path(__file__).with_name("edits.txt").read_text()).input_ids[:256]

    def by_transformers(dtype: torch.dtype) -> torch.Tensor:
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)(torch.tensor([ids])).logits[0]

    reference = by_transformers(torch.float32).double().log_softmax(-1)

    def report(label: str, logits: torch.Tensor) -> None:
        divergence = (reference.exp() * (reference - logits.double().log_softmax(-1))).sum(-1).mean()
        print(f"{label:25} KL {divergence:.1e}", flush=True)

    report("transformers, bf16", by_transformers(torch.bfloat16))
    for weights, float32 in FORMATS:
        model = CpuBackend().load(open_checkpoint(name), weights, float32=float32)
        (logits,) = model.forward([Feed(model.new_cache(), ids, want=range(len(ids)))])
        report(weights + ", dtype float32" * float32, torch.from_numpy(logits))


if __name__ == "__main__":
    main()
