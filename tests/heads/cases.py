"""Tiny heads with random weights, and their targets. Each head's config and tensors are as its oracle makes them."""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np

from tests.gguf.cases import CASES as FAMILY_CASES
from tests.native.models import read_tensors, write_tensors
from tests.support.checkpoints import write_checkpoint, write_safetensors

RECORDS = Path(__file__).with_name("oracles.jsonl")
VOCABULARY, WIDTH = 304, 84
TEXT = np.random.default_rng(0).integers(4, 300, 80).tolist()
LENGTHS = (33, 34, 37, 41, 42, 46, 66)
"""The rounds: each drafts after this many tokens of TEXT."""
DEPTH = 3

_DEEP = ("qwen3", FAMILY_CASES["qwen3"][1] | {"num_hidden_layers": 8})
TARGETS = {
    "mtp": FAMILY_CASES["qwen3.5"],
    "mtp with experts": FAMILY_CASES["qwen3.5 with experts"],
    "eagle-3": _DEEP,
    "eagle-3 of qwen3 layers": _DEEP,
    "eagle-3 from specforge": _DEEP,
    "assistant": FAMILY_CASES["gemma 4 edge"],
    "dflash": _DEEP,
    "dflash with a window": _DEEP,
}


@cache
def recorded():
    return dict(map(json.loads, RECORDS.read_text().splitlines()))


def write_target(folder, case):
    family, settings = TARGETS[case]
    tensors = read_tensors(write_checkpoint(folder, family, **settings))
    # transformers draws these at random, and the record needs the same target every time.
    rates = {name: np.linspace(0, 1, len(values)) for name, values in tensors.items() if name.endswith("A_log")}
    write_tensors(folder, tensors | rates)
    return folder


def random_tensors(shapes):
    tensors = {}
    for name, shape in shapes.items():
        rng = np.random.default_rng(zlib.crc32(name.replace("midlayer.", "layers.0.").encode()))
        if name == "d2t":
            tensors[name] = np.sort(rng.choice(VOCABULARY, shape[0], replace=False)) - np.arange(shape[0])
        else:
            mean, deviation = (1, 0.2) if len(shape) == 1 else (0, 1.5 / shape[-1] ** 0.5)
            tensors[name] = rng.normal(mean, deviation, shape).astype(np.float32)
    return tensors


def write_head(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_case(folder, case, **changes):
    """A head, with `changes` to its config."""
    record = recorded()[case]
    return write_head(folder, record["config"] | changes, random_tensors(record["shapes"]))
