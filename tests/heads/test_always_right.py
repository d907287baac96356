"""Heads that are right by construction, about a target that goes round a cycle of tokens.

None of them looks at its own token. Each reads the target's hidden row at one exact distance, so a guess is right only
if that row was stored, kept and found where it should be.
"""

import numpy as np
import pytest

from foredraft import LLM
from tests.heads.cases import TARGETS, write_head
from tests.native.models import read_tensors, write_tensors
from tests.support.checkpoints import write_checkpoint

WIDTH, HEAD, VOCABULARY, FIRST, PERIOD = 64, 32, 304, 4, 24
ALWAYS = WIDTH - 1
"""The column that is one in every embedding."""
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "max_position_embeddings": 4096, "tie_word_embeddings": False}
LAYER = SIZES | {"intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HEAD}
LAYER |= {"num_hidden_layers": 1, "rope_theta": 1e4}
OPTIONS = {"max_tokens": 60, "temperature": 0, "lookahead": 3}
KINDS = ["mtp", "eagle-3", "assistant", "dflash"]


def cycle(length, start=0):
    return [FIRST + (start + index) % PERIOD for index in range(length)]


def onward(steps, rows=WIDTH):
    """The matrix that takes a token's column to that of the token so many steps on."""
    matrix = np.zeros((rows, WIDTH), np.float32)
    matrix[cycle(PERIOD, steps), cycle(PERIOD)] = 1
    return matrix


def write_target(folder, kind):
    family, settings = TARGETS[kind]
    extra = {"hidden_size_per_layer_input": 0} if kind == "assistant" else {"rope_scaling": None}
    write_checkpoint(folder, family, **settings | SIZES | extra)
    tensors = {name: values * (values.ndim == 1) for name, values in read_tensors(folder).items()}
    tensors["model.embed_tokens.weight"] = onward(0, VOCABULARY)
    tensors["model.embed_tokens.weight"][:, ALWAYS] = 1
    write_tensors(folder, tensors | {"lm_head.weight": onward(1, VOCABULARY)})
    return folder


def layer(prefix, inputs, norms, **matrices):
    """A layer that adds nothing, apart from the given matrices."""
    shapes = {"self_attn.o_proj": (WIDTH, HEAD), "mlp.down_proj": (WIDTH, 8)}
    shapes |= {f"self_attn.{part}_proj": (HEAD, inputs) for part in "qkv"}
    shapes |= {f"mlp.{part}_proj": (8, WIDTH) for part in ("gate", "up")}
    tensors = {name: np.zeros(shape) for name, shape in shapes.items()}
    tensors |= {name: np.ones(WIDTH) for name in ("input_layernorm", "post_attention_layernorm", *norms)}
    tensors |= {f"self_attn.{name}": values for name, values in matrices.items()}
    return {f"{prefix}.{name}.weight": values for name, values in tensors.items()}


def copying(distance, inputs):
    """Attention that copies the token columns of the last input, from the position so far back."""
    angles = -distance * 1e4 ** -(np.arange(0, HEAD, 2) / HEAD)
    queries, keys, values = np.zeros((3, HEAD, inputs))
    queries[:, ALWAYS], keys[: HEAD // 2, ALWAYS] = 4 * np.concatenate([np.cos(angles), np.sin(angles)]), 4
    values[:, -WIDTH:] = np.eye(HEAD, WIDTH)
    return {"q_proj": queries, "k_proj": keys, "v_proj": values, "o_proj": 20 * np.eye(WIDTH, HEAD)}


def always_right(kind, shift):
    """A head's config and tensors. With a `shift`, it takes each row for its neighbour."""
    ones, from_hidden = np.ones(WIDTH), np.hstack([np.zeros((WIDTH, WIDTH)), onward(1 + shift)])
    if kind == "mtp":
        settings = TARGETS[kind][1]
        heads, kv, size, inner = (
            settings[k] for k in ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")
        )
        shapes = {"q_proj": (2 * heads * size, WIDTH), "o_proj": (WIDTH, heads * size), "q_norm": size, "k_norm": size}
        shapes |= dict.fromkeys(["k_proj", "v_proj"], (kv * size, WIDTH))
        tensors = layer("mtp.layers.0", WIDTH, (), **{name: np.zeros(shape) for name, shape in shapes.items()})
        tensors |= {f"mtp.layers.0.mlp.{part}_proj.weight": np.zeros((inner, WIDTH)) for part in ("gate", "up")}
        tensors |= {f"mtp.{name}.weight": ones for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
        own = {"mtp.fc.weight": from_hidden, "mtp.layers.0.mlp.down_proj.weight": np.zeros((WIDTH, inner))}
        return {"model_type": "qwen3_5_mtp"}, tensors | own
    if kind == "eagle-3":
        tensors = layer("midlayer", 2 * WIDTH, ["hidden_norm"], **copying(PERIOD - 1 - shift, 2 * WIDTH))
        own = {"fc.weight": np.eye(WIDTH, 3 * WIDTH), "norm.weight": ones, "lm_head.weight": onward(1, VOCABULARY)}
        return LAYER | {
            "model_type": "llama",
            "draft_vocab_size": VOCABULARY,
            "norm_before_residual": True,
        }, tensors | own
    if kind == "dflash":
        gains = dict.fromkeys(["q_norm", "k_norm"], np.full(HEAD, 12.0))
        tensors = layer("layers.0", WIDTH, (), **copying(PERIOD + 1 - shift, WIDTH), **gains)
        own = {"fc.weight": np.eye(WIDTH), "norm.weight": ones, "hidden_norm.weight": ones}
        return LAYER | {"block_size": 4, "dflash_config": {"mask_token_id": 3}}, tensors | own
    size = TARGETS[kind][1]["global_head_dim"]
    attention = {"q_proj": np.zeros((2 * size, WIDTH)), "o_proj": np.zeros((WIDTH, 2 * size)), "q_norm": np.ones(size)}
    tensors = layer("model.layers.0", WIDTH, ["pre_feedforward_layernorm", "post_feedforward_layernorm"], **attention)
    tensors |= {
        "pre_projection.weight": from_hidden,
        "post_projection.weight": np.eye(WIDTH),
        "model.norm.weight": ones,
    }
    tensors |= {"model.embed_tokens.weight": onward(1, VOCABULARY), "model.layers.0.layer_scalar": np.ones(1)}
    text = LAYER | {"num_attention_heads": 2, "global_head_dim": size}
    return {"model_type": "gemma4_assistant", "backbone_hidden_size": WIDTH, "text_config": text}, tensors


@pytest.fixture(scope="module", params=KINDS)
def load(request, tmp_path_factory):
    target = write_target(tmp_path_factory.mktemp("target"), request.param)

    def with_head(shift=0, **arguments):
        head = write_head(tmp_path_factory.mktemp("head"), *always_right(request.param, shift))
        return LLM(target, draft=head, threads=1, **arguments)

    return with_head


def assert_all_accepted(result, prompt):
    assert result.token_ids == cycle(OPTIONS["max_tokens"], prompt[-1] - FIRST + 1)
    assert result.stats.accepted == result.stats.drafted >= 39


def test_every_guess_is_accepted_after_chunks_and_a_cached_prefix(load):
    llm, prompt = load(), cycle(701)
    assert_all_accepted(llm.generate(prompt, **OPTIONS), prompt)
    for prompt in cycle(701), cycle(701 + 60 + 5):  # the reply again, and a next turn
        assert_all_accepted(result := llm.generate(prompt, **OPTIONS), prompt)
        assert result.stats.cached_tokens > 650


def test_every_guess_is_accepted_in_a_batch_whose_prefixes_are_evicted(load):
    room = load()._session.engine.target.cache_bytes(300)
    llm, prompts = load(cache_bytes=2 * room, max_context=300), [cycle(150 + 7 * n, n) for n in range(6)]
    for _ in range(2):
        results = llm.generate_batch(prompts, **OPTIONS)
        for result, prompt in zip(results, prompts, strict=True):
            assert_all_accepted(result, prompt)
    assert any(result.stats.cached_tokens == 0 for result in results)


def test_a_shift_by_one_position_shows(load):
    stats = load(shift=1).generate(cycle(100), **OPTIONS).stats
    assert stats.accepted == 0 < stats.drafted
