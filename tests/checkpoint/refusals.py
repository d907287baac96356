import contextlib

import pytest

from foredraft.errors import ModelError


@contextlib.contextmanager
def refused(*phrases):
    """Expect a ModelError of one short line that holds every phrase and ends in a remedy."""
    with pytest.raises(ModelError) as caught:
        yield
    message = str(caught.value)
    assert message.isprintable() and len(message) < 400 and "; " in message
    for phrase in phrases:
        assert phrase in message


def _rename_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def _keep_only(*names):
    def damage(folder):
        for path in list(folder.iterdir()):
            path.unlink()
        for name in names:
            (folder / name).write_text("{}")

    return damage


def _write(name, text):
    return lambda folder: (folder / name).write_text(text)


def _quantise(method):
    return _write("config.json", f'{{"quantization_config": {{"quant_method": "{method}"}}}}')


UNUSABLE = [
    pytest.param(damage, phrase, id=phrase)
    for damage, phrase in [
        (_keep_only("mmproj-F16.gguf"), "no language model in GGUF"),
        (_keep_only("adapter_config.json", "adapter_model.safetensors"), "'peft_type' to None"),
        (_keep_only("README.md"), "no config.json"),
        (_rename_weights("pytorch_model.bin"), "only pickled"),
        (_rename_weights("pytorch_model-00001-of-00002.bin"), "convert them to safetensors"),
        (_quantise("awq"), "AWQ"),
        (_quantise("gptq"), "GPTQ"),
        (_quantise("fp8"), "FP8"),
        (_write("quantize_config.json", "{}"), "GPTQ format"),
        (_write("config.json", '{"quantization_config": {"load_in_4bit": true}}'), "already quantised"),
        (_write("config.json", '{"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}'), "MXFP4"),
        (_write("config.json", '{"quantization": {"bits": 4}}'), "MLX"),
        (_write("config.json", '{"transformers_weights": "tuned.safetensors"}'), "transformers_weights"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (_write("config.json", '{"model_type": '), "config.json is not valid JSON"),
        (_write("config.json", "[" * 100_000), "not valid JSON"),
        (_write("config.json", "[]"), "does not hold a JSON object"),
        (_write("generation_config.json", "{,}"), "generation_config.json is not valid JSON"),
    ]
]
"""Ways to spoil a checkpoint's folder, each with a phrase of the error that opening it gives."""
