import importlib.util
import os
import signal

import pytest
from hypothesis import settings

from foredraft import machine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it

# Tiny models gain nothing from threads, and PyTorch's spin for a long time when the cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")

has_cuda = False
if machine.has_gpu_driver():
    import torch

    if has_cuda := torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.device_count()  # which remembers its answer from now on

# Triton reads this as it is imported, which PyTorch may do long before a test asks for it.
if not has_cuda:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that use a GPU, and fail if there is none")
    parser.addoption("--tiny-shapes", action="store_true", help="try the tests of real shapes on tiny ones instead")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        return
    if not has_cuda:
        raise pytest.UsageError("PyTorch finds no GPU; check its build and the driver, or use `make test`")
    if not all(map(importlib.util.find_spec, ["torch", "triton", "transformers", "accelerate"])):
        raise pytest.UsageError('the GPU tests lack packages; pip install ".[gpu,transformers]"')
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise pytest.UsageError("TRITON_INTERPRET keeps the kernels off the GPU; unset it")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_for_a_gpu(item)])
        items[:] = filter(_is_for_a_gpu, items)


def _is_for_a_gpu(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if item.path.parent.name != "triton_backend":
        return parameters.get("device") == "cuda"
    # A family with images would compile, at the same moment, the kernels of the one without.
    return item.path.name != "test_compiling.py" and not parameters.get("case", "").endswith(" images")


def pytest_collection_finish():
    """Hide GPUs from backend="auto", which must choose alike on every machine, here and in child processes.

    CUDA reads the variable only as it starts, so the tests that ask for "cuda" by name still get it. xdist's controller
    collects nothing, so its workers start with the GPUs in sight.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
