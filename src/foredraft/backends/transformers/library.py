"""All that Foredraft knows about the transformers library. No other module imports it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.modeling_utils import PreTrainedModel

from foredraft.backends.tensors import check_unused
from foredraft.checkpoint import Checkpoint, Weights
from foredraft.checkpoint.adapters import AdaptedCheckpoint
from foredraft.checkpoint.layout import ADAPTER_CONFIG
from foredraft.checkpoint.pretrained import FolderCheckpoint
from foredraft.errors import ModelError, RequestError, one_line

Pair: TypeAlias = tuple[Tensor, Tensor]
Remember: TypeAlias = Callable[[int, Pair], Pair]
"""Takes a layer's new keys and values, and gives all those that the layer attends to."""
State: TypeAlias = Any
"""A model's own cache."""

_AUTO_MODEL: Any = transformers.AutoModelForCausalLM
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNLIMITED_CONTEXT = 1 << 17
_MASKED_ATTENTION = ("sdpa", "eager")
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Outline:
    """What a checkpoint's config says, before any weights are fetched."""

    max_context: int
    weight_bytes: int
    has_sharding_plan: bool
    sharded_heads: int
    """The key-value heads that the plan deals out to the ranks. 0 if it does not."""


def outline(checkpoint: Checkpoint, dtype: str) -> Outline:
    with explained(checkpoint.name):
        config = _read_config(checkpoint)
        empty = _without_weights(config, dtype)
    text = config.get_text_config(decoder=True)
    plan = text.base_model_tp_plan or {}
    splits_heads = any(name.endswith(".k_proj") and style == "colwise" for name, style in plan.items())
    heads = (getattr(text, "num_key_value_heads", None) or text.num_attention_heads) if splits_heads else 0
    return Outline(_max_context(config), sum(weight.nbytes for weight in empty.parameters()), bool(plan), heads)


def load(checkpoint: Checkpoint, dtype: str, device: torch.device, shards: int = 1) -> Network:
    """Load a checkpoint onto a device. With several shards, every rank calls this."""
    with checkpoint.weights() as weights, explained(checkpoint.name):
        config, folder = _read_config(checkpoint), _folder_of(checkpoint)
        if isinstance(checkpoint, AdaptedCheckpoint) or (shards == 1 and (folder / ADAPTER_CONFIG).exists()):
            # We supply the tensors. Given the folder, transformers would apply any adapter that it found there.
            empty = _without_weights(config, dtype)
            tensors = {name: _LazyTensor(weights, name) for name in weights.names}
            from_pretrained = partial(type(empty).from_pretrained, None, config=empty.config, state_dict=tensors)
        else:
            from_pretrained = partial(_AUTO_MODEL.from_pretrained, folder, config=config, use_safetensors=True)
        module, report = from_pretrained(
            dtype=_dtype(config, dtype),
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are named below
            output_loading_info=True,
            **_placing(device, shards),
        )
        # transformers fills these with random numbers and carries on.
        if lacking := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
            raise ModelError(
                f"{checkpoint.name}: the weights have no {min(lacking)} of the right shape; "
                "check that they belong with its config.json"
            )
        used = set(module.state_dict())
        check_unused(checkpoint.name, used, set(report["unexpected_keys"]), weights.misindexed - used)
        return Network(module.eval(), checkpoint.name)


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the library's progress bars and advice."""
    logging: Any = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except ModelError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ModelError(f"{name}: ran out of memory; free some, or use a smaller model or dtype") from error
    except Exception as error:  # the library raises whatever its models' code happens to
        raise ModelError(f"{name}: transformers cannot load it ({one_line(error)}); check its config.json") from error


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy values to a device. Only CUDA does it without blocking: MPS might read them after they are freed."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=device.type == "cuda")


class Network:
    """A loaded transformers model. `attend` runs it with our cache and masks, and `read` with its own cache."""

    def __init__(self, module: Any, name: str | None = None) -> None:
        # PEFT and torch.compile wrap a model. The wrapper is what runs, and the model is what is described.
        parts = list(module.modules()) if isinstance(module, torch.nn.Module) else []
        core: Any = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
        if core is None or not core.can_generate() or core.config.is_encoder_decoder:
            raise RequestError(
                f"{type(module).__name__} is not a causal language model; load one with AutoModelForCausalLM"
            )
        self.name: str = name or core.name_or_path or type(core).__name__
        # An adapter that is added after `eval()` brings dropout that is still on.
        if core.training or any(isinstance(part, torch.nn.Dropout) and part.training and part.p for part in parts):
            raise RequestError(f"{self.name} is in training mode, where dropout changes its output; call its eval()")
        self._module, self._core = module, core
        self._config = core.config.get_text_config(decoder=True)
        self._arguments = frozenset(inspect.signature(core.forward).parameters)
        self._state_name = next((name for name in _STATE_NAMES if name in self._arguments), None)
        self.device: torch.device = torch.device("cpu") if core.device.type == "meta" else core.device  # if offloaded
        self.dtype: torch.dtype = core.dtype
        self.max_context, self.stated_context = _max_context(core.config), _stated_context(self._config)
        self.vocab_size: int = self._config.vocab_size
        self.layer_kinds: list[str] = list(getattr(self._config, "layer_types", None) or [self._only_kind()])
        self.windows: dict[str, int | None] = {
            kind: self._config.sliding_window if kind == "sliding_attention" else None for kind in self.layer_kinds
        }
        """For each kind of layer, how many positions a token sees, counting its own. None means all."""

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What config.json and generation_config.json would hold."""
        return self._core.config.to_dict(), self._core.generation_config.to_diff_dict()

    def weights_read(self) -> list[Tensor]:
        """The weights that every pass reads in full: all but an untied input embedding."""
        embedding = getattr(self._core.get_input_embeddings(), "weight", None)
        tied = embedding is getattr(self._core.get_output_embeddings(), "weight", None)
        return [weight for weight in self._module.parameters() if tied or weight is not embedding]

    @property
    def takes_masks(self) -> bool:
        """Whether the model declares that it mixes tokens only through attention, under a mask that we supply."""
        return (
            self._core._supports_attention_backend
            and self._config._attn_implementation in _MASKED_ATTENTION
            and self.windows.keys() <= {"full_attention", "sliding_attention"}
            and self._state_name is not None
            and "position_ids" in self._arguments
        )

    def kind_of(self, layer: int) -> str:
        return self.layer_kinds[layer if len(self.windows) > 1 else 0]

    def attend(
        self, tokens: Tensor, positions: Tensor, masks: Mapping[str, Tensor], remember: Remember, want: Sequence[int]
    ) -> Tensor:
        """Logits for the rows in `want`, using the caller's KV cache and an additive mask for each kind of layer."""
        mask = dict(masks) if len(masks) > 1 else next(iter(masks.values()))
        return self._call(tokens, positions, want, _DelegatingCache(remember), attention_mask=mask, use_cache=True)[0]

    def read(
        self, tokens: Sequence[int], want: Sequence[int], start: int = 0, state: State = None, *, keep: bool = False
    ) -> tuple[Tensor, State]:
        """Logits for `tokens`, after the `start` tokens in the model's own cache `state`, which this modifies."""
        positions = torch.arange(start, start + len(tokens), device=self.device)
        logits, output = self._call(upload(tokens, self.device), positions, want, state, use_cache=keep)
        return logits, next((output[name] for name in _STATE_NAMES if name in output), None) if keep else None

    def _call(
        self, tokens: Tensor, positions: Tensor, want: Sequence[int], state: State, **arguments: Any
    ) -> tuple[Tensor, Any]:
        # Rows are counted from the end, since a tuned prompt puts rows of its own in front.
        rows = [row - len(tokens) for row in want]
        last = rows == list(range(-len(rows), 0))
        index = None if last else upload(rows, self.device)
        optional = {
            "position_ids": positions[None],
            "cache_position": positions,
            "logits_to_keep": max(len(rows), 1) if last else index,
            self._state_name: state,
        }
        arguments |= {name: value for name, value in optional.items() if name and name in self._arguments}
        output = self._module(input_ids=tokens[None], return_dict=True, **arguments)
        logits = output.logits[0]
        if index is None:
            logits = logits[len(logits) - len(rows) :]
        elif "logits_to_keep" not in self._arguments:
            logits = logits[index.to(logits.device)]
        return logits.float(), output

    def _only_kind(self) -> str:
        # A config keeps keys that its model never reads, such as the window of a Llama that was made from a Mistral.
        kind = type(self._config)
        declared = hasattr(kind, "sliding_window") or "sliding_window" in inspect.signature(kind).parameters
        if declared and self._config.sliding_window:
            return "sliding_attention"
        return "chunked_attention" if getattr(self._config, "attention_chunk_size", None) else "full_attention"


def copy_of(state: State) -> State:
    """A copy of a model's cache. It shares the keys and values, which layers replace and never write into."""
    layers = [layer for layer in getattr(state, "layers", ()) if type(layer) is DynamicLayer]
    return copy.deepcopy(state, {id(tensor): tensor for layer in layers for tensor in (layer.keys, layer.values)})


def rewinds(state: State) -> bool:
    """Whether the state remembers every earlier one."""
    return type(state) is DynamicCache and all(type(layer) is DynamicLayer for layer in state.layers)


def rewound(state: State, length: int) -> State:
    """The state as it was after `length` tokens, or None if it has forgotten that."""
    if not rewinds(state):
        return None
    state = copy_of(state)
    for layer in state.layers:
        if layer.get_seq_length():
            layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
    return state


def size_of(state: State) -> int:
    """The size of a model's cache in bytes. A deep copy is the one general way to find all its tensors."""
    copies: dict[int, Any] = {}
    copy.deepcopy(state, copies)
    return sum(value.nbytes for value in copies.values() if isinstance(value, Tensor))


class _DelegatingCache(Cache):
    """A transformers cache that hands each layer's keys and values to a function."""

    def __init__(self, remember: Remember) -> None:
        super().__init__(layers=[])
        self._remember = remember

    def __bool__(self) -> bool:
        return True

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Pair:
        return self._remember(layer_idx, (key_states, value_states))

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """None, as a tree or a batch has no single length. A model that needs one fails the start-up trial."""
        return None


@dataclass(frozen=True)
class _LazyTensor:
    """Read when transformers indexes it, as a safetensors slice is, so that few float32 copies exist at once."""

    weights: Weights
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return torch.from_numpy(self.weights.read(self.name))[index]


def _without_weights(config: Any, dtype: str) -> Any:
    with torch.device("meta"):
        return _AUTO_MODEL.from_config(config, dtype=_dtype(config, dtype), trust_remote_code=False)


def _folder_of(checkpoint: Checkpoint) -> Path:
    """transformers reads a model's files itself, so this backend, unlike the others, needs them in a folder."""
    if isinstance(checkpoint, AdaptedCheckpoint):
        checkpoint = checkpoint.base
    if not isinstance(checkpoint, FolderCheckpoint):
        raise ModelError(f"{checkpoint.name} is not a folder that transformers can load; use the native backend")
    return checkpoint.folder.path


def _read_config(checkpoint: Checkpoint) -> Any:
    name, model_type = checkpoint.name, checkpoint.config.model_type
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{name}: transformers {transformers.__version__} does not know the {model_type!r:.60} architecture; "
            "if the checkpoint brings its own code, load it yourself and pass the model to LLM"
        )
    for section in checkpoint.config, checkpoint.config.section("text_config"):
        if section.integer("num_hidden_layers", "n_layer", default=0) > _MOST_LAYERS:
            raise section.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
        if not section.flag("is_causal", default=True):
            raise section.invalid("is_causal", "true in a model that continues text")
        for key in section.keys():  # noqa: SIM118 (not a dict)
            if "implementation" in key and "/" in str(section.get(key)):
                raise section.invalid(key, "built in, as Foredraft runs no code that a checkpoint names")
    config = transformers.AutoConfig.from_pretrained(
        _folder_of(checkpoint), local_files_only=True, trust_remote_code=False
    )
    if isinstance(checkpoint, AdaptedCheckpoint):
        for part in config, config.get_text_config(decoder=True):
            part.update(checkpoint.config_changes)
    other_head = any("Classification" in str(kind) for kind in config.architectures or ())
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or other_head:
        raise ModelError(f"{name} is not a causal language model; choose one that continues text")
    return config


def _dtype(config: Any, name: str) -> Any:
    return (config.dtype or torch.float32) if name == "auto" else getattr(torch, name)


def _placing(device: torch.device, shards: int) -> dict[str, Any]:
    if shards == 1:
        return {"device_map": device}
    from transformers.distributed.configuration_utils import DistributedConfig

    if "tp_size" in inspect.signature(DistributedConfig).parameters:
        return {"distributed_config": DistributedConfig(tp_size=shards)}
    return {"tp_plan": "auto", "tp_size": shards}


def _stated_context(config: Any) -> int:
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_CONTEXT)


def _max_context(config: Any) -> int:
    config = config.get_text_config(decoder=True)
    context = _stated_context(config)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in rope, *rope.values():
        # Past this length, every row of a pass gets other frequencies, so a draft would change the rows before it.
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            context = min(context, settings.get("original_max_position_embeddings", context))
    return context
