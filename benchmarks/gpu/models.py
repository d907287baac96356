"""Random checkpoints in which a draft and a head guess three of the target's tokens in four.

The target goes round one long cycle of all the tokens, so no token comes twice and lookup finds nothing. Its layers
are random and dense, but leave enough of a token's embedding in the residual stream, and the output matrix holds that
embedding in the row of the next token. A draft is made alike, with a quarter of those rows in the wrong places. Its
runners-up are noise, so a tree gains nothing over a chain.
"""

import tempfile
import zlib
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
from torch import Tensor

from benchmarks.gpu.sizes import Shape, Size
from foredraft.checkpoint import Checkpoint, Config, DType, Weights
from foredraft.checkpoint.generation import read_generation_settings
from foredraft.text import Tokenizer

_RUN, _MISSES = 64, 16
"""Each run of the cycle has so many wrong guesses, at random places."""
_BEST_LOGIT = 20.0
_SHARPNESS = 3.0
"""Of attention's scores. Flat ones would average the context away, and hide mistakes in reading it."""
_HEAD_LOUDNESS = 4.0
"""Of a head's own token, over the row that it is handed."""
_EMBEDDINGS = "model.embed_tokens.weight"


class Recipe(NamedTuple):
    shape: tuple[int, ...]
    make: Callable[[], Tensor]


class DrawnWeights(Weights):
    """Each tensor is drawn when it is asked for, and is the same every time, so that no second copy takes memory."""

    def __init__(self, recipes: Mapping[str, Recipe], dtype: str, kept: int | None) -> None:
        self._recipes, self._dtype = recipes, dtype
        self._on_host = lru_cache(kept)(lambda name: self.tensor(name).cpu())

    @property
    def names(self) -> list[str]:
        return list(self._recipes)

    def __contains__(self, name: str) -> bool:
        return name in self._recipes

    def tensor(self, name: str) -> Tensor:
        values = self._recipes[name].make()
        return values.to(getattr(torch, self._dtype)) if values.is_floating_point() else values

    def shape(self, name: str) -> tuple[int, ...]:
        return self._recipes[name].shape

    def dtype(self, name: str) -> DType:
        return {"bfloat16": "bf16", "float16": "f16"}[self._dtype]

    published_dtype = dtype

    def read(self, name: str) -> np.ndarray:
        return self._on_host(name).float().numpy()

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._on_host(name)[start:stop].view(torch.uint16).numpy()

    def close(self) -> None:
        pass


class RandomCheckpoint(Checkpoint):
    def __init__(self, name: str, settings: dict[str, Any], weights: DrawnWeights) -> None:
        self.name, self.settings, self._weights = name, settings, weights
        self.config = Config(settings, name)
        self.generation = read_generation_settings(self.config, None)

    def tokenizer(self) -> Tokenizer:
        return _tokenizer(self.settings["vocab_size"])

    def weights(self) -> DrawnWeights:
        return self._weights

    def version(self) -> list[Any]:
        return [self.name]


class Models:
    """The target, its draft and its head. With `keep`, the host holds on to every tensor that has been read."""

    def __init__(self, size: Size, *, keep: bool = False) -> None:
        self.size = size
        self._kept = None if keep else 1
        self._cycle = np.random.default_rng(0).permutation(size.vocabulary)
        self.target = self._llama(size.target, np.roll(self._cycle, -1))
        self.draft = self._llama(size.draft, _guesses(self._cycle, seed=1))
        self.head = self._eagle(size.target, self._cycle[: size.head_vocabulary])

    def text(self, start: int, length: int) -> list[int]:
        """What the target writes from this place in its cycle. The head knows the first `head_vocabulary` tokens."""
        return self._cycle[start : start + length].tolist()

    def _llama(self, shape: Shape, following: np.ndarray) -> RandomCheckpoint:
        table, quiet = (self.size.vocabulary, shape.width), shape.layers**-0.5
        embeddings = self._random(shape.name, table)
        sources = self._cycle[np.argsort(following)]
        recipes = {
            _EMBEDDINGS: Recipe(table, lambda: _unit_rows(embeddings.make()) * shape.width**0.5),
            "lm_head.weight": Recipe(table, lambda: _output_rows(embeddings.make()[sources])),
            "model.norm.weight": self._norm(shape.name, shape),
        }
        for layer in range(shape.layers):
            recipes |= self._layer(f"model.layers.{layer}", shape, shape.width, quiet)
        return self._checkpoint(shape.name, shape.config(self.size.vocabulary), recipes)

    def _eagle(self, shape: Shape, tokens: np.ndarray) -> RandomCheckpoint:
        """A head sees its token only through attention. So its queries equal its keys, and each row finds itself."""
        width, own = shape.width, "midlayer.self_attn.{}_proj.weight".format
        random = self._layer("midlayer", shape, 2 * width, quiet=0.5)

        def of_the_token(name: str, gain: float) -> Tensor:
            """The later inputs are the hidden row, which counts for little."""
            from_token, from_hidden = random[own(name)].make().chunk(2, 1)
            return torch.cat([from_token, from_hidden / 20], 1) * gain * 2**0.5

        def for_each_query(rows: Tensor) -> Tensor:
            by_head = rows.unflatten(0, (shape.kv_heads, -1))
            return by_head.repeat_interleave(shape.heads // shape.kv_heads, 0).flatten(0, 1)

        keys, values = partial(of_the_token, "k", _SHARPNESS), partial(of_the_token, "v", 2 * _HEAD_LOUDNESS)

        def output() -> Tensor:
            embedded = self.target.weights().tensor(_EMBEDDINGS)[tokens[np.argsort(_guesses(tokens, seed=2))]]
            attending = random[own("o")].make() @ for_each_query(values()[:, :width])
            return _output_rows(embedded.float() @ attending.T)

        made = {"q": lambda: for_each_query(keys()), "k": keys, "v": values}
        recipes = random | {own(name): random[own(name)]._replace(make=make) for name, make in made.items()}
        recipes |= {
            "midlayer.hidden_norm.weight": self._norm("hidden", shape),
            "norm.weight": self._norm("head", shape),
            "fc.weight": self._random("fc", (width, 3 * width)),
            "lm_head.weight": Recipe((len(tokens), width), output),
            "d2t": Recipe((len(tokens),), lambda: torch.from_numpy(np.sort(tokens) - np.arange(len(tokens)))),
        }
        settings = shape._replace(layers=1).config(self.size.vocabulary) | {
            "draft_vocab_size": len(tokens),
            "norm_before_residual": True,  # without which each step's token would stay as loud as the next one's
            "eagle_aux_hidden_state_layer_ids": [min(2, shape.layers), shape.layers // 2, max(shape.layers - 3, 0)],
        }
        return self._checkpoint("EAGLE-3 head", settings, recipes)

    def _layer(self, prefix: str, shape: Shape, inputs: int, quiet: float) -> dict[str, Recipe]:
        """`quiet` scales what it adds to the residual stream."""
        width, keys = shape.width, shape.kv_heads * shape.head_dim
        matrices = {
            "self_attn.q_proj": ((width, inputs), _SHARPNESS),
            "self_attn.k_proj": ((keys, inputs), 1.0),
            "self_attn.v_proj": ((keys, inputs), 1.0),
            "self_attn.o_proj": ((width, width), quiet),
            "mlp.gate_proj": ((shape.inner, width), 1.0),
            "mlp.up_proj": ((shape.inner, width), 1.0),
            "mlp.down_proj": ((width, shape.inner), quiet),
        }
        recipes = {name: self._random(f"{shape.name}.{prefix}.{name}", *drawn) for name, drawn in matrices.items()}
        recipes |= {name: self._norm(prefix + name, shape) for name in ("input_layernorm", "post_attention_layernorm")}
        return {f"{prefix}.{name}.weight": recipe for name, recipe in recipes.items()}

    def _norm(self, seed: str, shape: Shape) -> Recipe:
        noise = self._random(seed, (shape.width,), gain=0.05 * shape.width**0.5)
        return Recipe(noise.shape, lambda: 1 + noise.make())

    def _random(self, seed: str, shape: tuple[int, ...], gain: float = 1.0) -> Recipe:
        """At a gain of one, a matrix's outputs are as large as its inputs."""

        def make() -> Tensor:
            generator = torch.Generator(self.size.device).manual_seed(zlib.crc32(seed.encode()))
            return torch.empty(shape, device=self.size.device).normal_(0, gain / shape[-1] ** 0.5, generator=generator)

        return Recipe(shape, make)

    def _checkpoint(self, name: str, settings: dict[str, Any], recipes: Mapping[str, Recipe]) -> RandomCheckpoint:
        return RandomCheckpoint(name, settings, DrawnWeights(recipes, self.size.dtype, self._kept))


def _guesses(cycle: np.ndarray, seed: int) -> np.ndarray:
    """The token that follows each, except that a quarter of them have swapped theirs with distant ones."""
    runs = np.tile(np.arange(_RUN) < _MISSES, (len(cycle) // _RUN, 1))
    wrong, following = np.random.default_rng(seed).permuted(runs, axis=1).ravel(), np.roll(cycle, -1)
    following[wrong] = np.roll(following[wrong], len(runs) * _MISSES // 2)
    return following


def _unit_rows(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, dim=1)


def _output_rows(rows: Tensor) -> Tensor:
    return _unit_rows(rows).mul_(_BEST_LOGIT / rows.shape[1] ** 0.5)


@cache
def _tokenizer(vocabulary: int) -> Tokenizer:
    """Every token is a word, so that a reply costs what decoding text does."""
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġw{token}": token for token in range(vocabulary)}, []))
    words.decoder = tokenizers.decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        words.save(f"{folder}/tokenizer.json")
        return Tokenizer.load(Path(folder), "random words")
