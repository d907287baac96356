"""The model families, each a function from a config to a Graph."""

import dataclasses
import re
from collections.abc import Callable, Mapping

from foredraft.checkpoint import Config
from foredraft.models.families import (
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from foredraft.models.graph import Graph
from foredraft.models.settings import Unsupported, not_a_language_model

FAMILIES: Mapping[str, Callable[[Config], Graph]] = {
    "gemma3_text": gemma3.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite3,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite4,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "ministral": mistral.ministral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "smollm3": smollm3.smollm3,
}

_TEXT_MODELS: Mapping[str, Mapping[str, object]] = {
    "gemma3": {"model_type": "gemma3_text", "final_logit_softcapping": None},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    "mistral3": {},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
}
"""The multimodal families, each with what it overrides in its `text_config`."""
_TEXT_PREFIXES = ("", "model.language_model.", "language_model.model.", "language_model.")
_OTHER_MODALITIES = r"^(?!(model\.)?language_model\.|lm_head\.)"
_OTHER_HEADS = re.compile(r"Classification|QuestionAnswering")
_MISTRALS = ("mistral", "ministral", "ministral3")


def text_config(config: Config) -> Config:
    """The language model's settings. A multimodal checkpoint keeps them beside those of its other parts."""
    if config.model_type == "mistral" and config.has("layer_types"):  # AutoConfig's rule, for the top level only
        return config.overridden({"model_type": "ministral"})
    if config.model_type not in _TEXT_MODELS:
        return config
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", default=True)}
    text = config.section("text_config").with_defaults({"model_type": "mistral"})
    if config.model_type.startswith("qwen"):  # either config may say so, and by default neither does
        tied = {"tie_word_embeddings": any(c.flag("tie_word_embeddings", default=False) for c in (config, text))}
    return text.overridden({**_TEXT_MODELS[config.model_type], **tied})


def graph_for(config: Config) -> Graph:
    """The graph of a checkpoint's language model. Unsupported means that another backend may still run it."""
    text = text_config(config)
    if text.model_type not in FAMILIES:
        raise Unsupported(config, f"the {text.model_type!r} architecture", FAMILIES)
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and all(_OTHER_HEADS.search(str(name)) for name in classes):
        raise not_a_language_model(config, f"the head of {classes[0]!r}", "a language-modelling head")
    if not text.flag("is_causal", default=not text.has("is_causal")):
        raise not_a_language_model(config, "attention to later tokens (is_causal is false)", "causal attention")
    if text.get("use_bidirectional_attention") in (True, "all"):
        raise not_a_language_model(config, "use_bidirectional_attention", "causal attention")
    by_layer = text.section("per_layer_config")
    if not text.model_type.startswith("gemma4") and any(map(by_layer.get, by_layer.keys())):
        raise Unsupported(config, "per_layer_config in this family", ["the same settings in every layer"])
    if config.model_type not in _TEXT_MODELS:
        return FAMILIES[text.model_type](text)
    # Mistral 3's head would leave out what another family's does, and its default language model is its own.
    if config.model_type == "mistral3" and not (config.get("text_config") and text.model_type in _MISTRALS):
        raise Unsupported(config, "this text_config in Mistral 3", [f"one of {' or '.join(_MISTRALS)}"])
    graph = FAMILIES[text.model_type](text)
    unused = f"{graph.naming.unused}|{_OTHER_MODALITIES}"
    return dataclasses.replace(graph, naming=dataclasses.replace(graph.naming, prefixes=_TEXT_PREFIXES, unused=unused))
