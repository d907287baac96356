"""What the two ways of running a network share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.backends.transformers.library import Network
from foredraft.core import Array, Cache, Feed

ON_DEVICE = ("cuda",)
"""Where logits stay as tensors. On a CPU numpy is quicker, and MPS lacks the float64 that sampling needs."""


class TorchModel(ABC):
    def __init__(self, network: Network) -> None:
        self.network = network
        self.vocab_size = network.vocab_size
        self.max_context = network.max_context
        weights = network.weights_read()
        self.parameters = sum(weight.numel() for weight in weights)
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights)

    @abstractmethod
    def cache_bytes(self, tokens: int) -> int: ...

    @abstractmethod
    def new_cache(self) -> Cache: ...

    @abstractmethod
    def logits(self, feeds: Sequence[Feed]) -> Tensor:
        """The wanted rows of all the feeds, each of which has at least one row."""

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        fed = [feed for feed in feeds if feed.rows]
        try:
            with torch.no_grad():
                logits = self.logits(fed) if fed else self.no_logits()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError from error
            raise
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)  # the planner times this call
        counts = [len(feed.want) for feed in feeds]
        if logits.device.type in ON_DEVICE:
            return list(torch.split(logits, counts))
        return [rows.numpy() for rows in torch.split(logits.cpu(), counts)]

    def no_logits(self) -> Tensor:
        return torch.empty(0, self.vocab_size, dtype=torch.float32, device=self.network.device)
