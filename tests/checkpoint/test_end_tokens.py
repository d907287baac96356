"""Which tokens end a reply, where the configs, the tokenizer and the template do not agree."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft import LLM
from tests.native.models import edit_config
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted import BOS, EOS, TURN

PAD = 3


def template(closing):
    return "{% for message in messages %}{{ message.role }}: {{ message.content }}" + closing + "{% endfor %}"


def ends(llm):
    """The special tokens at which a reply stops."""
    replies = {token: llm.generate("Hi", logit_bias={token: 100}, max_tokens=2) for token in (BOS, EOS, TURN, PAD)}
    return {token for token, reply in replies.items() if reply.finish_reason == "stop"}


@pytest.mark.parametrize(
    ("listed", "chat_template", "expected"),
    [
        (PAD, template("{{ eos_token }}"), {PAD, EOS}),
        (-1, False, {EOS}),
        (9999, False, {EOS}),
        (PAD, template(" <|turn|>\n"), {PAD, EOS, TURN}),
        (EOS, template("<|turn|><|eos|>"), {EOS}),
        (EOS, template("<|turn|>\n<|bos|>"), {EOS, TURN}),
        (EOS, template("\nNext: <|turn|>"), {EOS}),
        (EOS, "<|turn|>", {EOS}),
        (EOS, "{{ raise_exception('no') }}", {EOS}),
        (EOS, "{% broken", {EOS}),
    ],
)
def test_the_configs_the_tokenizer_and_the_template_all_count(tmp_path, listed, chat_template, expected):
    edit_config(write_checkpoint(tmp_path, chat_template=chat_template), eos_token_id=listed)
    assert ends(LLM(tmp_path, draft="none", threads=1)) == expected


@pytest.mark.parametrize("route", ["native", "transformers", "loaded"])
def test_an_unlisted_end_token_obeys_min_tokens_grammars_and_ignore_eos(tmp_path, route):
    write_checkpoint(tmp_path, chat_template=template("<|turn|>"), generation_config={"eos_token_id": PAD})
    if route == "loaded":
        model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
        llm = LLM(model, tokenizer=tokenizer, draft="none", threads=1)
    else:
        llm = LLM(tmp_path, backend=route, draft="self" if route == "native" else "none", threads=1)
    for end in EOS, TURN:
        options = {"logit_bias": {end: 100}, "max_tokens": 6, "seed": 0}
        assert llm.generate("Hi", min_tokens=3, **options).token_ids[3:] == [end]
        assert llm.generate("Hi", regex="[0-9]{2,}", **options).token_ids[2:] == [end]
        assert llm.generate("Hi", ignore_eos=True, **options).token_ids == [end] * 6
