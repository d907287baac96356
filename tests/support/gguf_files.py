"""Blocks and files in GGUF's format, made with the `gguf` package."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

_LLAMA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.dimension_count": "head_dim",
    "vocab_size": "vocab_size",
}


def write_gguf(path, checkpoint_folder, dtype="f32", *, parts=1, metadata=None, tensors=None):
    """Turn a llama checkpoint from `write_checkpoint` into a GGUF file, and return the path of its first part.

    `dtype` is any that the `gguf` package can write, such as "f16", "q8_0" or "q4_0". With several `parts`, the names
    end as in -00001-of-00002.gguf. `metadata` and `tensors` add or replace entries by name, and None removes one.
    """
    folder = Path(checkpoint_folder)
    config = json.loads((folder / "config.json").read_text())
    own = {"general.architecture": "llama", "llama.rope.freq_base": float(config["rope_parameters"]["rope_theta"])}
    own |= {f"llama.{key}": config[name] for key, name in _LLAMA_KEYS.items()} | vocabulary_metadata(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stored = {}
    for name, values in checkpoint_tensors(folder).items():
        rotated = ".q_proj." in name or ".k_proj." in name
        stored[names.get_name(name, (".weight", ".bias"))] = (
            interleave(values, config["head_dim"]) if rotated else values
        )
    return write_file(path, own | (metadata or {}), stored | (tensors or {}), dtype, parts)


def write_file(path, metadata, tensors, dtype="f32", parts=1):
    """Matrices of whole blocks are stored as `dtype`. A tensor may also be a pair of bytes and their type."""
    metadata, tensors = ({key: value for key, value in d.items() if value is not None} for d in (metadata, tensors))
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "", split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        is_large = type(value) is int and value >= 2**31
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT64 if is_large else gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        data, kind = values if isinstance(values, tuple) else _stored(values, dtype)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _stored(values, dtype):
    kind, values = gguf.GGMLQuantizationType[dtype.upper()], np.ascontiguousarray(values, np.float32)
    if values.ndim < 2 or values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        return values, "f32"
    return gguf.quantize(values, kind), dtype


def checkpoint_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.float().numpy() for file in files for name, tensor in load_file(file).items()}


def interleave(values, head_dim):
    """Deal the two halves of each head's rows alternately, which is the order in which llama.cpp rotates them."""
    return values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def vocabulary_metadata(folder):
    """The keys for the byte-level tokenizer and chat template in a checkpoint from `write_checkpoint`."""
    tokenizer, settings = (json.loads((folder / f"tokenizer{file}.json").read_text()) for file in ("", "_config"))
    vocab, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [int(gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL) for text in tokens],
        "merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "bos_token_id": vocab[settings["bos_token"]],
        "eos_token_id": vocab[settings["eos_token"]],
        "padding_token_id": vocab[settings["pad_token"]],
        "add_bos_token": False,
    }
    template = {"tokenizer.chat_template": settings.get("chat_template")}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def random_blocks(dtype, rows, width, seed, size=0.05):
    """Rows of random bytes. Of many random blocks, those are kept whose values are nearest to `size` in magnitude."""
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rng, count = np.random.default_rng(seed), rows * width // values
    candidates = rng.integers(0, 256, (min(16 * count, 4096) + 64, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        distances = np.abs(np.log(np.abs(gguf.dequantize(candidates, kind)).mean(axis=1) / size))
    nearest = candidates[np.argsort(distances)[: len(candidates) // 16]]
    return rng.choice(nearest, count).reshape(rows, -1)
