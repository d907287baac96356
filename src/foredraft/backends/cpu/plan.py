"""A forward pass as data: kernel calls over named tensors. An architecture writes one from the config alone, so a
model's size is known, and its features are checked, before any weights are downloaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from foredraft.backends.cpu._kernels import Activation


@dataclass(frozen=True)
class Columns:
    """A run of columns in a buffer that has one row per token."""

    buffer: int
    offset: int
    width: int

    def split(self, *widths: int) -> list[Columns]:
        return [Columns(self.buffer, self.offset + sum(widths[:i]), width) for i, width in enumerate(widths)]


@dataclass(frozen=True)
class Matrix:
    """Tensors of (name, outputs), stacked into one matrix so that they run as one product."""

    parts: tuple[tuple[str, int], ...]
    inputs: int
    role: Literal["layer", "tokens", "positions"] = "layer"
    transposed: bool = False
    """Whether the checkpoint stores it as (inputs, outputs)."""

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)


@dataclass(frozen=True)
class Vector:
    """One-dimensional tensors of (name, size), end to end. With no parts it stands for "none"."""

    parts: tuple[tuple[str, int], ...] = ()


NO_BIAS = Vector()


@dataclass
class Plan:
    vocab_size: int
    max_context: int
    layers: int
    kv_heads: int
    head_dim: int
    prefix: str
    """What a checkpoint may put before each tensor's name."""
    ignored: tuple[str, ...]
    """Endings of tensor names that checkpoints hold but no computation needs."""
    tied: tuple[str, str] | None = None
    """The embedding's and the head's names, if a checkpoint may store only one of them."""
    buffers: list[int] = field(default_factory=list)
    calls: list[tuple[str, tuple[object, ...]]] = field(default_factory=list)

    @property
    def matrices(self) -> list[Matrix]:
        return [argument for _, arguments in self.calls for argument in arguments if isinstance(argument, Matrix)]

    @property
    def vectors(self) -> list[Vector]:
        return [argument for _, arguments in self.calls for argument in arguments if isinstance(argument, Vector)]

    @property
    def parameters(self) -> int:
        """The weights that each token is multiplied by."""
        layers = sum(matrix.outputs * matrix.inputs for matrix in self.matrices if matrix.role == "layer")
        return layers + self.matrices[-1].outputs * self.matrices[-1].inputs

    def buffer(self, width: int) -> Columns:
        self.buffers.append(width)
        return Columns(len(self.buffers) - 1, 0, width)

    def embed_tokens(self, name: str, out: Columns) -> None:
        self._call("embed_tokens", Matrix(((name, self.vocab_size),), out.width, "tokens"), out)

    def add_position_embedding(self, name: str, out: Columns) -> None:
        self._call("add_position_embedding", Matrix(((name, self.max_context),), out.width, "positions"), out)

    def rms_norm(self, name: str, source: Columns, out: Columns, epsilon: float, *, size: int | None = None) -> None:
        """Normalise each run of `size` columns: by default, the whole row."""
        gain = Vector(((f"{name}.weight", size or source.width),))
        self._call("normalize", source, out, gain, NO_BIAS, False, epsilon)

    def layer_norm(self, name: str, source: Columns, out: Columns, epsilon: float) -> None:
        gain, bias = (Vector(((f"{name}.{part}", source.width),)) for part in ("weight", "bias"))
        self._call("normalize", source, out, gain, bias, True, epsilon)

    def linear(
        self,
        names: str | dict[str, int],
        source: Columns,
        out: Columns,
        *,
        bias: bool,
        add: bool = False,
        transposed: bool = False,
    ) -> None:
        """Apply one layer, or several side by side (name to outputs). With `add`, the result is added to `out`."""
        parts = {names: out.width} if isinstance(names, str) else names
        weights = tuple((f"{name}.weight", size) for name, size in parts.items())
        biases = Vector(tuple((f"{name}.bias", size) for name, size in parts.items())) if bias else NO_BIAS
        self._call("linear", source, out, Matrix(weights, source.width, "layer", transposed), biases, add)

    def rotate(self, heads: Columns, frequencies: Sequence[float]) -> None:
        self._call("rotate", heads, frequencies)

    def attention(
        self, layer: int, qkv: Columns, out: Columns, *, residual: Columns, scale: float, window: int | None = None
    ) -> None:
        """Cache the keys and values, then attend. `window` counts the token itself."""
        kv_width = self.kv_heads * self.head_dim
        queries, keys, values = qkv.split(out.width, kv_width, kv_width)
        self._call("store_kv", keys, values, layer)
        if layer == self.layers - 1:  # the cache is complete, so only rows that need logits go on
            self._call("keep_wanted", [qkv.buffer, residual.buffer])
        self._call("attend", queries, out, layer, min(window or 0, self.max_context), scale)

    def activate(self, source: Columns, out: Columns, activation: Activation, *, gated: bool = False) -> None:
        """With `gated`, the second half of `source` multiplies the activated first half."""
        self._call("activate", source, out, activation, gated)

    def head(self, name: str, source: Columns) -> None:
        self._call("set_head", source, Matrix(((name, self.vocab_size),), source.width, "tokens"))

    def _call(self, kernel: str, *arguments: object) -> None:
        self.calls.append((kernel, arguments))
