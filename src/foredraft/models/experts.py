"""The block for a mixture of experts, and the settings that the sparse families share."""

from __future__ import annotations

from typing import Any

from foredraft.models.blocks import Decoder
from foredraft.models.graph import Value
from foredraft.models.settings import MAX_COUNT, size


def mixture(net: Decoder, name: str, router: str, x: Value, inner: int, **options: Any) -> Value:
    """The experts under `name`, chosen by the linear layer `router`. The `options` are those of `net.experts`."""
    experts, chosen = expert_counts(net)
    scores = net.linear(router, x, experts, bias=options.get("bias", False), role="gate")
    return net.experts(f"{name}.experts", x, scores, inner, chosen, **{"activation": net.activation, **options})


def expert_counts(net: Decoder, chosen_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many a layer has, and how many a token uses."""
    experts = size(net.config, "num_local_experts", "num_experts", limit=MAX_COUNT)
    return experts, size(net.config, chosen_key, limit=experts)
