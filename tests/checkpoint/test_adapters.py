"""Adapters that peft wrote, against the logits of peft's own model in float32."""

import json
import shutil
import tracemalloc

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foredraft.backends.cpu import CpuBackend
from foredraft.backends.transformers import TransformersBackend
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed
from foredraft.errors import RequestError
from foredraft.loading.opened import end_tokens
from tests.checkpoint.mock_hub import ADAPTER, REPO
from tests.checkpoint.refusals import refused
from tests.families.cases import SPARSE_AND_HYBRID
from tests.support.checkpoints import write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = [5, 17, 250, 3, 99, 42, 7]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TIED = {"tie_word_embeddings": True}
HELLO = [{"role": "user", "content": "hi"}]


def load_base(folder, vocab_size=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model


def write_adapter(base, folder, vocab_size=None, **settings):
    """Every trainable parameter is disturbed, as training would."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(load_base(base, vocab_size), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def peft_logits(base, adapter, vocab_size=None):
    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(load_base(base, vocab_size), adapter).eval()
        return model(input_ids=torch.tensor([TOKENS])).logits[0, -1].numpy()


def logits(checkpoint, backend="native", weights="original"):
    if backend == "native":
        model = CpuBackend(1).load(checkpoint, weights, float32=True)
    else:
        model = TransformersBackend(dtype="float32").load(checkpoint, "cpu").model
    return np.asarray(model.forward([Feed(model.new_cache(), TOKENS, want=[len(TOKENS) - 1])])[0][0])


def edit_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    base = write_checkpoint(tmp_path_factory.mktemp("base"), dtype="bf16")
    return base, write_adapter(base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def base(written):
    return written[0]


@pytest.fixture
def adapter(written, tmp_path):
    return shutil.copytree(written[1], tmp_path / "adapter")


TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "plain": ("llama", {}, {}),
    "rslora": ("llama", {}, {"use_rslora": True, "target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"o_proj": 20}}),
    "conv1d": ("gpt2", {}, {"fan_in_fan_out": True}),
    "conv1d and tables": ("gpt2", {}, {"target_modules": ["c_proj", "wte", "wpe", "lm_head"]}),
    "tables": ("llama", {}, {"target_modules": TABLES}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": ("llama", {}, {"modules_to_save": [*TABLES, "input_layernorm"]}),
    "saved block": ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    "saved tied embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved tied head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "saved and kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "new tokens": ("llama", {}, {"vocab_size": 310}),
    "new tied tokens": ("llama", TIED, {"vocab_size": 310}),
    "new tokens, saved": ("llama", TIED, {"vocab_size": 310, "modules_to_save": ["embed_tokens"]}),
    "new tokens, adapted": ("llama", TIED, {"vocab_size": 310, "target_modules": ["embed_tokens"]}),
    "all biases": ("gpt2", {}, {"bias": "all", "target_modules": ["c_attn"]}),
    "some biases": ("qwen2", {}, {"bias": "lora_only"}),
    "lora_bias": ("qwen2", {}, {"lora_bias": True, "target_modules": ["v_proj"]}),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "dora by column": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_fc", "wte"]}),
    "orthogonal": ("llama", {}, {"init_lora_weights": "orthogonal"}),
    "mica": ("llama", {}, {"init_lora_weights": "mica"}),
    "nora": ("llama", {}, {"init_lora_weights": "nora"}),
}


@pytest.mark.parametrize(("family", "config", "settings"), CASES.values(), ids=CASES)
def test_logits_equal_those_of_peft(tmp_path, family, config, settings):
    base = write_checkpoint(tmp_path / "base", family, dtype="f32", **config)
    adapter = write_adapter(base, tmp_path / "adapter", **settings)
    expected = peft_logits(base, adapter, settings.get("vocab_size"))
    if "vocab_size" not in settings:
        assert np.abs(expected - logits(open_checkpoint(base))).max() > 0.01
    checkpoint = open_checkpoint(base, adapter=adapter)
    np.testing.assert_allclose(logits(checkpoint, "transformers"), expected, atol=1e-4)
    np.testing.assert_allclose(logits(checkpoint), expected, atol=2e-3)  # its KV cache is 16-bit


def test_a_multimodal_base_whose_stored_names_differ_from_the_adapters(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 300, "head_dim": 16, "num_key_value_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    shutil.copy(write_checkpoint(tmp_path / "other") / "tokenizer.json", base)
    adapter = write_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "v_proj", *TABLES])
    actual = logits(open_checkpoint(adapter), "transformers")
    np.testing.assert_allclose(actual, peft_logits(base, adapter), atol=1e-4)


def test_merged_rows_are_float32_and_the_others_stay_as_published(base, adapter):
    merged = peft.PeftModel.from_pretrained(load_base(base), adapter).merge_and_unload().state_dict()
    name = "model.layers.1.mlp.up_proj.weight"
    with open_checkpoint(adapter).weights() as weights:
        assert (weights.dtype(name), weights.published_dtype(name)) == ("f32", "bf16")
        assert (weights.dtype("lm_head.weight"), weights.read_rows("lm_head.weight", 0, 1).dtype) == ("bf16", np.uint16)
        np.testing.assert_allclose(weights.read_rows(name, 3, 40), merged[name][3:40], atol=1e-7, strict=True)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantising_gives_what_it_gives_for_a_model_that_peft_merged(base, adapter, tmp_path, weights):
    peft.PeftModel.from_pretrained(load_base(base), adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copy(base / "tokenizer.json", tmp_path / "merged")
    expected = logits(open_checkpoint(tmp_path / "merged"), weights=weights)
    assert np.abs(expected - logits(open_checkpoint(base), weights=weights)).max() > 0.1
    np.testing.assert_allclose(logits(open_checkpoint(adapter), weights=weights), expected, atol=0.02)


def test_memory_stays_at_a_few_rows(tmp_path):
    base = write_checkpoint(tmp_path / "base", vocab_size=40_000)
    checkpoint = open_checkpoint(write_adapter(base, tmp_path / "adapter", target_modules=TABLES, use_dora=True))
    tracemalloc.start()
    with checkpoint.weights() as weights:
        weights.read_rows("model.embed_tokens.weight", 0, 128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 64 * 4 / 3


def test_an_adapter_on_the_hub_finds_its_base_at_its_revision_and_works_offline(hub, base, adapter, tmp_path):
    expected = logits(open_checkpoint(base, adapter=adapter))
    hub.publish(base, "v1")
    hub.publish(write_checkpoint(tmp_path / "newer", seed=1))
    edit_settings(adapter, base_model_name_or_path=REPO, revision="v1")
    (adapter / "training_args.bin").touch()
    hub.publish(adapter, repo=ADAPTER)
    for hub.failure in (None, "drop"):
        np.testing.assert_array_equal(logits(open_checkpoint(ADAPTER)), expected)
        np.testing.assert_array_equal(logits(open_checkpoint(REPO, "v1", adapter=ADAPTER)), expected)
    assert not {"training_args.bin", "README.md"} & set(hub.downloads)


@pytest.mark.parametrize("own", [None, "chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize("inherited", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_adapters_template_comes_before_the_bases(base, adapter, tmp_path, own, inherited):
    base = shutil.copytree(base, tmp_path / "base")
    (base / "chat_template.jinja").unlink(missing_ok=True)
    (adapter / "tokenizer_config.json").write_text("{}")
    for folder, file in (base, inherited), (adapter, own):
        if file:
            (folder / file).write_text(json.dumps({"chat_template": folder.name}) if "json" in file else folder.name)
    assert open_checkpoint(base, adapter=adapter).tokenizer().render_chat(HELLO) == ("adapter" if own else "base")


def test_the_adapters_tokenizer_and_its_end_token_apply(base, adapter):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<turn>"})
    tokenizer.save_pretrained(adapter)
    checkpoint, end = open_checkpoint(adapter), tokenizer.eos_token_id
    assert checkpoint.tokenizer().encode("<turn>", add_special_tokens=False) == [end]
    assert end_tokens(checkpoint, checkpoint.tokenizer()) == open_checkpoint(base).generation.eos_token_ids | {end}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", [3]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        *[("init_lora_weights", value) for value in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")],
        ("use_next_years_method", True),
        ("rank_pattern", {"(": 2}),
        ("lora_alpha", "16"),
    ],
)
def test_unsupported_settings_are_named_before_the_base_downloads(hub, base, adapter, key, value):
    hub.publish(base)
    edit_settings(adapter, **{key: value})
    with refused(key):
        open_checkpoint(REPO, adapter=adapter)
    assert "model.safetensors" not in hub.downloads


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def added(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda tensors: {}, "holds no tensors"),
        (lambda tensors: {k: v for k, v in tensors.items() if k != f"{QUERY}.lora_B.weight"}, "lacks lora_B.weight"),
        (renamed("layers.1", "layers.9"), "matches no tensor"),
        (added(f"{QUERY}.lora_E", torch.ones(4)), "lora_E"),
        (added(f"{QUERY}.lora_magnitude_vector", torch.ones(64)), "stray lora_magnitude_vector"),
        (added(f"{QUERY}.lora_B.bias", torch.ones(64)), "matches no tensor"),
        (added("base_model.model.score.weight", torch.ones(2, 64)), "score.weight' matches no tensor"),
        (added("base_model.model.model.norm.weight", torch.ones(65)), "has shape (65,)"),
        (added(f"{QUERY}.lora_A.weight", torch.ones(4, 65)), "has shape (4, 65)"),
        (added(f"{QUERY}.lora_A.weight", torch.ones(5, 64)), "rank 4"),
        (added(f"{QUERY}.lora_A.weight", torch.full((4, 64), torch.nan)), "NaN"),
    ],
)
def test_no_tensor_is_ignored(adapter, edit, phrase):
    path = adapter / "adapter_model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    with refused(phrase):
        open_checkpoint(adapter).weights()


def test_what_is_not_a_usable_adapter_or_base_is_refused(base, adapter):
    with refused("no adapter_config.json"):
        open_checkpoint(base, adapter=base)
    with refused("do not stack"):
        open_checkpoint(adapter, adapter=adapter)
    for name, phrase in (None, "names no base"), ("/gone/base", "no such folder"), (str(adapter), "do not stack"):
        edit_settings(adapter, base_model_name_or_path=name)
        with refused(phrase, "give the base as the model"):
            open_checkpoint(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with refused("pickled"):
        open_checkpoint(base, adapter=adapter)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_an_adapter_beside_full_weights_applies_only_when_asked(base, adapter, caplog, backend):
    adapted = logits(open_checkpoint(adapter), backend)
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    np.testing.assert_array_equal(logits(open_checkpoint(adapter), backend), logits(open_checkpoint(base), backend))
    assert "also holds an adapter" in caplog.text
    np.testing.assert_array_equal(logits(open_checkpoint(adapter, adapter=adapter), backend), adapted)


def test_tensor_parallelism_is_refused(adapter):
    with pytest.raises(RequestError, match="adapter cannot be used with tensor_parallel"):
        TransformersBackend().lead(open_checkpoint(adapter), 2)


@pytest.mark.parametrize("case", ["granite 4-h with experts", "qwen3.5 with experts and images", "lfm2", "gpt-oss"])
def test_recurrent_and_sparse_families(tmp_path, case):
    family, settings = SPARSE_AND_HYBRID[case]
    base = write_checkpoint(tmp_path / "base", family, **settings)
    adapter = write_adapter(base, tmp_path / "adapter")
    np.testing.assert_allclose(logits(open_checkpoint(adapter)), peft_logits(base, adapter), atol=1e-3)
