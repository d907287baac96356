"""Against the real templates that llama.cpp collects. These run if LLAMA_CPP names its source tree."""

import pytest

from tests.calls.round_trip import CALLS, TOOLS, assert_results_go_back, assert_round_trip
from tests.calls.support import QUESTION, Template, read, turn
from tests.gguf.llama_cpp import SOURCE

pytestmark = pytest.mark.skipif(SOURCE is None, reason="LLAMA_CPP does not name llama.cpp's source tree")

PATHS = sorted(SOURCE.glob("models/templates/*.jinja")) if SOURCE else []
UNUSABLE = {
    "Kimi-K2-Instruct": "it changes a list, which Jinja's sandbox forbids, in transformers too",
    "Kimi-K2-Thinking": "it changes a list, which Jinja's sandbox forbids, in transformers too",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "it writes calls only where content is null, and ours is always text",
    "fireworks-ai-llama-3-firefunction-v2": "it needs variables of its own for any chat",
}
UNWRITTEN = {
    "Kimi-K2-Instruct": "<|tool_calls_section_begin|>",
    "Kimi-K2-Thinking": "<|tool_calls_section_begin|>",
    "LFM2-8B-A1B": "<|tool_call_start|>[",
    "LFM2.5-Instruct": "<|tool_call_start|>[",
    "ibm-granite-granite-3.3-2B-Instruct": "<|tool_call|>[",
    "HuggingFaceTB-SmolLM3-3B": "<tool_call>",
    "microsoft-Phi-3.5-mini-instruct": "<tool_call>",
}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_template_that_writes_calls_round_trips(path):
    source = path.read_text(encoding="utf-8")
    template = Template(source)
    assert template.format.template.writes_calls == ("tool_calls" in source and path.stem not in UNUSABLE)
    if template.format.template.writes_calls:
        assert_round_trip(template)
        assert_results_go_back(template)


@pytest.mark.parametrize(("name", "opening"), UNWRITTEN.items())
def test_calls_are_written_for_a_template_that_cannot(name, opening):
    template = Template((SOURCE / f"models/templates/{name}.jinja").read_text(encoding="utf-8"))
    turn_text = template.text([QUESTION, turn(CALLS)], TOOLS, False).rpartition(QUESTION["content"])[2]
    assert read(template.format, TOOLS, turn_text[turn_text.index(opening) :])[1] == CALLS
    assert_results_go_back(template)
