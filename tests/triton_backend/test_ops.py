"""Each op's kernels against the reference executor, over a prompt, a tree in a batch, and a commit."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from foredraft.backends.triton.compiler import Compiler
from foredraft.checkpoint.dtypes import COMMON_BLOCKS, RARE_BLOCKS, to_float32
from foredraft.core import Feed
from foredraft.models.graph import Activation, Op, Rotation, Steps, Vector
from tests.triton_backend.graphs import DTYPES, VOCABULARY, assert_near, both_executors, graph_of, joined, story

WIDTH = 84
ROTATION = Rotation(14, (1.0, 0.3, 0.05, 0.01, 0.002), scale=1.2)


def random_blocks(*arguments, **keywords):
    """A GPU's machine may lack the gguf package, which should cost only the tests that need it."""
    pytest.importorskip("gguf")
    from tests.support import gguf_files

    return gguf_files.random_blocks(*arguments, **keywords)


def vector(size, name="v"):
    return Vector(((name, size),))


def attention(net, x, *, head_dim=14, window=None, sinks=None, sight="causal", rotation=ROTATION):
    q, k, v = net.linears({"q": 6 * head_dim, "k": 2 * head_dim, "v": 2 * head_dim}, x)
    state = net.store(net.rope(k, rotation), v, head_dim, window)
    return net.attend(net.rope(q, rotation), state, sinks=sinks, sight=sight)


def experts(net, x, **options):
    scores = net.linear("router", x, 7, role="gate")
    return net.experts("moe", x, scores, 37, 3, **{"activation": "silu"} | options)


def recurrence(net, x, *, delta, tiled=False, value_dim=37):
    q, k, v, times, strengths = net.linears({"rq": 22, "rk": 22, "rv": 4 * value_dim, "t": 4, "s": 4}, x)
    k = net.scale(net.rms_norm(None, k, 1e-6, 11), 11**-0.5)
    return net.recur("r", q, k, v, times, 11, strengths if delta else None, tiled=tiled)


def split_product(net, x):
    """Its inputs are so many that it leaves four parts, which several kinds of reader add up."""
    y = net.linear("down", net.linear("up", x, 1100), WIDTH, bias=True)
    return net.add(net.linear("again", y, WIDTH), net.activate(y, "silu", y))


BODIES = {
    "positions": lambda net, x: net.add(x, net.embed("places", WIDTH, "positions")),
    "products": lambda net, x: net.join(*net.linears({"a": 70, "b": 3}, x, bias=True)[::-1]),
    "a transposed product": lambda net, x: net.linear("a", x, 31, transposed=True),
    "a split product": split_product,
    "a layer norm": lambda net, x: net.layer_norm("n", x, 1e-3),
    "norms of runs": lambda net, x: net.rms_norm(vector(WIDTH), net.rms_norm("n", x, 1e-3, 14), 1e-3, 21),
    "a sum and its norm": lambda net, x: net.join(y := net.add(x, net.scale(x, 0.3), 2.0), net.rms_norm(None, y, 0.1)),
    "factors": lambda net, x: net.scale(net.scale(x, vector(1)), Steps((1.0, 0.5, 3.0), 7)),
    "regrouping": lambda net, x: net.regroup(x, 3, 7, 4),
    "activations": lambda net, x: net.join(*(net.activate(net.scale(x, 3.0), a) for a in get_args(Activation))),
    "a gate of one column": lambda net, x: net.activate(x.split(1)[0], "sigmoid", x),
    "rope": lambda net, x: net.join(net.rope(x, ROTATION), net.rope(x, ROTATION, at_root=True)),
    "attention": attention,
    "attention with a window and sinks": lambda net, x: attention(net, x, window=9, sinks=vector(6)),
    "attention with wide heads": lambda net, x: attention(net, x, head_dim=150, rotation=None),
    "attention to earlier rows": lambda net, x: attention(net, x, window=2, sight="earlier"),
    "attention to the text": lambda net, x: attention(net, x, window=20, sight="text"),
    "attention to a block": lambda net, x: attention(net, x, sight="block"),
    "experts": lambda net, x: experts(net, x, normalized=False, factor=vector(7)),
    "experts by sigmoids": lambda net, x: experts(net, x, sigmoid=True, choice_bias=vector(7), factor=1.5),
    "clamped experts": lambda net, x: experts(net, x, bias=True, clamp=(1.702, 0.8)),
    "a convolution": lambda net, x: net.convolve("c", net.convolve("d", x, 3, "identity"), 4, "silu", bias=True),
    "the delta rule": lambda net, x: recurrence(net, x, delta=True, tiled=True),
    "mamba": lambda net, x: recurrence(net, x, delta=False, value_dim=128),
}


def test_every_op_has_a_case():
    assert {type(op) for body in BODIES.values() for op in graph_of(body, WIDTH).ops} == set(get_args(Op))


def test_a_tuple_inside_another_holds_only_tensors():
    """Triton 3.6 loses the constants there, and so cannot compile the kernel."""
    graphs = (graph_of(body, WIDTH) for body in BODIES.values())
    launches = [each for g in graphs for each in Compiler(both_executors(g)[0].executor.resources, 16, 16).launches]
    tuples = [argument for each in launches for argument in each.arguments if isinstance(argument, tuple)]
    nested = [field for outer in tuples for inner in outer if isinstance(inner, tuple) for field in inner]
    assert {type(field) for field in nested} == {torch.Tensor}


@pytest.mark.parametrize("name", BODIES)
def test_an_op_agrees_with_the_reference(name):
    ours, reference = both_executors(graph_of(BODIES[name], WIDTH))
    length = 9 if ours.graph.recurrent else 37
    assert_near(story(ours, length), story(reference, length))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", ["a split product", "attention with a window and sinks", "clamped experts"])
def test_sixteen_bits_agree_to_their_rounding(name, dtype):
    ours, reference = both_executors(graph_of(BODIES[name], WIDTH), dtype, embed=("f16", _halves()))
    assert_near(story(ours), story(reference), dtype)


def _halves():
    """Embeddings that any 16-bit type holds, so that rounding them cannot change which experts are chosen."""
    return (np.random.default_rng(0).integers(-32, 32, (VOCABULARY, WIDTH)) / 16).astype(np.float16).view(np.uint16)


def test_logits_are_capped():
    graph = graph_of(lambda net, x: x, WIDTH)
    ours, reference = both_executors(replace(graph, ops=(*graph.ops[:-1], replace(graph.output, cap=0.7))))
    assert_near(story(ours), story(reference))


def test_tied_experts_go_to_the_lower_index_and_broken_scores_to_experts_that_exist():
    graph, ties = graph_of(experts, WIDTH), np.zeros((7, WIDTH), np.float32)
    ours, reference = both_executors(graph, router=("f32", ties))
    assert_near(story(ours, 5), story(reference, 5))
    assert np.isnan(story(both_executors(graph, router=("f32", ties + np.nan))[0], 5)).all()


@pytest.mark.parametrize("dtype", [*COMMON_BLOCKS, *RARE_BLOCKS])
def test_blocks_keep_their_values_and_their_size(dtype):
    """Against the gguf package. The inputs pick out single weights, which are not rounded even beside 16 bits."""
    width = 256 if "_k" in dtype or dtype[0] in "it" else 96
    blocks = random_blocks(dtype, VOCABULARY, width, seed=1)
    values, columns = to_float32(blocks, dtype), np.random.default_rng(0).permutation(width)[:VOCABULARY]
    picking, graph = ("f32", np.eye(width, dtype=np.float32)[columns]), graph_of(lambda net, x: x, width)

    def logits(model):
        return joined(model.forward([Feed(model.new_cache(), range(VOCABULARY), want=range(VOCABULARY))]))

    close = {"rtol": 0, "atol": 3e-7 * np.abs(values).max()}
    as_product = both_executors(graph, DTYPES[-1], embed=picking, lm_head=(dtype, blocks))[0]
    np.testing.assert_allclose(logits(as_product).T, values[:, columns], **close)
    as_table = both_executors(graph, torch.float32, embed=(dtype, blocks), lm_head=picking)[0]
    np.testing.assert_allclose(logits(as_table), values[:, columns], **close)
    if dtype in COMMON_BLOCKS and dtype not in ("q2_k", "q3_k"):
        assert as_product.weight_bytes <= 1.03 * blocks.nbytes * (width + -width % 128) / width + 64


def test_a_fused_product_may_mix_types():
    graph = graph_of(lambda net, x: net.join(*net.linears({"a": 20, "b": 9, "c": 5}, x, bias=True)), 512)
    ours, reference = both_executors(
        graph, a=("q4_k", random_blocks("q4_k", 20, 512, 0)), b=("q6_k", random_blocks("q6_k", 9, 512, 1))
    )
    assert_near(story(ours, 5), story(reference, 5))
