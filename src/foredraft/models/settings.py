"""Reading and checking the config keys that the families share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from foredraft.checkpoint import Config
from foredraft.errors import ModelError
from foredraft.models.graph import Activation

MAX_COUNT = 4096
"""Of layers, of heads, and of dimensions in a head."""
MAX_TAPS = 64
MAX_WIDTH = 1 << 22
MAX_POSITIONS = 1 << 24
"""Where float32 stops counting exactly."""

FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Unsupported(ModelError):
    """A sound model with a feature that no graph describes. The transformers backend may still run it."""

    def __init__(self, config: Config, feature: str, choices: Iterable[str]) -> None:
        super().__init__(f"{config.source}: {feature} is not supported; choose a model with {', '.join(choices)}")
        self.feature = feature


def not_a_language_model(config: Config, feature: str, choice: str) -> ModelError:
    """An error that is not Unsupported, as no backend could do better."""
    return ModelError(str(Unsupported(config, feature, [choice])))


def sizes(vocab: int, hidden: int, intermediate: int, layers: int, heads: int) -> dict[str, object]:
    """A family's default sizes, under their config keys."""
    widths = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": intermediate}
    return {**widths, "num_hidden_layers": layers, "num_attention_heads": heads}


def size(config: Config, *keys: str, default: int | None = None, limit: int = MAX_WIDTH) -> int:
    value = config.integer(*keys) if default is None else config.integer(*keys, default=default)
    if not 1 <= value <= limit:
        raise config.invalid(config.spelling(*keys), f"from 1 to {limit}")
    return value


def context_length(config: Config) -> int:
    if (length := config.integer("max_position_embeddings")) > MAX_POSITIONS:
        raise Unsupported(config, f"max_position_embeddings over {MAX_POSITIONS}", ["a shorter context"])
    return length


def positive(config: Config, key: str, default: float | None = None) -> float:
    value = config.number(key) if default is None else config.number(key, default=default)
    if not 1e-30 <= value <= 1e30:
        raise config.invalid(key, "a positive number")
    return value


def constant(config: Config, key: str, default: float) -> float:
    """An epsilon or a multiplier. transformers runs one that is zero, and the kernels do not."""
    if config.number(key, default=default) == 0:
        raise Unsupported(config, f"{key} of 0", ["a positive one"])
    return positive(config, key, default)


def optional_positive(config: Config, key: str) -> float | None:
    return None if config.get(key) is None else positive(config, key)


def activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default=default)
    if name not in _ACTIVATIONS:
        raise Unsupported(config, f"the {name!r} activation", _ACTIVATIONS)
    return _ACTIVATIONS[name]


def layer_types(config: Config, layers: int, slides: Callable[[int], bool]) -> list[str]:
    """FULL or SLIDING for each layer. `slides` decides for a config that does not list them."""
    types = config.get("layer_types")
    if types is None:
        return [SLIDING if slides(layer) else FULL for layer in range(layers)]
    if not (isinstance(types, list) and len(types) == layers and all(t in (FULL, SLIDING, "attention") for t in types)):
        raise config.invalid("layer_types", f"{FULL} or {SLIDING} for each of the {layers} layers")
    return [SLIDING if kind == SLIDING else FULL for kind in types]


def recurrent_layers(config: Config, layers: int, names: Sequence[str], recurs: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is recurrent, which the config calls by one of `names`. `recurs` decides if it lists none."""
    types = config.get("layer_types")
    if types is None:
        types = [names[0] if recurs(layer) else FULL for layer in range(layers)]
    if not (isinstance(types, list) and len(types) == layers and all(t in (FULL, "attention", *names) for t in types)):
        raise Unsupported(config, "this layer_types", [f"{FULL} or {names[0]} for each of its {layers} layers"])
    if all(kind in names for kind in types):
        raise Unsupported(config, "a model with no attention layer", ["at least one"])
    return [kind in names for kind in types]
