"""Write GGUF files with random weights at Qwen3.5-4B's widths, in the types of Q4_K_M, to time and not to read.

"qwen35" has three layers of Gated DeltaNet to each of attention, and "qwen3" has plain attention in every layer.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from foredraft.checkpoint.gguf.header import read_header

VOCABULARY, WIDTH, INNER, HEADS, KV_HEADS, HEAD = 248_320, 2560, 9216, 16, 4, 256
KEY_HEADS, VALUE_HEADS, STATE, TAPS = 16, 32, 128, 4
KEYS, VALUES = KEY_HEADS * STATE, VALUE_HEADS * STATE
SETTINGS = {
    "context_length": 262_144,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
}
HYBRID_SETTINGS = {
    "full_attention_interval": 4,
    "rope.dimension_count": HEAD // 4,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": STATE,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": VALUE_HEADS,
    "ssm.inner_size": VALUES,
}


def tensors(layers: int, *, hybrid: bool) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    yield "token_embd.weight", (VOCABULARY, WIDTH), Type.Q6_K
    yield "output_norm.weight", (WIDTH,), Type.F32
    for layer in range(layers):
        eighth = layers // 8  # llama-quantize gives more bits to the first and last eighth, and every third between
        finer = Type.Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else Type.Q4_K
        own: dict[str, tuple[tuple[int, ...], Type]] = {
            "attn_norm.weight": ((WIDTH,), Type.F32),
            "post_attention_norm.weight" if hybrid else "ffn_norm.weight": ((WIDTH,), Type.F32),
            "ffn_gate.weight": ((INNER, WIDTH), Type.Q4_K),
            "ffn_up.weight": ((INNER, WIDTH), Type.Q4_K),
            "ffn_down.weight": ((WIDTH, INNER), finer),
        }
        if hybrid and (layer + 1) % 4:
            own |= {
                "attn_qkv_gate.weight": ((2 * KEYS + 2 * VALUES, WIDTH), finer),
                "ssm_beta_alpha.weight": ((2 * VALUE_HEADS, WIDTH), Type.Q4_K),
                "ssm_conv1d.weight": ((2 * KEYS + VALUES, TAPS), Type.F32),
                "ssm_a": ((VALUE_HEADS,), Type.F32),
                "ssm_dt.bias": ((VALUE_HEADS,), Type.F32),
                "ssm_norm.weight": ((STATE,), Type.F32),
                "ssm_out.weight": ((WIDTH, VALUES), Type.Q4_K),
            }
        else:
            own |= {
                "attn_q.weight": ((HEADS * HEAD * (2 if hybrid else 1), WIDTH), Type.Q4_K),
                "attn_k.weight": ((KV_HEADS * HEAD, WIDTH), Type.Q4_K),
                "attn_v.weight": ((KV_HEADS * HEAD, WIDTH), finer),
                "attn_q_norm.weight": ((HEAD,), Type.F32),
                "attn_k_norm.weight": ((HEAD,), Type.F32),
                "attn_output.weight": ((WIDTH, HEADS * HEAD), Type.Q4_K),
            }
        yield from ((f"blk.{layer}.{name}", shape, kind) for name, (shape, kind) in own.items())


def random_blocks(kind: Type, rng: np.random.Generator) -> np.ndarray:
    """Of many random blocks, a few hundred whose values are small and centred, as trained weights are."""
    blocks = rng.integers(0, 256, (100_000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind == Type.Q4_K:  # a scale for the values, and one for the minimum that is taken from them
        blocks[:, :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks[np.argsort(np.abs(gguf.dequantize(blocks, kind).mean(axis=1)))[:512]]


def write(path: Path, architecture: str, layers: int, vocabulary: Path) -> None:
    hybrid, writer, rng = architecture == "qwen35", gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    settings = SETTINGS | (HYBRID_SETTINGS if hybrid else {}) | {"block_count": layers}
    metadata = {k: v for k, v in read_header(vocabulary, vocabulary.name).metadata.items() if k.startswith("tokenizer")}
    padding = range(len(metadata["tokenizer.ggml.tokens"]), VOCABULARY)
    metadata["tokenizer.ggml.tokens"] += [f"[PAD{token}]" for token in padding]
    metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * len(padding)
    for key, value in (metadata | {f"{architecture}.{key}": value for key, value in settings.items()}).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    blocks = {kind: random_blocks(kind, rng) for kind in (Type.Q4_K, Type.Q6_K)}
    for name, shape, kind in tensors(layers, hybrid=hybrid):
        if kind == Type.F32:
            writer.add_tensor(name, rng.uniform(0.2, 0.6, shape).astype(np.float32) * (-1 if "ssm_a" in name else 1))
        else:
            chosen = rng.choice(blocks[kind], (shape[0], shape[1] // gguf.GGML_QUANT_SIZES[kind][0]))
            writer.add_tensor(name, chosen.reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=["qwen35", "qwen3"])
    parser.add_argument("vocabulary", type=Path, help="llama.cpp's models/ggml-vocab-qwen35.gguf")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=8, help="the published model has 32")
    arguments = parser.parse_args()
    write(arguments.output, arguments.architecture, arguments.layers, arguments.vocabulary)


if __name__ == "__main__":
    main()
