"""transformers' figures, on the same weights."""

import copy
from functools import cache
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from benchmarks.gpu.models import Models, RandomCheckpoint
from benchmarks.gpu.sizes import Size
from benchmarks.gpu.timing import Deliver, decoding_rate, median_seconds

_ASSISTANT = {
    "num_assistant_tokens": 4,
    "num_assistant_tokens_schedule": "constant",
    "assistant_confidence_threshold": 0,
}
"""By default it drafts until it is unsure, up to 20 tokens, and this draft is as sure of its wrong guesses."""


class Streamer(transformers.generation.BaseStreamer):
    def __init__(self, deliver: Deliver) -> None:
        self._deliver, self._is_prompt = deliver, True

    def put(self, value: torch.Tensor) -> None:
        if not self._is_prompt:
            self._deliver(value.flatten().tolist())
        self._is_prompt = False

    def end(self) -> None:
        pass


def network_of(checkpoint: RandomCheckpoint, device: str) -> transformers.PreTrainedModel:
    weights = checkpoint.weights()
    tensors = {name: weights.tensor(name) for name in weights.names}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.settings))
    with init_empty_weights(include_buffers=False):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=tensors["lm_head.weight"].dtype)
    network.load_state_dict(tensors, assign=True)
    return network.to(device).eval().requires_grad_(False)


@cache
def _target(size: Size) -> transformers.PreTrainedModel:
    return network_of(Models(size).target, size.device)


def _rate(size: Size, **options: Any) -> float:
    def generate(prompt: list[int], length: int, deliver: Deliver) -> None:
        ids = torch.tensor([prompt], device=size.device)
        given = {"attention_mask": torch.ones_like(ids), "max_new_tokens": length, "do_sample": False}
        _target(size).generate(ids, streamer=Streamer(deliver), **given, **options)

    return decoding_rate(Models(size), generate)


def prefill(size: Size) -> dict[str, float]:
    ids = torch.tensor([Models(size).text(0, size.prefill)], device=size.device)
    return median_seconds({"their prefill": lambda: _target(size)(ids, logits_to_keep=1)}, size.repeats)


def eager(size: Size) -> dict[str, float]:
    return {"eager": _rate(size)}


def assisted(size: Size) -> dict[str, float]:
    assistant = network_of(Models(size).draft, size.device)
    assistant.generation_config.update(**_ASSISTANT)
    return {"assisted": _rate(size, assistant_model=assistant)}


def compiled(size: Size) -> dict[str, float]:
    settings = transformers.CompileConfig()
    settings._compile_all_devices = True  # noqa: SLF001 (or else the tiny size would not compile)
    rate = _rate(size, cache_implementation="static", compile_config=settings)
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:  # noqa: SLF001
        raise RuntimeError("transformers chose not to compile")
    return {"compiled": rate}
