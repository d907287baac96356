import copy
import json
from datetime import datetime
from types import MappingProxyType

import pytest

from foredraft.errors import ModelError, RequestError
from foredraft.text.dialect import Dialect, PromptOptions
from foredraft.text.prompts import prompt_ids
from tests.text.builders import BOS, load, reference, write

HELLO = [{"role": "user", "content": "hello"}]
MESSAGES = [
    {"role": "system", "content": "Be <brief> & 'kind'."},
    {"role": "user", "content": " café {{ 1 }}\n", "name": None},
    {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [{"name": "f", "arguments": {"z": "é"}}]},
    {"role": "tool", "content": "3"},
]
TOOLS = [{"name": "f", "description": "<é>", "arguments": {"z": 1, "a": None}}]
SIMPLE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
TEMPLATES = {
    "whitespace": "{% for m in messages %}\n  {% if m.content %}\n {{ m.content | trim }}\n"
    "\t{% endif %}\n{% endfor %}\n\n",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
    "{% if loop.index == 3 %}{% break %}{% endif %}{% endfor %}",
    "tojson": "{{ messages[0] | tojson }}{{ tools | tojson(indent=2) }}{{ tools | tojson(sort_keys=true) }}"
    "{{ messages[2].tool_calls | tojson(ensure_ascii=true, separators=(',', ':')) }}",
    "generation": "{% set x = 1 %}{% for m in messages %}\n{% generation %}\n{% set x = 2 %}{{ m.content }}\n"
    "  {%- endgeneration %}\n{{ x }}{% endfor %}",
    "variables": "{{ bos_token }} {{ eos_token }} {{ image_token }} {{ pad_token is defined }} {{ documents }} "
    "{{ tools is none }} {{ enable_thinking is defined and enable_thinking }} {{ add_generation_prompt }}",
    "fields": "{{ 'name' in messages[1] }} {{ messages[2].reasoning_content }} {{ messages[2].thinking }}",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}{% endfor %}"
    "{{ ns.n }} {{ dict(a=1) }}",
}


def chat_ids(tokenizer, messages):
    return prompt_ids(messages, PromptOptions(), Dialect(tokenizer), tokenizer.vocab_size, 10_000)


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_rendering_equals_transformers(tmp_path, template):
    folder = write(tmp_path, chat_template=template, image_token="<unk>")
    ours, theirs = load(folder), reference(folder)
    for kwargs in (
        {},
        {"tools": TOOLS, "documents": [{"title": "t", "text": "x"}]},
        {"add_generation_prompt": False, "enable_thinking": True, "bos_token": "B"},
    ):
        expected = theirs.apply_chat_template(MESSAGES, tokenize=False, **{"add_generation_prompt": True, **kwargs})
        assert ours.render_chat(MESSAGES, kwargs) == expected


def test_a_checkpoints_own_template_or_its_absence(tokenizer, reference):
    assert tokenizer.has_chat_template == (reference.chat_template is not None)
    if not tokenizer.has_chat_template:
        with pytest.raises(RequestError, match="tiny has no chat template"):
            tokenizer.render_chat(HELLO)
        return
    for messages in (HELLO, MESSAGES):
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert chat_ids(tokenizer, messages) == expected


def test_strftime_now(tmp_path):
    before = datetime.now().year
    year = load(write(tmp_path, chat_template="{{ strftime_now('%Y') }}")).render_chat(HELLO)
    assert before <= int(year) <= datetime.now().year


def test_one_bos(tmp_path):
    tokenizer = load(write(tmp_path, chat_template=SIMPLE))
    assert tokenizer.encode(tokenizer.render_chat(HELLO)).count(BOS) == 2
    assert chat_ids(tokenizer, HELLO).count(BOS) == 1


def test_where_the_template_comes_from(tmp_path):
    (write(tmp_path) / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert load(tmp_path).render_chat(HELLO) == "json"
    write(tmp_path, chat_template="config")
    assert load(tmp_path).render_chat(HELLO) == reference(tmp_path).chat_template == "config"
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert load(tmp_path).render_chat(HELLO) == reference(tmp_path).chat_template == "jinja"


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tmp_path, in_files):
    write(tmp_path, chat_template=[{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}])
    if in_files:
        reference(tmp_path).save_pretrained(tmp_path)
        assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    tokenizer = load(tmp_path)
    assert (tokenizer.render_chat(HELLO), tokenizer.render_chat(HELLO, {"tools": TOOLS})) == ("D", "T")


def test_the_shapes_that_clients_send(tmp_path):
    messages = [
        {"role": "developer", "content": "rules"},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None},
    ]
    original = copy.deepcopy(messages)
    tokenizer = load(write(tmp_path, chat_template=SIMPLE))
    assert tokenizer.render_chat(messages) == "<s>system:rules;user:a\nb;assistant:;"
    assert tokenizer.render_chat(tuple(map(MappingProxyType, messages))) == tokenizer.render_chat(messages)
    assert messages == original


def test_a_template_that_knows_the_developer_role_gets_it(tmp_path):
    tokenizer = load(write(tmp_path, chat_template="{{ messages[0].role == 'developer' }}"))
    assert tokenizer.render_chat([{"role": "developer", "content": "x"}]) == "True"


@pytest.mark.parametrize(
    ("messages", "kwargs", "expected"),
    [
        ([], None, "non-empty list"),
        ("hello", None, "non-empty list"),
        ([*HELLO, "hello"], None, r"messages\[1\] must be a mapping"),
        ([{"content": "x"}], None, "needs a role"),
        ([{"role": "user"}], None, "needs content"),
        ([{"role": "user", "content": 3}], None, "needs content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, "not text"),
        ([{"role": "user", "content": "\udc80"}], None, "surrogate"),
        ([{**HELLO[0], "extra": object()}], None, "JSON data"),
        (HELLO, ["a"], "must map names"),
        (HELLO, {1: 2}, "must map names"),
        (HELLO, {"messages": []}, "cannot set messages"),
        (HELLO, {"tools": "f"}, "tools must be a list"),
    ],
)
def test_bad_requests(tmp_path, messages, kwargs, expected):
    with pytest.raises(RequestError, match=expected):
        tokenizer = load(write(tmp_path, chat_template=SIMPLE))
        tokenizer.encode(tokenizer.render_chat(messages, kwargs))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate$"),
        ("{{ 1 + messages[0].content }}", "unsupported operand"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_raises(tmp_path, template, expected):
    with pytest.raises(RequestError, match=expected):
        load(write(tmp_path, chat_template=template)).render_chat(HELLO)


def test_a_broken_template_stops_only_chat(tmp_path):
    tokenizer = load(write(tmp_path, chat_template="{% for %}"))
    assert tokenizer.decode(tokenizer.encode("the cat")) == "the cat"
    with pytest.raises(ModelError, match="chat template of tiny is not valid"):
        tokenizer.render_chat(HELLO)
