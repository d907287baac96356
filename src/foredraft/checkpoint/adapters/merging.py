"""A base model's tensors with an adapter's merged in, a few rows at a time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoint.adapters.adapter import Adapter, Update
from foredraft.checkpoint.dtypes import DType, to_float32
from foredraft.checkpoint.protocols import Checkpoint, Weights
from foredraft.errors import ModelError

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings)\.weight")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.(weight|bias)")
# An adapter uses the names of a loaded model, whose outer modules need not be those in the checkpoint's names.
_OUTER_MODULES = re.compile(r"\A((model|language_model|transformer)\.)+|(?<=vision_tower\.)vision_model\.")
# These store a layer's matrices as inputs by outputs. peft too goes by the layer, whatever fan_in_fan_out says.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "gpt-sw3")
_PIECE_ROWS = 256

Floats = NDArray[np.float32]


@dataclass
class _Tensor:
    """How to compute a tensor: `(stored + left @ right + offset)`, rescaled for DoRA. Most need only `stored`."""

    weights: Weights
    stored_name: str
    base_name: str
    factors: tuple[Floats, Floats] | None = None
    offset: Floats | None = None
    row_lengths: Floats | None = None
    column_scales: Floats | None = None

    def rows(self, start: int, stop: int) -> Floats:
        rows = to_float32(self.weights.read_rows(self.stored_name, start, stop), self.weights.dtype(self.stored_name))
        if self.factors:
            rows += self.factors[0][start:stop] @ self.factors[1]
        if self.row_lengths is not None:
            rows *= (self.row_lengths[start:stop] / np.linalg.norm(rows, axis=1))[:, None]
        if self.column_scales is not None:
            rows *= self.column_scales
        return rows


class MergedWeights(Weights):
    """Holds only the adapter's low-rank factors in memory. Merged tensors are float32, and are not rounded."""

    def __init__(self, base: Checkpoint, adapter: Adapter, vocab_size: int | None) -> None:
        """`vocab_size` is the number of rows that the adapter gives the embedding and the head, if it changes them."""
        self._base_name, self._adapter = base.name, adapter
        self._is_conv1d = base.config.model_type in _CONV1D_MODELS and base.config.flag("conv1d_weights", default=True)
        with ExitStack() as files:
            self._base = files.enter_context(base.weights())
            self._own = files.enter_context(adapter.tensors())
            self._tensors = {name: _Tensor(self._base, name, name) for name in self._base.names}
            tied = self._untie(base) if vocab_size else []
            self._by_inner_name = defaultdict(list)
            for name in self._tensors:
                self._by_inner_name[_OUTER_MODULES.sub("", name)].append(name)

            # Where a tied table was saved twice, peft is left with the head's values.
            for parameter, source in sorted(adapter.saved.items(), key=lambda item: bool(HEAD.fullmatch(item[0]))):
                name = self._match(parameter, source)
                self._replace(tied if name in tied else [name], source, vocab_size)
            for parameter, source in adapter.copies.items():
                self._replace([self._match(parameter, source)], source, vocab_size)
            for module, update in adapter.updates.items():
                self._add(module, update)
            if not vocab_size:
                self._check_tables_unchanged(base)
            self._files = files.pop_all()

    def close(self) -> None:
        self._files.close()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        tensor = self._tensor(name)
        return tensor.weights.shape(tensor.stored_name)

    def dtype(self, name: str) -> DType:
        return "f32" if self._is_changed(name) else self._base.dtype(self._tensor(name).base_name)

    def published_dtype(self, name: str) -> DType:
        return self._base.published_dtype(self._tensor(name).base_name)

    def read(self, name: str) -> Floats:
        tensor = self._tensor(name)
        if tensor.factors:
            return tensor.rows(0, self.shape(name)[0])
        stored = tensor.weights.read(tensor.stored_name)
        return stored if tensor.offset is None else stored + tensor.offset

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        tensor = self._tensor(name)
        return (
            tensor.rows(start, stop) if self._is_changed(name) else self._base.read_rows(tensor.base_name, start, stop)
        )

    def _tensor(self, name: str) -> _Tensor:
        return self._tensors.get(name) or _Tensor(self._base, name, name)  # the base explains a missing name

    def _is_changed(self, name: str) -> bool:
        tensor = self._tensor(name)
        return tensor.weights is self._own or tensor.factors is not None or tensor.offset is not None

    def _untie(self, base: Checkpoint) -> list[str]:
        """Give a tied embedding and head a tensor each, since they may now differ. Returns the names that were tied."""
        embeddings = [name for name in self._tensors if EMBEDDING.fullmatch(name)]
        heads = [name for name in self._tensors if HEAD.fullmatch(name) and name.endswith(".weight")]
        if len(embeddings) != 1:
            return []
        if heads:
            sections = (base.config, base.config.section("text_config"))
            return embeddings + heads if any(section.get("tie_word_embeddings") for section in sections) else []
        [embedding] = embeddings
        head = "language_model." * embedding.startswith("language_model.") + "lm_head.weight"
        self._tensors[head] = _Tensor(self._base, embedding, embedding)
        return [embedding, head]

    def _check_tables_unchanged(self, base: Checkpoint) -> None:
        """An embedding under a name that we do not know may be tied, and the head would then change with it."""
        for name in filter(self._is_changed, self._tensors):
            is_table = self.shape(name)[:1] == (base.config.get("vocab_size"),) and "embed" in name
            if is_table and not any(map(EMBEDDING.fullmatch, self._tensors)):
                raise ModelError(f"{self._adapter.name} changes {name}, which is not supported; merge it with peft")

    def _match(self, parameter: str, source: str) -> str:
        """The base tensor that the adapter's tensor `source` changes."""
        names = [parameter] if parameter in self else self._by_inner_name[_OUTER_MODULES.sub("", parameter)]
        if len(names) != 1:
            raise self._mismatch(f"{source!r:.150} matches no tensor of {self._base_name}")
        return names[0]

    def _replace(self, names: Iterable[str], source: str, vocab_size: int | None) -> None:
        for name in names:
            shape = self.shape(name)
            resized = vocab_size and (EMBEDDING.fullmatch(name) or HEAD.fullmatch(name))
            self._check_shape(source, (vocab_size, *shape[1:]) if resized else shape)
            self._tensors[name].weights, self._tensors[name].stored_name = self._own, source

    def _add(self, module: str, update: Update) -> None:
        name = self._match(f"{module}.weight", update.a)
        tensor, shape = self._tensors[name], self.shape(name)
        if len(shape) != 2 or tensor.factors:
            raise self._mismatch(f"{update.a!r:.150} does not fit {name}, which is not a matrix or is adapted twice")
        transposed = update.is_embedding or (self._is_conv1d and not HEAD.fullmatch(name))
        outputs, inputs = reversed(shape) if transposed else shape
        rank = self._own.shape(update.a)[0]
        a, b = self._read(update.a, (rank, inputs)), self._read(update.b, (outputs, rank)) * np.float32(update.scale)
        tensor.factors = (a.T, b.T) if transposed else (b, a)
        if update.bias:
            bias = self._tensors[self._match(f"{module}.bias", update.bias)]
            bias.offset = self._read(update.bias, (outputs,)) * np.float32(update.scale)
        if update.magnitude and transposed:  # an output is a column, so its norm takes a pass over all the rows
            pieces = (tensor.rows(start, start + _PIECE_ROWS) for start in range(0, inputs, _PIECE_ROWS))
            norms = np.sqrt(sum(np.square(piece).sum(axis=0) for piece in pieces))
            tensor.column_scales = self._read(update.magnitude, (outputs,)) / norms
        elif update.magnitude:
            tensor.row_lengths = self._read(update.magnitude, (outputs,))

    def _read(self, source: str, shape: tuple[int, ...]) -> Floats:
        self._check_shape(source, shape)
        values = self._own.read(source)
        if not np.isfinite(values).all():
            raise ModelError(f"{self._adapter.name}: {source!r:.150} holds NaN or infinity; use an earlier checkpoint")
        return values

    def _check_shape(self, source: str, shape: tuple[int | None, ...]) -> None:
        if (found := self._own.shape(source)) != shape:
            raise self._mismatch(f"{source!r:.150} has shape {found}, but {self._base_name} needs {shape}")

    def _mismatch(self, problem: str) -> ModelError:
        return ModelError(f"{self._adapter.name}: {problem}; give the base model that the adapter was trained on")
