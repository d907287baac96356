"""Tiny random checkpoints, as transformers writes them."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
TOKENIZER_SIZE = 300
BOS, EOS, TURN, PAD = SPECIAL_TOKENS = ("<|bos|>", "<|eos|>", "<|turn|>", "<|pad|>")
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
LOGIT_STD = 2.5

_MERGES = {
    "bytes": "Ġ+t h+e Ġt+he i+n Ġ+a e+r o+n r+e a+t Ġ+s e+n Ġ+w o+r i+s Ġ+o i+t a+n e+s Ġ+b e+d "
    "Ġ+f in+g Ġ+p o+u Ġa+n a+l a+r Ġt+o Ġ+m Ġo+f Ġ+in Ġ+d Ġ+h Ġan+d i+c a+s l+e l+l ll+o Ċ+Ċ",
    "other": "t+h th+e Ġ+the e+l el+l H+ell Hell+o w+o r+l wo+rl worl+d n+d a+nd n+g i+ng s+t t+o o+f t+e t+i "
    "n+t h+a s+e v+e c+o m+e d+e h+i r+i r+o n+e e+a r+a c+e l+i c+h b+e m+a s+i Ġ+Ġ",
}
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_GPT2_SIZES = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
_FAMILY_SIZES = {
    "gpt2": _GPT2_SIZES,
    "mistral": _SIZES | {"sliding_window": None},
    "qwen3": _SIZES | {"head_dim": 32},
}
# A tied model predicts its own input for ever unless the layers drown the embedding, so the MLPs are loud.
_GAINS = {"o_proj": 0.7, "attn.c_proj": 0.7, "down_proj": 3.0, "mlp.c_proj": 3.0}


def write_checkpoint(
    folder,
    family="llama",
    *,
    seed=0,
    dtype="f32",
    shards=1,
    chat_template=True,
    generation_config=None,
    tokenizer="bytes",
    perturb=0.0,
    **config_overrides,
):
    """Write a checkpoint into `folder` and return its path.

    Both tokenizers have TOKENIZER_SIZE tokens and add no BOS. "bytes" has SPECIAL_TOKENS at ids 0 to 3; "other" has
    them last, and other ids and merges. A larger `vocab_size` pads the embeddings and changes no other weight.
    `chat_template` is True, False or a template. generation_config.json is written only if one is given.
    `perturb` adds relative noise to the seed's weights: at 0.1 a draft picks the same token about half the time.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocab = _write_tokenizer(folder, tokenizer, CHAT_TEMPLATE if chat_template is True else chat_template)
    tokens = {"bos_token_id": vocab[BOS], "eos_token_id": vocab[EOS]}
    settings = config_overrides if "text_config" in config_overrides else tiny(family) | tokens | config_overrides
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))  # it edits what it is given
    model = model_class(config).from_config(config)
    _randomise(model, seed, perturb)
    _save(model.to(_DTYPES[dtype]), folder, shards)
    (folder / "generation_config.json").unlink()
    if generation_config is not None:
        _write_json(folder / "generation_config.json", generation_config)
    return folder


def tiny(family):
    """The settings that make a family's model small."""
    return {"vocab_size": TOKENIZER_SIZE, "pad_token_id": None} | _FAMILY_SIZES.get(family, _SIZES)


def model_class(config):
    multimodal = hasattr(config, "text_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def write_safetensors(path, tensors, dtype="f32"):
    """Write arrays to one file, storing the floating-point ones as `dtype`."""
    stored = {name: torch.from_numpy(np.array(array, order="C")) for name, array in tensors.items()}
    stored = {name: t.to(_DTYPES[dtype]) if t.is_floating_point() else t for name, t in stored.items()}
    save_file(stored, path, {"format": "pt"})


def _randomise(model, seed, perturb):
    """Disturb every tensor, norms and biases too. Each is seeded by its name, so one size changes no other tensor."""
    done = set()
    for name, tensor in model.state_dict().items():
        if tensor.data_ptr() in done or not tensor.is_floating_point() or not tensor.ndim:
            continue
        done.add(tensor.data_ptr())
        module = model.get_submodule(name.rpartition(".")[0])
        if name.endswith("A_log"):  # whose own start is random, and not seeded
            mean, std = 1.0, 0.2
        elif tensor.ndim == 1:  # a gain starts from one, or from zero if one is added to it
            mean, std = (0.0, 0.1) if name.endswith("bias") else (round(float(tensor.mean())), 0.2)
        elif isinstance(module, torch.nn.Embedding) or name == "lm_head.weight":
            mean, std = 0.0, LOGIT_STD / tensor.shape[1] ** 0.5
        elif name.endswith("_proj_bias"):  # gpt-oss's experts'
            mean, std = 0.0, 0.1
        elif tensor.ndim == 3:  # a stack of experts, or a convolution
            mean, std = 0.0, 1 / tensor.shape[2] ** 0.5
        else:
            gain = next((gain for ending, gain in _GAINS.items() if name.endswith(f"{ending}.weight")), 1.0)
            mean, std = 0.0, gain / tensor.shape[0 if isinstance(module, transformers.Conv1D) else 1] ** 0.5
        own, noise = (
            np.random.default_rng([seed, zlib.crc32(name.encode()), stream]).standard_normal(tensor.shape, np.float32)
            for stream in (1, 2)
        )
        tensor.copy_(torch.from_numpy(mean + std * (own + perturb * noise)))


def _save(model, folder, shards):
    tensors = model.state_dict()
    size = sum(tensor.nbytes for tensor in tensors.values()) // shards
    while len(split_torch_state_dict_into_shards(tensors, max_shard_size=size).filename_to_tensors) > shards:
        size += size // 20
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size=size)
    if bars:
        transformers.logging.enable_progress_bar()


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def _write_tokenizer(folder, kind, chat_template):
    merges = [tuple(merge.split("+")) for merge in _MERGES[kind].split()]
    alphabet, merged = sorted(pre_tokenizers.ByteLevel.alphabet()), ["".join(merge) for merge in merges]
    tokens = [*SPECIAL_TOKENS, *alphabet, *merged] if kind == "bytes" else [*alphabet[::-1], *merged, *SPECIAL_TOKENS]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS, "pad_token": PAD}
    if chat_template:
        settings["chat_template"] = chat_template
    _write_json(folder / "tokenizer_config.json", settings)
    return vocab
