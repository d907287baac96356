"""Loading, running and editing the tiny checkpoints."""

import json

import numpy as np

from foredraft.backends.cpu import CpuBackend
from foredraft.backends.cpu._kernels import Columns, Format, KvPages, Matrix, Program, Runtime
from foredraft.backends.executor import Batch
from foredraft.checkpoint import open_checkpoint
from foredraft.core import Feed
from tests.support.checkpoints import write_safetensors

# No width is a multiple of a vector, a panel or a quantisation group, and a head spans two groups.
ODD = {
    "vocab_size": 307,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 38,
}
ODD_GPT2 = {"vocab_size": 307, "n_embd": 75, "n_head": 5, "n_inner": 101}


def load(folder, weights="original", *, threads=1, instruction_set=None, **options):
    return CpuBackend(threads, instruction_set).load(open_checkpoint(folder), weights, **options)


def batch_of(tokens, want, length, parents=(), pages=(), **changes):
    """One sequence's, with `pages` for its first page group. The kernels work out positions and slots."""
    arrays = {"tokens": tokens, "positions": [], "slots": [], "row_starts": [0, len(tokens)], "want": want}
    arrays |= {"lengths": [length], "parents": parents, "parent_starts": [0, len(parents)]}
    arrays |= {"page_tables": [pages], "page_starts": [0, len(pages)]} | changes
    return Batch(**{name: np.array(values, np.int64) for name, values in arrays.items()})


def product(instruction_set, inputs, weights, *, table=Format.f32, head=Format.f32):
    """inputs @ weights.T, by a program that is only an embedding table of the inputs and a head of the weights."""
    runtime, (rows, width) = Runtime(instruction_set, 1), inputs.shape

    def packed(values, number_format):
        matrix = Matrix(runtime, number_format, *values.shape)
        matrix.fill(0, Format.f32, np.ascontiguousarray(values, np.float32))
        return matrix

    memory = KvPages(runtime)
    memory.open(0, memory.add_group(0))
    program = Program(runtime, memory)
    state = Columns(program.add_buffer(width), 0, width)
    program.embed(packed(inputs, table), False, state)
    program.set_head(state, packed(weights, head), 0)
    products = np.empty((rows, len(weights)), np.float32)
    program.run(batch_of(range(rows), range(rows), rows, pages=[0] * rows), products)
    return products


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(4, 300, count).tolist()


def extend(model, cache, tokens):
    """Commit the tokens in one pass, and return all their logits."""
    return model.forward([Feed(cache, known=tokens, want=range(len(tokens)))])[0]


def score(model, tokens):
    return extend(model, model.new_cache(), tokens)


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)


def mean_kl(reference, logits):
    p, q = (np.asarray(rows, np.float64) for rows in (reference, logits))
    p, q = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) for rows in (p, q))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def read_tensors(folder):
    with open_checkpoint(folder).weights() as weights:
        return {name: weights.read(name) for name in weights.names}


def write_tensors(folder, tensors, dtype="f32"):
    write_safetensors(folder / "model.safetensors", tensors, dtype)


def edit_config(folder, drop=(), **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))
    return folder
