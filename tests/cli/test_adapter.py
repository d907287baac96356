"""`adapter` and `--adapter`, against a checkpoint into which peft merged the same LoRA."""

import json
import shutil

import peft
import pytest
import transformers

from foredraft import LLM, RequestError
from tests.checkpoint.test_adapters import load_base, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

GREEDY = ["--threads", 1, "--temperature", 0, "--max-tokens", 12]


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return write_adapter(model, tmp_path_factory.mktemp("adapter"), lora_alpha=64)


@pytest.fixture(scope="module")
def merged(model, adapter, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("merged") / "model")
    peft.PeftModel.from_pretrained(load_base(model), adapter).merge_and_unload().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("draft", ["none", "self"])
def test_the_library_generates_what_the_merged_model_does(model, adapter, merged, draft):
    def tokens(name, **arguments):
        with LLM(name, draft=draft, lookahead=3, dtype="float32", threads=1, **arguments) as llm:
            return llm.generate("Hello", temperature=0, max_tokens=12).token_ids

    assert tokens(model, adapter=adapter) == tokens(adapter) == tokens(merged) != tokens(model)


def test_the_flag_does_the_same(cli, model, adapter, merged):
    def tokens(*flags):
        return json.loads(cli("generate", "Hello", "--json", "--dtype", "float32", *GREEDY, *flags).out)["token_ids"]

    assert tokens("-m", model, "--adapter", adapter) == tokens("-m", merged) != tokens("-m", model)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"], ["check"], ["bench"], ["serve", "--port", 0]])
def test_every_command_opens_the_adapter(cli, model, command):
    status, _, err = cli(*command, "-m", model, "--adapter", "./absent")
    assert status == 1 and "./absent: no such folder" in err


@pytest.mark.parametrize("value", ["", 3, ["one", "two"]])
def test_an_adapter_is_one_name(model, value):
    with pytest.raises(RequestError, match="it must be the Hub id or folder of one PEFT LoRA"):
        LLM(model, adapter=value)


def test_a_loaded_model_takes_no_adapter(model, adapter):
    with pytest.raises(RequestError, match="give the model's Hub id or folder"):
        LLM(load_base(model), tokenizer=transformers.AutoTokenizer.from_pretrained(model), adapter=adapter)


@pytest.mark.parametrize(
    ("command", "resumed"), [(["generate", "--input"], "1 of 1 are done"), (["bench"], "1 of 1 prompts done")]
)
def test_a_run_resumes_only_with_the_same_adapter(cli, model, adapter, tmp_path, command, resumed):
    own = shutil.copytree(adapter, tmp_path / "own")
    (prompts := tmp_path / "prompts.jsonl").write_text('"Hello"\n')

    def run(*flags):
        return cli(*command, prompts, "--output", tmp_path / "out", "-m", model, *GREEDY, *flags)

    assert run("--adapter", own).status == 0
    assert resumed in run("--adapter", own).err
    refusals = [run(), run("--adapter", adapter)]
    write_adapter(model, own, r=2)
    for status, _, err in [*refusals, run("--adapter", own)]:
        assert status == 1 and "settings" in err
