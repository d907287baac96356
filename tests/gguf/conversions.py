"""What llama.cpp's converter does to each case, on record, so that its files can be made again without it.

A record has the file's metadata and, for each tensor, a recipe: the checkpoint's tensors that it joins, each with the
change made to it. Recipes are found by searching for the converter's exact values, so they owe nothing to our reader.
`LLAMA_CPP=... python -m tests.gguf.conversions` records them again.
"""

import json
import re
import tempfile
from contextlib import suppress
from functools import cache, partial, reduce
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import torch

from tests.gguf.cases import CASES, converter_options, write_case
from tests.gguf.llama_cpp import convert
from tests.support.gguf_files import checkpoint_tensors, interleave, vocabulary_metadata, write_file

RECORDS = Path(__file__).with_suffix(".jsonl")

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")


def _tiled(values, setting):
    """The value heads, which come last, go from key head by key head to one of each key head's in turn."""
    heads, groups = setting("ssm.time_step_rank"), setting("ssm.group_count")
    count = heads if len(values) == heads else setting("ssm.inner_size")
    order = np.arange(len(values) - count, len(values)).reshape(groups, heads // groups, -1).swapaxes(0, 1)
    return np.concatenate([values[:-count], values[order.ravel()]])


def _ungrouped(values, setting, parts):
    """Some of the queries, keys, values and gates that are stored together for each key head."""
    groups, key_dim = setting("ssm.group_count"), setting("ssm.state_size")
    ends = np.cumsum([key_dim, key_dim, setting("ssm.inner_size") // groups])
    pieces = np.split(values.reshape(groups, -1, values.shape[1]), ends, axis=1)[parts]
    return np.concatenate([piece.reshape(-1, values.shape[1]) for piece in pieces])


_CHANGES = {
    "same": lambda values, setting: values,
    "interleaved": lambda values, setting: interleave(values, _head_dim(setting)),
    "transposed": lambda values, setting: values.swapaxes(-1, -2),
    "plus one": lambda values, setting: values + 1,
    "tiled rows": _tiled,
    "tiled columns": lambda values, setting: _tiled(values.T, setting).T,
    "without gates": partial(_ungrouped, parts=slice(3)),
    "gates": partial(_ungrouped, parts=slice(3, 4)),
    "first half": lambda values, setting: values[: len(values) // 2],
    "second half": lambda values, setting: values[len(values) // 2 :],
    "first halves": lambda values, setting: values[:, : values.shape[1] // 2],
    "second halves": lambda values, setting: values[:, values.shape[1] // 2 :],
    "even": lambda values, setting: values[:, ::2],
    "odd": lambda values, setting: values[:, 1::2],
    "squeezed": lambda values, setting: values.squeeze(),
    "rate": lambda values, setting: -torch.tensor(values).exp().numpy(),
    "column": lambda values, setting: values[:, None],
    "by group": lambda values, setting: values.reshape(setting("ssm.group_count"), -1),
}
_CHAINS = [*_CHANGES, "transposed, even", "transposed, odd", "tiled rows, squeezed", "tiled rows, rate", "rate, column"]


@cache
def recorded():
    return dict(map(json.loads, RECORDS.read_text().splitlines()))


def rebuild(path, folder, case, dtype="f32", metadata=None, tensors=None):
    """Write the file that the converter would make of the case's checkpoint in `folder`. None removes an entry."""
    metadata = recorded()[case]["metadata"] | vocabulary_metadata(folder) | (metadata or {})
    return write_file(path, metadata, converted_tensors(folder, case) | (tensors or {}), dtype)


def converted_tensors(folder, case):
    record = recorded()[case]
    return _follow(record, checkpoint_tensors(folder)) | {k: np.array(v) for k, v in record["tables"].items()}


def values_held(path, folder, case):
    """The checkpoint's tensors, with the matrices as the `gguf` package dequantises them from the file."""
    tensors, stored = checkpoint_tensors(folder), _read_tensors(gguf.GGUFReader(path))
    flat = np.concatenate([values.ravel() for values in tensors.values()])
    ends = np.cumsum([values.size for values in tensors.values()])
    places = {
        name: np.arange(end - t.size, end).reshape(t.shape)
        for (name, t), end in zip(tensors.items(), ends, strict=True)
    }
    for name, indices in _follow(recorded()[case], places).items():
        if indices.ndim > 1 and indices.dtype.kind == "i":
            flat[indices] = stored[name]
    return {name: flat[indices] for name, indices in places.items()}


def describe(path, folder):
    """The record of a float32 file that the converter made of `folder`."""
    reader = gguf.GGUFReader(path)
    keys = [key for key in reader.fields if not key.startswith(("GGUF.", "general.", "tokenizer."))]
    metadata = {key: reader.fields[key].contents() for key in ("general.architecture", *keys)}
    pieces = {}
    for (source, values), chain in product(_stacked(checkpoint_tensors(folder)).items(), _CHAINS):
        with suppress(ValueError, TypeError, IndexError):
            pieces[source, chain] = _changed(values, chain, metadata)
    pieces = {key: piece for key, piece in pieces.items() if piece.ndim and piece.size}
    record = {"metadata": metadata, "recipes": {}, "tables": {}}
    for name, values in _read_tensors(reader).items():
        if name.startswith("rope_"):
            record["tables"][name] = values.tolist()
            continue
        recipe = []
        while len(values):
            source, change = next(key for key, piece in pieces.items() if np.array_equal(piece, values[: len(piece)]))
            assert _LAYER.findall(source) == _LAYER.findall(name)
            recipe.append([_LAYER.sub("{}", source), change])
            values = values[len(pieces[source, change]) :]
        assert record["recipes"].setdefault(_LAYER.sub("{}", name), recipe) == recipe
    return record


def _follow(record, tensors):
    metadata, tensors, stored = record["metadata"], _stacked(tensors), {}
    for name, recipe in record["recipes"].items():
        for layer in range(_setting(metadata, "block_count") if "{}" in name else 1):
            if "{}" not in name or recipe[0][0].format(layer) in tensors:  # layers may be of several kinds
                pieces = [_changed(tensors[source.format(layer)], chain, metadata) for source, chain in recipe]
                stored[name.format(layer)] = np.concatenate(pieces)
    return stored


def _stacked(tensors):
    """Experts that have a tensor each become one, with a star for their number."""
    stacks = {}
    for name in sorted(filter(_EXPERT.search, tensors), key=lambda name: int(_EXPERT.search(name)[0])):
        stacks.setdefault(_EXPERT.sub("*", name), []).append(tensors[name])
    others = {name: values for name, values in tensors.items() if not _EXPERT.search(name)}
    return others | {name: np.stack(stack) for name, stack in stacks.items()}


def _changed(values, chain, metadata):
    return reduce(lambda so_far, step: _CHANGES[step](so_far, partial(_setting, metadata)), chain.split(", "), values)


def _setting(metadata, key):
    return metadata.get(f"{metadata['general.architecture']}.{key}")


def _head_dim(setting):
    return setting("attention.key_length") or setting("embedding_length") // setting("attention.head_count")


def _read_tensors(reader):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def _record():
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {c: (write_case(Path(scratch, c), c), Path(scratch, f"{c}.gguf"), converter_options(c)) for c in CASES}
        convert(jobs.values())
        lines = [json.dumps([case, describe(path, folder)]) + "\n" for case, (folder, path, _) in jobs.items()]
    RECORDS.write_text("".join(lines))


if __name__ == "__main__":
    _record()
