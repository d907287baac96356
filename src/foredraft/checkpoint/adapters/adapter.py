"""An adapter's own files: its settings, and what each of its tensors is for."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from foredraft.checkpoint.config import Config
from foredraft.checkpoint.folder import Folder
from foredraft.checkpoint.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from foredraft.checkpoint.protocols import Weights
from foredraft.checkpoint.tensor_files import SafetensorsWeights
from foredraft.errors import ModelError, shown

_MERGE_IT = "merge the adapter with peft's merge_and_unload, and load the result"
# The settings that are applied, then those that matter only in training or that the tensors themselves show.
_KNOWN_SETTINGS = re.compile(
    "r|lora_alpha|rank_pattern|alpha_pattern|use_rslora|use_dora|modules_to_save|base_model_name_or_path|revision"
    "|peft_version|auto_mapping|inference_mode|lora_dropout|target_modules|exclude_modules|layers_to_transform"
    "|layers_pattern|bias|lora_bias|fan_in_fan_out|ensure_weight_tying|eva_config|megatron_core|qalora_group_size"
)
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The others, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:(?P<part>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?"
    r"|(?P<wrapped>base_layer\.|original_module\.)?(?:modules_to_save\.)?(?P<parameter>\w+))"
)


@dataclass(frozen=True)
class Update:
    """One module's low-rank update, `scale * B @ A`. Each string names one of the adapter's tensors."""

    a: str
    b: str
    scale: float
    is_embedding: bool
    bias: str | None
    magnitude: str | None
    """DoRA's length for each output's weights."""


class Adapter:
    """A LoRA adapter. Opening it downloads it, and refuses any setting or tensor that would not be applied."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.name = folder.name
        self.settings = folder.read_config(ADAPTER_CONFIG)
        self._check_settings()
        folder.fetch_weights([ADAPTER_WEIGHTS])
        with self.tensors() as tensors:
            self.shapes = {name: tensors.shape(name) for name in tensors.names}
        if not self.shapes:
            raise ModelError(f"{self.name}: {ADAPTER_WEIGHTS} holds no tensors; save the adapter again")

        self.saved: dict[str, str] = {}
        """Tensors that overwrite a parameter of the base model, and so any that is tied to it, by its name."""
        self.copies: dict[str, str] = {}
        """The same for `modules_to_save`, whose parameters are copies, and so are tied to nothing."""
        parts: dict[str, dict[str, str]] = {}
        for name in self.shapes:
            match = _TENSOR_NAME.fullmatch(name)
            if not match or (not match["part"] and ".lora_" in name):
                raise self._unsupported(f"holds the tensor {name!r:.150}")
            if match["part"]:
                parts.setdefault(match["module"], {})[match["part"]] = name
            else:
                is_copy = not match["wrapped"] and self._is_module_to_save(match["module"])
                (self.copies if is_copy else self.saved)[f"{match['module']}.{match['parameter']}"] = name
        self.updates = {module: self._update(module, names) for module, names in parts.items()}

    def tensors(self) -> Weights:
        return SafetensorsWeights(self.folder, {ADAPTER_WEIGHTS: None})

    def _check_settings(self) -> None:
        settings = self.settings
        for key in [*_SUPPORTED_VALUES, *settings.keys()]:
            value = settings.get(key)
            if key in _SUPPORTED_VALUES:
                supported = value in _SUPPORTED_VALUES[key]
            else:  # peft adds settings with each release, and they are null, false or empty until they are used
                supported = not value or bool(_KNOWN_SETTINGS.fullmatch(key))
            if not supported:
                raise self._unsupported(f"sets {key!r:.60} to {shown(value)}")

    def _is_module_to_save(self, module: str) -> bool:
        listed = self.settings.get("modules_to_save") or []
        if not isinstance(listed, list):
            raise self.settings.invalid("modules_to_save", "a list of module names")
        return any(f"{suffix}." in f"{module}." for suffix in listed)

    def _update(self, module: str, names: dict[str, str]) -> Update:
        is_embedding = "lora_embedding_A" in names
        factors = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
        expected = factors + ["lora_magnitude_vector"] * self.settings.flag("use_dora", default=False)
        if odd := (names.keys() - {"lora_B.bias"}) ^ set(expected):
            verb = "has a stray" if min(odd) in names else "lacks"
            raise self.folder.damaged(ADAPTER_WEIGHTS, f"{verb} {min(odd)} for {module!r:.150}")
        a, b = (names[factor] for factor in factors)
        section, key = self._setting_for(module, "rank_pattern", "r")
        rank = section.integer(key, default=8)
        if self.shapes[a][:-1] != (rank,) or self.shapes[b][1:] != (rank,):
            shapes = f"{self.shapes[a]} and {self.shapes[b]}"
            raise self.folder.damaged(ADAPTER_CONFIG, f"gives {module!r:.150} rank {rank}, but its shapes are {shapes}")
        section, key = self._setting_for(module, "alpha_pattern", "lora_alpha")
        divisor = math.sqrt(rank) if self.settings.flag("use_rslora", default=False) else rank
        scale = section.number(key, default=8) / divisor
        return Update(a, b, scale, is_embedding, names.get("lora_B.bias"), names.get("lora_magnitude_vector"))

    def _setting_for(self, module: str, patterns_key: str, default_key: str) -> tuple[Config, str]:
        """Where a module's rank or alpha is: under the first pattern that matches the end of its name, if any does."""
        patterns = self.settings.section(patterns_key)
        try:
            matching = [key for key in patterns.keys() if re.fullmatch(rf"(.*\.)?({key})", module)]  # noqa: SIM118
        except re.error:
            raise self.settings.invalid(patterns_key, "keyed by regular expressions") from None
        return (patterns, matching[0]) if matching else (self.settings, default_key)

    def _unsupported(self, feature: str) -> ModelError:
        return ModelError(f"{self.name} {feature}, which Foredraft does not support; {_MERGE_IT}")
