"""Write GGUF files with random weights at published widths, in the types of Q4_K_M, to time and not to read.

"qwen35" is Qwen3.5-4B, with three layers of Gated DeltaNet to each of attention. "qwen3" has its widths and plain
attention in every layer. "qwen3-8b" is Qwen3-8B, and "eagle3" is a head for that.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from foredraft.checkpoint.gguf.header import read_header


class Shape(NamedTuple):
    architecture: str
    vocabulary: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    tied: bool


SHAPES = {
    "qwen35": Shape("qwen35", 248_320, 2560, 9216, 16, 4, 256, tied=True),
    "qwen3": Shape("qwen3", 248_320, 2560, 9216, 16, 4, 256, tied=True),
    "qwen3-8b": Shape("qwen3", 151_936, 4096, 12_288, 32, 8, 128, tied=False),
    "eagle3": Shape("eagle3", 151_936, 4096, 12_288, 32, 8, 128, tied=False),
}
EAGLE_TOKENS = 32_000
KEY_HEADS, VALUE_HEADS, STATE, TAPS = 16, 32, 128, 4
KEYS, VALUES = KEY_HEADS * STATE, VALUE_HEADS * STATE
HYBRID_SETTINGS = {
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": TAPS,
    "ssm.state_size": STATE,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": VALUE_HEADS,
    "ssm.inner_size": VALUES,
}


def settings_of(shape: Shape, layers: int, *, mtp: bool) -> dict[str, object]:
    settings: dict[str, object] = {
        "context_length": 262_144,
        "block_count": layers + mtp,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head,
        "attention.value_length": shape.head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }
    if mtp:
        settings["nextn_predict_layers"] = 1
    return settings | (HYBRID_SETTINGS if shape.architecture == "qwen35" else {})


def tensors(shape: Shape, layers: int, *, mtp: bool) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    architecture, vocabulary, width, inner, heads, kv_heads, head, tied = shape
    hybrid, eagle = architecture == "qwen35", architecture == "eagle3"
    if eagle:
        yield from [("fc.weight", (width, 3 * width), Type.Q4_K), ("d2t", (EAGLE_TOKENS,), Type.I64)]
    else:
        yield "token_embd.weight", (vocabulary, width), Type.Q6_K if tied else Type.Q4_K
    if not tied:
        yield "output.weight", (EAGLE_TOKENS if eagle else vocabulary, width), Type.Q6_K
    yield "output_norm.weight", (width,), Type.F32
    for layer in range(layers + mtp):
        eighth = layers // 8  # llama-quantize gives more bits to the first and last eighth, and every third between
        finer = Type.Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else Type.Q4_K
        own: dict[str, tuple[tuple[int, ...], Type]] = {
            "attn_norm.weight": ((width,), Type.F32),
            "post_attention_norm.weight" if hybrid else "ffn_norm.weight": ((width,), Type.F32),
            "ffn_gate.weight": ((inner, width), Type.Q4_K),
            "ffn_up.weight": ((inner, width), Type.Q4_K),
            "ffn_down.weight": ((width, inner), finer),
        }
        if hybrid and (layer + 1) % 4 and layer < layers:
            own |= {
                "attn_qkv_gate.weight": ((2 * KEYS + 2 * VALUES, width), finer),
                "ssm_beta_alpha.weight": ((2 * VALUE_HEADS, width), Type.Q4_K),
                "ssm_conv1d.weight": ((2 * KEYS + VALUES, TAPS), Type.F32),
                "ssm_a": ((VALUE_HEADS,), Type.F32),
                "ssm_dt.bias": ((VALUE_HEADS,), Type.F32),
                "ssm_norm.weight": ((STATE,), Type.F32),
                "ssm_out.weight": ((width, VALUES), Type.Q4_K),
            }
        else:
            inputs = 2 * width if eagle else width
            own |= {
                "attn_q.weight": ((heads * head * (2 if hybrid else 1), inputs), Type.Q4_K),
                "attn_k.weight": ((kv_heads * head, inputs), Type.Q4_K),
                "attn_v.weight": ((kv_heads * head, inputs), finer),
                "attn_output.weight": ((width, heads * head), Type.Q4_K),
            }
            norms = {"attn_norm_2": width} if eagle else {"attn_q_norm": head, "attn_k_norm": head}
            own |= {f"{name}.weight": ((size,), Type.F32) for name, size in norms.items()}
        if layer == layers:
            own |= {f"nextn.{name}.weight": ((width,), Type.F32) for name in ("enorm", "hnorm", "shared_head_norm")}
            own["nextn.eh_proj.weight"] = (width, 2 * width), Type.Q4_K
        yield from ((f"blk.{layer}.{name}", sizes, kind) for name, (sizes, kind) in own.items())


def random_blocks(kind: Type, rng: np.random.Generator) -> np.ndarray:
    """Of many random blocks, a few hundred whose values are small and centred, as trained weights are."""
    blocks = rng.integers(0, 256, (100_000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind == Type.Q4_K:  # a scale for the values, and one for the minimum that is taken from them
        blocks[:, :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks[np.argsort(np.abs(gguf.dequantize(blocks, kind).mean(axis=1)))[:512]]


def write(path: Path, model: Shape, layers: int, vocabulary: Path, *, mtp: bool) -> None:
    architecture, settings = model.architecture, settings_of(model, layers, mtp=mtp)
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    metadata = {k: v for k, v in read_header(vocabulary, vocabulary.name).metadata.items() if k.startswith("tokenizer")}
    padding = range(len(metadata["tokenizer.ggml.tokens"]), model.vocabulary)
    metadata["tokenizer.ggml.tokens"] += [f"[PAD{token}]" for token in padding]
    metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * len(padding)
    for key, value in (metadata | {f"{architecture}.{key}": value for key, value in settings.items()}).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    blocks = {kind: random_blocks(kind, rng) for kind in (Type.Q4_K, Type.Q6_K)}
    for name, shape, kind in tensors(model, layers, mtp=mtp):
        if kind == Type.I64:
            writer.add_tensor(name, np.sort(rng.choice(model.vocabulary, shape, replace=False)))
        elif kind == Type.F32:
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
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("vocabulary", type=Path, help="llama.cpp's models/ggml-vocab-qwen35.gguf")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=8, help="Qwen3.5-4B has 32, Qwen3-8B 36, and the head 1")
    parser.add_argument("--mtp", action="store_true", help="add an MTP layer to qwen35")
    arguments = parser.parse_args()
    write(arguments.output, SHAPES[arguments.shape], arguments.layers, arguments.vocabulary, mtp=arguments.mtp)


if __name__ == "__main__":
    main()
