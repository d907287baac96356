"""Choosing the backend, and what it refuses."""

import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from foredraft import LLM, ModelError, RequestError
from foredraft.backends.triton import loader
from foredraft.backends.triton.device import Device
from foredraft.cli.app import run
from tests.support.checkpoints import write_checkpoint
from tests.triton_backend.graphs import ON_GPU


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "int4"}, "GGUF file"),
        ({"draft": "self"}, "draft 'self' does not go with"),
        ({"tensor_parallel": 2}, "tensor_parallel does not go with"),
        ({"device": "mps"}, "device is 'mps'"),
        ({"device": "cuda:63"}, "63"),
    ],
)
def test_arguments_that_it_cannot_honour_are_refused(model, arguments, message):
    with pytest.raises(RequestError, match=message):
        LLM(model, backend="triton", **arguments)


def test_without_a_gpu_it_says_so(model, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(RequestError, match="needs NVIDIA GPU 0, and PyTorch finds none"):
        LLM(model, backend="triton")


def test_without_a_c_compiler_it_says_so(model, monkeypatch):
    class Unbuilt:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(triton.runtime, "driver", Unbuilt())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9))
    with pytest.raises(ModelError, match=r"Failed to find C compiler.*Python's headers"):
        LLM(model, backend="triton")


@pytest.mark.parametrize(
    ("owner", "step", "error", "message"),
    [
        (torch, "zeros", RuntimeError("CUDA error: out of memory"), "ran out of memory; free some"),
        (loader, "TritonExecutor", triton.OutOfResources(172_032, 101_376, "shared memory"), "more shared memory"),
    ],
    ids=["no room for a context", "a kernel that does not fit"],
)
def test_what_the_device_refuses_is_one_line(model, monkeypatch, owner, step, error, message):
    def refuse(*arguments, **keywords):
        raise error

    monkeypatch.setattr(owner, step, refuse)
    with pytest.raises(ModelError, match=message):
        LLM(model, backend="triton")


def test_without_triton_it_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "foredraft.backends.triton", None)
    with pytest.raises(ModelError, match=r'pip install "\.\[gpu\]"'):
        LLM(model, backend="triton")


def test_a_model_that_does_not_fit_is_refused_with_both_sizes(model, monkeypatch):
    monkeypatch.setattr(Device, "free_memory", lambda _: 3_000_000)
    with pytest.raises(ModelError, match=r"needs [\d.]+ [MG]B of memory on .* and 3(\.0)? MB is available"):
        LLM(model, backend="triton")


def test_the_cache_budget_comes_from_the_devices_free_memory(model, monkeypatch):
    sizes = iter([1 << 40, 1 << 40])
    monkeypatch.setattr(Device, "free_memory", lambda _: next(sizes, 40_000))
    llm = LLM(model, backend="triton", draft="none")
    assert 20_000 < 2 * llm._session.engine.target.cache_bytes(llm.max_context) <= 2 * 28_000


@pytest.mark.parametrize(("stored", "runs"), [("f16", "float16"), ("bf16", "bfloat16" if ON_GPU else "float32")])
def test_the_command_runs_a_model_in_its_own_type(tmp_path, capsys, stored, runs):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1, dtype=stored, chat_template=False)
    assert not run(["generate", "-m", str(folder), "--backend", "triton", "--max-tokens", "1", "Hi"])
    assert f", {runs})" in capsys.readouterr().err


def test_auto_does_not_choose_it(model, caplog):
    caplog.set_level("INFO", "foredraft")
    LLM(model)
    assert "native backend" in caplog.text
