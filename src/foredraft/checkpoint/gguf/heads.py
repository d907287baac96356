"""The configs and names of the draft heads that llama.cpp's converter writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from foredraft.checkpoint.gguf.architectures import gemma4
from foredraft.checkpoint.gguf.hybrids import SPARSE_DELTA
from foredraft.checkpoint.gguf.hyperparameters import Hyperparameters, Json, Translation
from foredraft.checkpoint.gguf.names import LLAMA_NAMES, QK_NORMS, Naming
from foredraft.checkpoint.heads import TOKEN_MAP

_TOKEN_MAP = {TOKEN_MAP: TOKEN_MAP}


class HeadHyperparameters(Hyperparameters):
    """A head may have no embeddings, and all of its layers are its own."""

    def vocab_size(self) -> int:
        if self.has_tensor("token_embd.weight"):
            return super().vocab_size()
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        return len(tokens) if isinstance(tokens, list) else 0

    def drafting_layers(self) -> range:
        return range(self.blocks(), self.blocks())

    def decoder_with_output(self, model_type: str) -> Json:
        own = {"draft_vocab_size": self.rows("output.weight")} if self.has_tensor("output.weight") else {}
        return self.decoder(model_type) | own | {"is_causal": self.get("attention.causal")}

    def mask_token(self) -> int:
        return self._metadata.integer("tokenizer.ggml.mask_token_id", minimum=0)


def holds_only_mtp(file: Hyperparameters) -> bool:
    if not file.get("nextn_predict_layers") or file.has_tensor("blk.0.attn_norm.weight"):
        return False
    return file.has_tensor(f"blk.{file.drafting_layers().start}.nextn.eh_proj.weight")


def mtp(file: Hyperparameters) -> Translation:
    return {"model_type": "qwen3_5_mtp", "hidden_size": file.integer("embedding_length")}, SPARSE_DELTA


def _eagle3(file: HeadHyperparameters) -> Translation:
    config = file.decoder_with_output("llama") | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_aux_hidden_state_layer_ids": file.get("target_layers"),
        "embed_requires_grad": True,  # the file does not say, so its own table is taken if it has one
        **{key: file.get(key) for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")},
    }
    names = LLAMA_NAMES | {"fc": "fc", "enc.output_norm": "input_norm", "blk.attn_norm_2": "hidden_norm"}
    return config, Naming(names, _TOKEN_MAP, interleaves=True)


def _dflash(file: HeadHyperparameters) -> Translation:
    layers, window = file.get("target_layers"), file.window()
    if isinstance(layers, list):  # the file numbers inputs, and the config outputs
        layers = [layer - 1 if type(layer) is int else layer for layer in layers]
    slides = file.by_layer("attention.sliding_window_pattern") if window else [False] * file.layers()
    config = file.decoder_with_output("qwen3") | {
        "sliding_window": window,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "dflash_config": {
            "target_layer_ids": layers,
            "mask_token_id": file.mask_token(),
            "input_embedding_scale": file.get("embedding_scale"),
            "output_multiplier": file.get("logit_scale"),
            "attention_value_scale": file.get("attention.value_scale"),
            **{key: file.get(key) for key in ("block_size", "final_logit_softcapping", "conv_kernel_size")},
        },
    }
    return config, Naming(LLAMA_NAMES | QK_NORMS | {"fc": "fc", "enc.output_norm": "hidden_norm"}, _TOKEN_MAP)


def _assistant(file: HeadHyperparameters) -> Translation:
    text, naming = gemma4(file)
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": file.integer("embedding_length_out")}
    projections = {f"nextn.{end}_projection": f"{end}_projection" for end in ("pre", "post")}
    return config | {"text_config": text}, Naming({**naming.modules, **projections}, naming.tensors)


HEADS: Mapping[str, Callable[[HeadHyperparameters], Translation]] = {
    "dflash": _dflash,
    "eagle3": _eagle3,
    "gemma4-assistant": _assistant,
}
