"""What each head's own implementation drafts, and what llama.cpp's converter makes of it, on record.

`LLAMA_CPP=... python -m tests.heads.oracles` records them again, where `speculators` and `dflash` are installed too.
An oracle keeps nothing between rounds: it reads the whole text each time.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from tests.gguf.llama_cpp import convert
from tests.heads.cases import (
    DEPTH,
    LENGTHS,
    RECORDS,
    TARGETS,
    TEXT,
    VOCABULARY,
    WIDTH,
    random_tensors,
    write_head,
    write_target,
)
from tests.support.gguf_files import checkpoint_tensors, interleave

_LAYER = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 53, "num_attention_heads": 6}
_LAYER |= {"num_key_value_heads": 3, "head_dim": 14, "rope_theta": 500.0, "rms_norm_eps": 1e-5}
_MTP_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
CHANGES = {
    "same": lambda values: values,
    "plus one": lambda values: values + 1,
    "interleaved": lambda values: interleave(values, _LAYER["head_dim"]),
    "absolute": lambda values: values + np.arange(len(values)),
    "first halves": lambda values: values[:, : values.shape[1] // 2],
    "second halves": lambda values: values[:, values.shape[1] // 2 :],
    "squeezed": lambda values: values.squeeze(),
}


def _randomised(module, rename=lambda name: name, skipped=()):
    """Give the module random weights, and return their shapes under their published names."""
    state = {rename(name): tensor for name, tensor in module.state_dict().items() if not name.startswith(skipped)}
    shapes = {name: list(tensor.shape) for name, tensor in state.items()}
    for name, values in random_tensors(shapes).items():
        state[name].copy_(torch.from_numpy(values))
    module.eval()
    return shapes


def _mtp(target):
    from transformers.modeling_layers import MtpLayer

    model, index = target.model, target.config.layer_types.index("full_attention")
    layer = MtpLayer(target.config, type(model.layers[index]), type(model.norm), index)
    shapes = _randomised(layer, lambda name: ".".join(["mtp", _MTP_NAMES[name.split(".")[0]], *name.split(".")[1:]]))

    def draft(text):
        hidden, tokens = model(torch.tensor([text[:-1]])).last_hidden_state, text[1:]
        for _ in range(DEPTH):
            positions, embedded = torch.arange(len(tokens))[None], model.embed_tokens(torch.tensor([tokens]))
            mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
            rotary = model.rotary_emb(embedded, positions[None].expand(3, -1, -1))
            last = layer(embedded, hidden, rotary, mask, positions, None)[:, -1:]
            hidden, tokens = torch.cat([hidden, last], 1), [*tokens, int(target.lm_head(last).argmax())]
        return tokens[-DEPTH:]

    return {"model_type": "qwen3_5_mtp", "hidden_size": WIDTH}, shapes, draft


def _eagle3(target, family="llama", *, specforge=False, **options):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    layer = transformers.AutoConfig.for_model(family, **_LAYER, num_hidden_layers=1)
    layer._attn_implementation = "eager"
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=100, **options)
    head = Eagle3DraftModel(config)
    rename = (lambda name: name.replace("layers.0.", "midlayer.")) if specforge else str
    shapes = _randomised(head, rename, skipped=("embed_tokens", "verifier", "t2d"))
    head.embed_tokens.weight.copy_(target.model.embed_tokens.weight)

    def draft(text):
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        hidden = torch.cat([states[index] for index in config.eagle_aux_hidden_state_layer_ids or (2, 4, 5)], -1)
        hidden, tokens = torch.nn.functional.pad(hidden, (0, 0, 0, DEPTH)), []
        for depth in range(DEPTH):  # as in training, each of its steps reads the text one token further on
            ids = torch.tensor([[*text[1:], *tokens, *[0] * (DEPTH - depth)]])
            guess = head(hidden, ids, torch.zeros_like(ids), ttt_steps=DEPTH)[depth][0, len(text) - 2]
            tokens.append(int(guess + head.d2t[guess]))
        return tokens

    flat = layer.to_diff_dict() | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 100}
    return flat if specforge else json.loads(config.to_json_string()), shapes, draft


def _assistant(target):
    text = TARGETS["assistant"][1] | {"hidden_size": 40, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_attention_heads": 4}
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=WIDTH, architectures=["Gemma4AssistantForCausalLM"]
    )
    head = transformers.Gemma4AssistantForCausalLM(config)
    shapes = _randomised(head, skipped=("lm_head",))

    def draft(text):
        read = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        states, hidden, tokens = dict(read.shared_kv_states), read.last_hidden_state[:, -1:], text[-1:]
        kept = target.config.sliding_window - 1  # as the target's cache keeps
        states["sliding_attention"] = tuple(each[:, :, -kept:] for each in states["sliding_attention"])
        for _ in range(DEPTH):
            joined = torch.cat([target.model.embed_tokens(torch.tensor([tokens[-1:]])), hidden], -1)
            step = head(inputs_embeds=joined, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=states)
            hidden, tokens = step.last_hidden_state, [*tokens, int(step.logits.argmax())]
        return tokens[1:]

    return json.loads(config.to_json_string()), shapes, draft


def _dflash(target, **options):
    from dflash.model import DFlashDraftModel, extract_context_feature

    settings = {"num_hidden_layers": 2, "num_target_layers": 8, "block_size": 6, "architectures": ["DFlashDraftModel"]}
    config = transformers.Qwen3Config(**_LAYER, **settings, **options)
    head = DFlashDraftModel(config)
    shapes = _randomised(head)

    def draft(text):
        states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[text[-1], *[head.mask_token_id] * (head.block_size - 1)]])
        filled = head(
            target_hidden=extract_context_feature(states, head.target_layer_ids),
            noise_embedding=target.model.embed_tokens(block),
            position_ids=torch.arange(len(text) - 1 + head.block_size)[None],
        )
        return head.compute_logits(filled, target.lm_head)[0, 1 : 1 + DEPTH].argmax(-1).tolist()

    return json.loads(config.to_json_string()), shapes, draft


_SLIDING = {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_ORACLES = {
    "mtp": _mtp,
    "mtp with experts": _mtp,
    "eagle-3": lambda target: _eagle3(target, norm_before_residual=True, norm_before_fc=True),
    "eagle-3 of qwen3 layers": lambda target: _eagle3(
        target, "qwen3", fc_norm=True, norm_output=True, eagle_aux_hidden_state_layer_ids=[0, 3, 7, 8]
    ),
    "eagle-3 from specforge": lambda target: _eagle3(target, specforge=True),
    "assistant": _assistant,
    "dflash": lambda target: _dflash(target, dflash_config={"mask_token_id": 3, "target_layer_ids": [0, 2, 5]}),
    "dflash with a window": lambda target: _dflash(
        target, dflash_config={"mask_token_id": 3, "target_layer_ids": [1, 5]}, **_SLIDING
    ),
}
IN_TRANSFORMERS = ("mtp", "mtp with experts", "assistant")
_NOT_CONVERTED = ("eagle-3 of qwen3 layers",)


def ask(case, target_folder):
    target = transformers.AutoModelForCausalLM.from_pretrained(
        target_folder, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        config, shapes, draft = _ORACLES[case](target)
        return {"config": config, "shapes": shapes, "drafts": [draft(TEXT[:length]) for length in LENGTHS]}


def _conversion(folder, target, record):
    """The file's metadata, and each tensor's source and change, which are found by searching for its values."""
    tensors, options = random_tensors(record["shapes"]), ["--target-model-dir", str(target)]
    write_head(folder, record["config"], tensors)
    if "mtp.fc.weight" in tensors:  # the converter takes it from the target's checkpoint
        config = json.loads((target / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
        write_head(folder, config, checkpoint_tensors(target) | tensors)
        options = ["--mtp"]
    for file in target.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    convert([(folder, folder / "head.gguf", ["--outtype", "f32", *options])])
    reader, recipes = gguf.GGUFReader(folder / "head.gguf"), {}
    for stored in reader.tensors:
        for source, values in tensors.items():
            for change, apply in CHANGES.items():
                with suppress(ValueError, IndexError):
                    if np.array_equal(apply(values), stored.data):
                        recipes.setdefault(stored.name, [source, change])
    keys = [key for key in reader.fields if not key.startswith(("GGUF.", "general.", "tokenizer."))]
    return {
        "metadata": {key: reader.fields[key].contents() for key in ("general.architecture", *keys)},
        "recipes": recipes,
        "tables": {each.name: each.data.tolist() for each in reader.tensors if each.name.startswith("rope_")},
    }


def _record():
    lines = []
    for case in TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            record = ask(case, target := write_target(Path(scratch, "target"), case))
            if case not in _NOT_CONVERTED:
                record["gguf"] = _conversion(Path(scratch, "head"), target, record)
            lines.append(json.dumps([case, record]) + "\n")
    RECORDS.write_text("".join(lines))


if __name__ == "__main__":
    _record()
