"""Which backend and device a model gets, and what is refused."""

import copy
import itertools
import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from foredraft import LLM, ModelError, RequestError, machine
from foredraft.backends.transformers import TransformersBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.loading import Settings
from foredraft.loading.placement import Backends
from tests.checkpoint.refusals import refused
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def gpu(monkeypatch):
    """Pretends that there is one, with this many bytes free."""

    def plug_in(free):
        monkeypatch.setattr(machine, "has_gpu_driver", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))

    return plug_in


@pytest.fixture
def edited(saved, tmp_path):
    def edit(family, **changes):
        shutil.copytree(saved(family), tmp_path, dirs_exist_ok=True)
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return tmp_path

    return edit


@pytest.mark.parametrize(
    ("family", "free", "arguments", "target", "draft"),
    [
        ("llama", None, {}, None, None),
        ("gemma2", None, {}, "cpu", None),
        ("llama", None, {"backend": "transformers"}, "cpu", None),
        ("llama", None, {"dtype": "bfloat16"}, "cpu", None),
        ("llama", None, {"compile_draft": True}, None, "cpu"),
        ("llama", 10**10, {}, "cuda", "cuda"),
        ("llama", 10**10, {"device": "cuda:0", "draft_weights": "int4"}, "cuda:0", None),
        ("llama", 10**10, {"device": "cpu"}, None, None),
        ("llama", 10**10, {"weights": "int8"}, None, None),
        ("llama", 10**10, {"draft": "self"}, None, None),
        ("llama", 10**10, {"backend": "native"}, None, None),
        ("llama", 10**6, {}, None, None),
        ("gemma2", 10**6, {}, "cpu", None),
    ],
)
def test_where_a_target_and_its_draft_go(saved, gpu, monkeypatch, family, free, arguments, target, draft):
    """None is the native backend."""
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)  # which is never chosen unasked
    if free:
        gpu(free)
    backends = Backends(Settings(**arguments))
    placement = backends.place_target(open_checkpoint(saved(family)))
    assert placement.device == target
    assert backends.place_draft(open_checkpoint(saved("llama")), placement).device == draft


@pytest.mark.parametrize(("settings", "backend"), [({}, "native"), ({"hidden_act": "tanh"}, "transformers")])
def test_it_says_which_backend_it_chose(tmp_path, caplog, settings, backend):
    caplog.set_level(logging.INFO, "foredraft")
    LLM(write_checkpoint(tmp_path, **settings)).close()
    assert f"Running on the {backend} backend" in caplog.text


@pytest.mark.parametrize("role", ["model", "draft"])
def test_falling_to_transformers_is_a_warning_with_its_cause(saved, caplog, role):
    LLM(**{"model": saved("llama"), role: saved("gemma2")}).close()
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"{saved('gemma2')} runs on transformers, which is slower")
    assert "'gemma2' architecture" in warning


def test_asking_for_transformers_needs_no_warning(saved, caplog):
    LLM(saved("gemma2"), backend="transformers").close()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("trouble", ["busy", "broken install"])
def test_a_gpu_that_cannot_be_used_leaves_the_model_to_the_native_backend(saved, gpu, monkeypatch, trouble):
    def busy(device):
        raise RuntimeError("CUDA error: out of memory")

    gpu(10**10)
    if trouble == "busy":
        monkeypatch.setattr(torch.cuda, "mem_get_info", busy)
    else:
        monkeypatch.setitem(sys.modules, "foredraft.backends.transformers", None)
    assert Backends(Settings()).place_target(open_checkpoint(saved("llama"))).device is None


@pytest.mark.parametrize(
    ("family", "ranks", "phrase"), [("bloom", 2, "no plan for sharding"), ("llama", 4, "the 2 key-value heads")]
)
def test_a_model_that_cannot_be_sharded_so_is_refused_before_the_ranks_meet(saved, monkeypatch, family, ranks, phrase):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises((ModelError, RequestError), match=phrase):
        LLM(saved(family), tensor_parallel=ranks)


def test_the_native_backend_never_imports_torch(tmp_path):
    script = "import sys, foredraft; foredraft.LLM(sys.argv[1]).generate('a', max_tokens=2, top_p=0.5)"
    subprocess.run(
        [sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)", write_checkpoint(tmp_path)], check=True
    )


def test_a_gpu_driver_is_found_without_torch(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert not machine.has_gpu_driver(tmp_path), "it is hidden from the whole suite"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert machine.has_gpu_driver(tmp_path)
    (tmp_path / "dev/nvidiactl").unlink()
    assert not machine.has_gpu_driver(tmp_path)


@pytest.mark.parametrize(
    ("family", "arguments", "phrase"),
    [
        ("llama", {"backend": "transformers", "weights": "int8"}, "weights 'int8' needs the native backend"),
        ("llama", {"backend": "transformers", "draft": "self"}, "draft 'self' needs the native backend"),
        ("llama", {"backend": "native", "device": "cuda"}, "device 'cuda' needs transformers"),
        ("llama", {"weights": "int4", "dtype": "float16"}, "dtype 'float16' needs transformers"),
        ("llama", {"compile_draft": True, "draft_weights": "int8"}, "drop one"),
        ("llama", {"device": "cuda:99"}, "PyTorch finds"),
        ("llama", {"device": "tpu"}, "cuda:N"),
        ("llama", {"tensor_parallel": 2}, "torchrun --nproc-per-node 2"),
        ("llama", {"tensor_parallel": 0}, "at least 1"),
        ("gemma2", {"weights": "int8"}, "to use transformers, drop weights 'int8'"),
        ("gemma2", {"draft": "self"}, "to use transformers, drop draft 'self'"),
        ("gemma2", {"backend": "native"}, "'gemma2' architecture is not supported by the native backend"),
        ("gemma2", {"max_context": 129}, "at most 128"),
    ],
)
def test_arguments_that_cannot_be_met_fail_before_any_weights_are_read(saved, monkeypatch, family, arguments, phrase):
    monkeypatch.delattr(FolderCheckpoint, "weights")
    with pytest.raises((ModelError, RequestError), match=phrase):
        LLM(saved(family), **arguments)


@pytest.mark.parametrize(("family", "arguments"), [("gemma2", {}), ("llama", {"backend": "transformers"})])
def test_without_the_extra_it_says_how_to_install_it(saved, monkeypatch, family, arguments):
    folder = saved(family)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with refused('pip install ".[transformers]"'):
        LLM(folder, **arguments)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "does not know the 'homemade'"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"architectures": ["Gemma2ForSequenceClassification"]}, "not a causal language model"),
        ({"is_causal": False}, "is_causal"),
        ({"attn_implementation": "someone/kernel"}, "runs no code"),
        ({"_attn_implementation_internal": "someone/kernel"}, "runs no code"),
        ({"num_hidden_layers": 10**9}, "at most 4096"),
        ({"num_hidden_layers": 3, "layer_types": None}, "the weights have no model.layers.2"),
        ({"intermediate_size": 50}, "of the right shape"),
        ({"hidden_size": "wide"}, "transformers cannot load it"),
        ({"vocab_size": 10**12}, "of memory"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_one_line(edited, capfd, changes, phrase):
    folder = edited("gemma2", **changes)
    capfd.readouterr()
    with refused(phrase):
        LLM(folder, device="cpu")
    assert capfd.readouterr() == ("", "")


def test_the_context_ends_where_longrope_would_change_its_frequencies_and_says_so(edited, caplog):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    folder = edited("phi3", rope_parameters=rope, original_max_position_embeddings=100)
    assert TransformersBackend().max_context(open_checkpoint(folder)) == 100
    LLM(folder, backend="transformers", device="cpu", draft="none").close()
    assert caplog.text.count("takes 100 tokens, not 128: LongRoPE") == 1


def test_a_loaded_model_that_cannot_be_used_as_asked(built, saved, tokenizer):
    model, adapted = built("llama"), copy.deepcopy(built("llama"))
    adapted.lm_head = torch.nn.Sequential(torch.nn.Dropout(0.1), adapted.lm_head)
    for call, phrase in [
        (lambda: LLM(model), "tokenizer is None"),
        (lambda: LLM(saved("llama"), tokenizer=tokenizer), "a checkpoint has its own"),
        (lambda: LLM(model.model, tokenizer=tokenizer), "not a causal language model"),
        (lambda: LLM(torch.nn.Linear(1, 1), tokenizer=tokenizer), "not a causal language model"),
        (lambda: LLM(copy.deepcopy(model).train(), tokenizer=tokenizer), r"eval\(\)"),
        (lambda: LLM(adapted, tokenizer=tokenizer), r"eval\(\)"),
        (lambda: LLM(model, tokenizer=tokenizer, weights="int8"), "drop weights"),
        (lambda: LLM(model, tokenizer=tokenizer, dtype="float16"), "the model's is float32"),
        (lambda: LLM(model, tokenizer=tokenizer, device="mps"), "the model's is cpu"),
        (lambda: LLM(model, tokenizer=tokenizer, tensor_parallel=2), "Hub id or folder"),
        (lambda: LLM(model, tokenizer=tokenizer, draft=built("llama", vocab_size=400)), "tokenizers differ"),
        (lambda: LLM(model, tokenizer=tokenizer, draft=built("lfm2"), compile_draft=True), "no static cache"),
    ]:
        with pytest.raises((ModelError, RequestError), match=phrase):
            call()


def test_a_model_that_looks_ahead_or_gives_nan_is_refused(built, tokenizer):
    with refused("looks at later tokens"):
        LLM(built("bert", num_attention_heads=4, intermediate_size=48), tokenizer=tokenizer)
    broken = copy.deepcopy(built("llama"))
    broken.model.norm.weight.data[0] = torch.nan
    with refused("NaN"):
        LLM(broken, tokenizer=tokenizer)


@pytest.mark.parametrize("passes", [0, 1])
def test_running_out_of_memory_while_a_model_is_tried_is_one_line(built, tokenizer, passes):
    calls = itertools.count()

    def run_out(*_):
        if next(calls) >= passes:
            raise torch.OutOfMemoryError

    with built("llama").lm_head.register_forward_hook(run_out), refused("ran out of memory"):
        LLM(built("llama"), tokenizer=tokenizer)


def test_loading_leaves_the_librarys_logging_as_it_was(saved):
    before = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    LLM(saved("gemma2"), device="cpu").close()
    assert (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()) == before
