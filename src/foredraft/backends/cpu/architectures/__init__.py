"""The model families, each a function from a config to a Plan."""

from collections.abc import Callable, Mapping

from foredraft.backends.cpu.architectures import gpt2, llama
from foredraft.backends.cpu.architectures.settings import unsupported
from foredraft.backends.cpu.plan import Plan
from foredraft.checkpoint import Config
from foredraft.errors import ModelError

FAMILIES: Mapping[str, Callable[[Config], Plan]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "gpt2": gpt2.gpt2,
}


def plan_for(config: Config) -> Plan:
    if config.model_type not in FAMILIES:
        raise unsupported(config, f"the {config.model_type!r} architecture", FAMILIES)
    classes = config.get("architectures")
    if isinstance(classes, list) and classes and not any(str(name).endswith(("CausalLM", "Model")) for name in classes):
        raise _no_language_model(config, f"the head of {classes[0]!r}", "a language-modelling head")
    if not config.flag("is_causal", default=True):
        raise _no_language_model(config, "attention to later tokens (is_causal is false)", "causal attention")
    return FAMILIES[config.model_type](config)


def _no_language_model(config: Config, feature: str, choice: str) -> ModelError:
    """Not Unsupported, as the other backend could do no better."""
    return ModelError(str(unsupported(config, feature, [choice])))
