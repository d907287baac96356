"""Hand-built graphs with random weights, on the Triton executor and on the reference."""

import zlib

import numpy as np
import torch

from foredraft.backends.graph_model import GraphModel
from foredraft.backends.reference.executor import ReferenceExecutor
from foredraft.backends.tensors import GraphTensors, _shapes
from foredraft.backends.triton.device import Device
from foredraft.backends.triton.executor import TritonExecutor
from foredraft.backends.triton.weights import DeviceWeights
from foredraft.checkpoint import Config, Weights, to_float32
from foredraft.core import ROOT, Feed
from foredraft.models.builder import GraphBuilder
from foredraft.models.graph import Naming
from foredraft.sampling import to_host

VOCABULARY = 45
ON_GPU = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]
"""The interpreter cannot multiply bfloat16."""


class RandomWeights(Weights):
    """`given` holds (dtype, rows) for the tensors that are not to be random floats."""

    def __init__(self, graph, given):
        self._shapes, self._given = _shapes(graph), given

    @property
    def names(self):
        return list(self._shapes)

    def __contains__(self, name):
        return name in self._shapes

    def shape(self, name):
        return self._shapes[name]

    def dtype(self, name):
        return self._given[name][0] if name in self._given else "f32"

    def read(self, name):
        shape = self._shapes[name]
        if name in self._given:
            return to_float32(self._given[name][1], self.dtype(name)).reshape(shape)
        deviation = 1 if len(shape) == 1 or name.startswith("embed") else shape[-1] ** -0.5
        return np.random.default_rng(zlib.crc32(name.encode())).normal(0, deviation, shape).astype(np.float32)

    def read_rows(self, name, start, stop):
        rows = self._given[name][1] if name in self._given else self.read(name).reshape(-1, self._shapes[name][-1])
        return rows[start:stop]


def graph_of(body, width, max_context=4096):
    """An embedding, then `body(net, x)`, then an output matrix."""
    net = GraphBuilder(VOCABULARY, max_context, Naming(("",), "$^", None))
    x = net.embed("embed", width)
    net.store(*x.split(1, 1), head_dim=1)  # a cache needs some state
    return net.logits(body(net, x))


def both_executors(graph, dtype=torch.float32, **given):
    given = {f"{name}.weight": tensor for name, tensor in given.items()}
    tensors, device = GraphTensors(graph, RandomWeights(graph, given), Config({}, "random")), Device.named("auto")
    with device.working():
        ours = TritonExecutor(graph, device, DeviceWeights(graph, tensors, device.place, dtype, {}))
    return GraphModel(graph, ours), GraphModel(graph, ReferenceExecutor(graph, tensors))


def text_of(count, seed=0):
    return np.random.default_rng(seed).integers(4, VOCABULARY, count).tolist()


def joined(logits):
    return np.concatenate([to_host(each) for each in logits])


def story(model, length=37):
    """The logits of a prompt, then of a tree beside another prompt, and then of what follows a branch of that tree."""
    first, second = model.new_cache(), model.new_cache()
    logits = model.forward([Feed(first, text_of(length), want=range(length))])
    tree = Feed(first, [9], text_of(6, 1), [ROOT, 0, ROOT, 2, 1, 3], range(7))
    logits += model.forward([Feed(second, text_of(3, 2), want=[0, 2]), tree])
    first.commit([2, 3])
    return joined(logits + model.forward([Feed(first, [7, 8], want=[1])]))


def assert_near(actual, expected, dtype=torch.float32):
    """To within the rounding of that type's inputs, relative to the largest logit."""
    tolerance = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)
