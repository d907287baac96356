"""Compiles the launches of real models' layers for a GPU that is not there, and prints what each kernel needs, as JSON.

    python -m tests.triton_backend.compiling 90 [--all]

Triton must not be interpreting. Without `--all`, each model brings only the kernels that it is here for.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from foredraft.backends.triton.blocks import BLOCK_TYPES
from foredraft.backends.triton.compiler import Compiler
from foredraft.backends.triton.device import Device
from foredraft.backends.triton.executor import TritonExecutor
from foredraft.backends.triton.kernels.picks import JOB_FIELDS
from foredraft.backends.triton.queue import DeviceQueue
from foredraft.backends.triton.weights import DeviceWeights
from foredraft.checkpoint import Config
from foredraft.models import Graph, graph_for
from foredraft.models.builder import GraphBuilder
from foredraft.models.graph import Naming

NOWHERE = torch.device("meta")


@dataclass(frozen=True)
class Case:
    config: dict | Graph
    stored: str = "bf16"
    buckets: tuple = (16,)
    kernels: tuple = ()
    """Empty for all."""
    first_only: bool = False
    """Whether each of those is compiled for its first use alone."""
    reading: str = ""
    """If given, only the products whose input is "floats" in float32, or "parts" of a split product."""


def _config(model_type, width, inner, heads, key_heads, head_dim, vocab_size, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": vocab_size, "num_hidden_layers": 1}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head_dim}
    return {"model_type": model_type, "max_position_embeddings": 131_072} | sizes | heads | more


def _two_products():
    """The second reads the eight parts that the first leaves."""
    net = GraphBuilder(1024, 4096, Naming(("",), "$^", None))
    x = net.embed("embed", 4096)
    net.store(*x.split(16, 16), head_dim=16)
    return net.logits(net.linear("up", net.linear("down", x, 1024), 4096))


_LLAMA = _config("llama", 4096, 14_336, 32, 8, 128, 128_256)
_GPT_OSS = _config("gpt_oss", 2880, 2880, 64, 8, 64, 201_088, num_local_experts=32, num_experts_per_tok=4)
_DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
_QWEN = _config(
    "qwen3_5_text", 2560, 9216, 16, 4, 256, 248_320, num_hidden_layers=2, full_attention_interval=2, **_DELTA
)
_GEMMA = _config("gemma4_text", 5376, 21_504, 32, 16, 256, 262_144, global_head_dim=512, hidden_size_per_layer_input=0)
_GEMMA |= {"layer_types": ["full_attention"], "attention_k_eq_v": True, "num_global_key_value_heads": 4}
_SMOLLM = _config("smollm3", 2048, 11_008, 16, 4, 128, 128_256, no_rope_layers=[0])
_PRODUCTS = {"kernels": ("multiply", "look_up"), "first_only": True}
CASES = {
    "Llama-3.1-8B": Case(_LLAMA, buckets=(16, 1024)),
    "Llama-3.1-8B in f16": Case(_LLAMA, "f16", (64,), ("multiply",), first_only=True),
    "Llama-3.1-8B in Q4_K": Case(_LLAMA, "q4_k", **_PRODUCTS),
    "Llama-3.1-8B in Q6_K": Case(_LLAMA, "q6_k", (1024,), ("multiply",), first_only=True),
    "gpt-oss-20b": Case(_GPT_OSS, kernels=("route", "enlist", "mix", "experts")),
    "Qwen3.5-4B": Case(_QWEN, kernels=("convolve", "recur", "scale"), first_only=True),
    "Qwen3.5-4B's prefill": Case(_QWEN, buckets=(1024,), reading="floats", first_only=True),
    "a product of a product": Case(_two_products(), buckets=(1024,), reading="parts", first_only=True),
    "Gemma 4 31B": Case(_GEMMA, kernels=("attend",)),
}
MORE_CASES = {
    **{f"all of {name}": Case(case.config, case.stored, (16, 32, 64, 1024)) for name, case in CASES.items()},
    **{f"Llama-3.1-8B in {kind}": Case(_LLAMA, kind, (16, 1024), **_PRODUCTS) for kind in [*BLOCK_TYPES, "f32"]},
    "Qwen3.5-4B in Q8_0": Case(_QWEN, "q8_0", (1024,), reading="floats", first_only=True),
    "SmolLM3-3B without rope": Case(_SMOLLM, kernels=("attend",)),
    "heads of 96": Case(_config("llama", 3072, 8192, 32, 32, 96, 32_064), kernels=("attend", "merge")),
    **{
        f"{name} in f32": Case(CASES[name].config, "f32", kernels=("attend",)) for name in ("Gemma 4 31B", "Qwen3.5-4B")
    },
    "attention in f32": Case(_LLAMA, "f32", kernels=("attend",)),
}


class _Outline(DeviceWeights):
    """Weights with their shapes and no memory."""

    def __init__(self, graph, stored):
        def dtype(name):
            return "mxfp4" if "experts" in name else stored

        def read_rows(name, start, stop):
            kind, inputs = BLOCK_TYPES.get(dtype(name)), widths[name]
            if kind:
                return torch.empty(stop - start, inputs // kind.values * kind.size, dtype=torch.uint8, device=NOWHERE)
            return torch.empty(
                stop - start, inputs, dtype=torch.int32 if stored == "f32" else torch.int16, device=NOWHERE
            )

        widths = {name: matrix.inputs for matrix in graph.matrices for name, _ in matrix.parts}
        tensors = SimpleNamespace(
            names=lambda each: tuple(name for name, _ in each.parts),
            vector=lambda vector: np.ones(sum(size for _, size in vector.parts), np.float32),
            weights=SimpleNamespace(dtype=dtype, read_rows=read_rows),
        )
        arithmetic = {"f16": torch.float16, "f32": torch.float32}.get(stored, torch.bfloat16)
        super().__init__(graph, tensors, NOWHERE, arithmetic, {})

    def _placed(self, rows):
        return rows


def _input_of(launch):
    x = launch.arguments[0]
    if launch.kernel.__name__ == "multiply" and x.data.dtype == torch.float32 and launch.options["DTYPE"] != tl.float32:
        return "parts" if x.parts > 1 else "floats"
    return ""


def _launches(case, device):
    graph = case.config if isinstance(case.config, Graph) else graph_for(Config(case.config, "a published shape"))
    resources = TritonExecutor(graph, device, _Outline(graph, case.stored)).resources
    for bucket in case.buckets:
        names = set()
        for launch in Compiler(resources, bucket, 16).launches:
            name = "experts" if launch.options.get("SELECTS") == "experts" else launch.kernel.__name__
            if case.reading and case.reading != _input_of(launch):
                continue
            if (not case.kernels or name in case.kernels) and not (case.first_only and name in names):
                names.add(name)
                yield bucket, launch


def _needs(launch):
    compiled = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    instructions = sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync|cp\.async|atom|red)\.", compiled.asm["ptx"])))
    needs = {"shared": compiled.metadata.shared, "registers": registers, "stack": stack, "instructions": instructions}
    return {"kernel": launch.kernel.__name__, "binary": compiled.hash} | needs


def main(capability, *flags):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    device = Device(NOWHERE, processors=132, generation=int(capability) // 10)
    jobs = torch.empty(16, JOB_FIELDS, dtype=torch.int64, device=NOWHERE)
    print(json.dumps({"case": "picks", "bucket": 16} | _needs(DeviceQueue(device).pick_launch(jobs, 128_256, 4, None))))
    for name, case in (CASES | MORE_CASES if "--all" in flags else CASES).items():
        for bucket, launch in _launches(case, device):
            print(json.dumps({"case": name, "bucket": bucket} | _needs(launch)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
