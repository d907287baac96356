"""The models' shapes and the lengths of text: the real ones, and tiny ones for Triton's interpreter."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Shape(NamedTuple):
    name: str
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    rope_factor: float

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    def config(self, vocabulary: int) -> dict[str, Any]:
        """Never tied, as a tied table could only predict its own input. A pass reads as many bytes either way."""
        return {
            "model_type": "llama",
            "vocab_size": vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": None,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500_000.0,
                "factor": self.rope_factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        }


@dataclass(frozen=True)
class Size:
    target: Shape
    draft: Shape
    vocabulary: int
    head_vocabulary: int
    device: str
    dtype: str
    context: int
    reply: int
    prefill: int
    repeats: int
    pass_repeats: int
    lookahead: int | str


REAL = Size(
    Shape("Llama-3.1-8B", 4096, 14_336, 32, 32, 8, 8.0),
    Shape("Llama-3.2-1B", 2048, 8192, 16, 32, 8, 32.0),
    vocabulary=128_256,
    head_vocabulary=32_000,
    device="cuda",
    dtype="bfloat16",
    context=128,
    reply=256,
    prefill=2048,
    repeats=3,
    pass_repeats=31,
    lookahead="auto",
)
# The interpreter cannot multiply bfloat16, and the planner would find that no draft pays there.
TINY = Size(
    Shape("tiny target", 128, 128, 2, 2, 1, 8.0),
    Shape("tiny draft", 128, 64, 1, 2, 1, 32.0),
    vocabulary=512,
    head_vocabulary=384,
    device="cpu",
    dtype="float16",
    context=8,
    reply=8,
    prefill=20,
    repeats=1,
    pass_repeats=1,
    lookahead=2,
)
