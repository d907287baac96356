"""What llama.cpp's converter does to each case, on record, so that its files can be made again without it.

A record has the file's metadata and, for each tensor, a recipe: the checkpoint's tensors that it joins, each with the
change made to it. Recipes are found by searching for the converter's exact values, so they owe nothing to our reader.
`LLAMA_CPP=... python -m tests.gguf.conversions` records them again.
"""

import json
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from tests.gguf.cases import CASES, converter_options, write_case
from tests.gguf.llama_cpp import convert
from tests.support.gguf_files import checkpoint_tensors, interleave, vocabulary_metadata, write_file

RECORDS = Path(__file__).with_suffix(".jsonl")

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_CHANGES = {
    "same": lambda values, head_dim: values,
    "interleaved": interleave,
    "transposed": lambda values, head_dim: values.T,
    "plus one": lambda values, head_dim: values + 1,
    "first half": lambda values, head_dim: values[: len(values) // 2],
    "second half": lambda values, head_dim: values[len(values) // 2 :],
}


@cache
def recorded():
    return dict(map(json.loads, RECORDS.read_text().splitlines()))


def rebuild(path, folder, case, dtype="f32", metadata=None):
    """Write the file that the converter would make of the case's checkpoint in `folder`."""
    record = recorded()[case]
    tensors = _follow(record, checkpoint_tensors(folder)) | {k: np.array(v) for k, v in record["tables"].items()}
    return write_file(path, record["metadata"] | vocabulary_metadata(folder) | (metadata or {}), tensors, dtype)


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
        if indices.ndim == 2:
            flat[indices] = stored[name]
    return {name: flat[indices] for name, indices in places.items()}


def describe(path, folder):
    """The record of a float32 file that the converter made of `folder`."""
    reader = gguf.GGUFReader(path)
    keys = [key for key in reader.fields if not key.startswith(("GGUF.", "general.", "tokenizer."))]
    metadata = {key: reader.fields[key].contents() for key in ("general.architecture", *keys)}
    pieces = {}
    for source, values in checkpoint_tensors(folder).items():
        for change, apply in _CHANGES.items():
            with suppress(ValueError, TypeError):
                pieces[source, change] = apply(values, _head_dim(metadata))
    record = {"metadata": metadata, "recipes": {}, "tables": {}}
    for name, values in _read_tensors(reader).items():
        if name.startswith("rope_"):
            record["tables"][name] = values.tolist()
            continue
        recipe = []
        while len(values):
            source, change = next(
                key for key, piece in pieces.items() if piece.size and np.array_equal(piece, values[: len(piece)])
            )
            assert _LAYER.findall(source) == _LAYER.findall(name)
            recipe.append([_LAYER.sub("{}", source), change])
            values = values[len(pieces[source, change]) :]
        assert record["recipes"].setdefault(_LAYER.sub("{}", name), recipe) == recipe
    return record


def _follow(record, tensors):
    metadata, stored = record["metadata"], {}
    for name, recipe in record["recipes"].items():
        for layer in range(_setting(metadata, "block_count") if "{}" in name else 1):
            if "{}" not in name or recipe[0][0].format(layer) in tensors:  # not all of Gemma 4's layers have keys
                pieces = [
                    _CHANGES[change](tensors[source.format(layer)], _head_dim(metadata)) for source, change in recipe
                ]
                stored[name.format(layer)] = np.concatenate(pieces)
    return stored


def _setting(metadata, key):
    return metadata.get(f"{metadata['general.architecture']}.{key}")


def _head_dim(metadata):
    usual = _setting(metadata, "embedding_length") // _setting(metadata, "attention.head_count")
    return _setting(metadata, "attention.key_length") or usual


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
