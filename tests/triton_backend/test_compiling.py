"""Every kernel compiles for Ampere and Hopper at real models' shapes, and fits their shared memory and registers."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from functools import cache
from importlib import import_module
from inspect import getsource
from pkgutil import iter_modules

import pytest

from foredraft.backends.triton import compiler, kernels, queue
from tests.triton_backend.graphs import ON_GPU

SMALLEST_SHARED_MEMORY = 99 * 1024
MOST_STACK = 64
"""Bytes a thread. A few addresses may wait there, but a spilt tile takes hundreds."""

pytestmark = [
    pytest.mark.parametrize("capability", [80, 90]),
    pytest.mark.skipif(ON_GPU, reason="the other tests compile for the GPU that is here"),
]


@cache
def compiled(capability):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_backend.compiling", str(capability)]
    return [json.loads(line) for line in subprocess.check_output(command, env=variables, text=True).splitlines()]


def test_every_kernel_that_is_launched_compiles(capability):
    sources = "".join(map(getsource, (compiler, queue)))
    launched = {
        name
        for module in iter_modules(kernels.__path__)
        for name, value in vars(import_module(f"{kernels.__name__}.{module.name}")).items()
        if hasattr(value, "fn") and f"{module.name}.{name}," in sources
    }
    assert len(launched) > 10 and {each["kernel"] for each in compiled(capability)} == launched


def test_each_fits_in_shared_memory_and_registers(capability):
    assert [each for each in compiled(capability) if each["shared"] > SMALLEST_SHARED_MEMORY] == []
    assert [each for each in compiled(capability) if each["stack"] > MOST_STACK] == []


def test_no_sum_is_atomic_and_any_rows_take_the_same_tensor_instruction(capability):
    for each in compiled(capability):
        assert not {"atom", "red"}.intersection(each["instructions"])
        if each["kernel"] == "multiply":
            prefetches = ["cp.async"] * (each["case"] != "a product of a product")
            assert each["instructions"] == [*prefetches, "wgmma.mma_async" if capability == 90 else "mma.sync"], each


def test_but_for_products_every_bucket_runs_the_same_binaries(capability):
    binaries = defaultdict(list)
    for each in compiled(capability):
        if each["case"] == "Llama-3.1-8B" and each["kernel"] != "multiply":
            binaries[each["bucket"]].append(each["binary"])
    assert binaries[16] == binaries[1024] != []
