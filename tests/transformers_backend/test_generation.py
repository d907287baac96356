"""Whole replies, against transformers' `generate` in float32."""

import copy
import logging

import pytest
import torch

from foredraft import LLM, GenerationError
from tests.support.checkpoints import write_checkpoint
from tests.transformers_backend.families import FAMILIES, WINDOW, generated

PROMPT = [10, 11, 12, 13, 40, 10, 11, 12, 41, 10, 11]
COUNT = 3 * WINDOW
GREEDY = {"temperature": 0, "max_tokens": COUNT, "ignore_eos": True}
ON_CPU = {"backend": "transformers", "device": "cpu"}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_generate(built, saved, family, caplog):
    expected = generated(built(family), PROMPT, COUNT)
    assert len(set(expected)) > WINDOW, "a model that repeats itself would hide a stale cache"
    with LLM(saved(family), draft=[built(family, noise=0.1), "lookup"], **ON_CPU) as llm:
        plain, automatic, fixed = (llm.generate(PROMPT, lookahead=k, **GREEDY) for k in (0, "auto", 3))
    assert plain.token_ids == automatic.token_ids == fixed.token_ids == expected
    if "decodes without drafts" in caplog.text:
        assert family == "mamba" and "one token a pass" in caplog.text and fixed.stats.drafted == 0
    else:
        assert 0 < fixed.stats.accepted < fixed.stats.drafted


@pytest.mark.hub
def test_greedy_chat_on_a_real_model_equals_generate():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Name three fruits."}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = generated(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt, COUNT)
    with LLM(name, draft=name, dtype="float32", lookahead=4, **ON_CPU) as llm:  # the draft is native, in int8
        result = llm.generate(messages, **GREEDY)
    assert result.token_ids == expected and result.stats.accepted > COUNT / 2


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_the_target_as_its_own_draft_is_always_right(built, tokenizer, family):
    with LLM(built(family), tokenizer=tokenizer, draft=built(family), lookahead=3) as llm:
        stats = llm.generate(PROMPT, **GREEDY).stats
    assert stats.accepted == stats.drafted > 0


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2", "mamba"])
def test_a_batch_and_a_reused_prefix_equal_cold_solo_runs(built, tokenizer, family):
    module, prompts = built(family), [PROMPT, [7], list(range(20, 80)), [*PROMPT[:9], 99]]
    with LLM(module, tokenizer=tokenizer, draft=built(family, noise=0.1), lookahead=2) as llm:
        results = llm.generate_batch(prompts, **GREEDY)
        longer = [*PROMPT, *results[0].token_ids, 5, 6]
        warm = llm.generate(longer, **GREEDY)
    assert [result.token_ids for result in results] == [generated(module, prompt, COUNT) for prompt in prompts]
    assert warm.token_ids == generated(module, longer, COUNT) and warm.stats.cached_tokens > len(PROMPT)


@pytest.mark.parametrize(
    ("target", "draft", "drafts_on"), [("llama", "gemma2", "transformers"), ("gemma2", "llama", "native")]
)
def test_target_and_draft_may_be_on_different_backends(built, saved, caplog, target, draft, drafts_on):
    caplog.set_level(logging.INFO, "foredraft")
    with LLM(saved(target), draft=saved(draft), lookahead=2, device="cpu") as llm:
        result = llm.generate(PROMPT, **GREEDY)
    assert f"The draft runs on the {drafts_on} backend" in caplog.text
    assert result.token_ids == generated(built(target), PROMPT, COUNT) and result.stats.drafted > 0


@pytest.mark.parametrize("verifier", ["coupled", "rejection", "block"])
@pytest.mark.parametrize("draft_weights", ["original", "int8"], ids=["draft beside it", "native draft"])
def test_logits_on_a_device_give_the_text_that_they_do_on_the_host(saved, device, monkeypatch, verifier, draft_weights):
    family = "gemma2" if draft_weights == "original" else "llama"
    arguments = {"draft": saved(family, noise=0.1), "draft_weights": draft_weights, "verifier": verifier}
    options = {"seed": 1, "max_tokens": 12, "min_tokens": 12, "logprobs": 2, "prompt_logprobs": 1, "lookahead": 3}
    variants = [{}, {"top_p": 0.8, "repetition_penalty": 1.3}, {"top_k": 5, "logit_bias": {7: 2}}, {"regex": "[a-z]+"}]
    with LLM(saved(family), backend="transformers", device=device, **arguments) as llm:
        found = [llm.generate(PROMPT, use_cache=False, **options | variant) for variant in variants]
        monkeypatch.setattr("foredraft.backends.transformers.model.ON_DEVICE", ())
        expected = [llm.generate(PROMPT, use_cache=False, **options | variant) for variant in variants]
    assert sum(result.stats.accepted for result in found) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        for a, b in zip(
            ours.logprobs + ours.prompt_logprobs[1:], theirs.logprobs + theirs.prompt_logprobs[1:], strict=True
        ):
            assert a.logprob == pytest.approx(b.logprob, abs=1e-4) and a.top == pytest.approx(b.top, abs=1e-4)


def test_a_draft_on_a_device_may_have_another_tokenizer(built, saved, device, tmp_path):
    draft = write_checkpoint(tmp_path, tokenizer="other", hidden_act="tanh")  # which the native backend lacks
    with LLM(saved("gemma2"), draft=draft, device=device, lookahead=2) as llm:
        result = llm.generate(PROMPT, **GREEDY)
    assert result.token_ids == generated(built("gemma2"), PROMPT, COUNT) and result.stats.drafted > 0


def test_a_compiled_draft_guesses_as_a_plain_one_does(saved, quick_compile, device):
    results = []
    for compile_draft in True, False:
        with LLM(saved("gemma2"), draft=saved("gemma2", noise=0.1), compile_draft=compile_draft, device=device) as llm:
            results.append(llm.generate(PROMPT, lookahead=3, **GREEDY))
    compiled, plain = results
    assert (compiled.token_ids, compiled.stats.accepted) == (plain.token_ids, plain.stats.accepted)
    assert len(set(quick_compile)) == 1
    assert len(quick_compile) >= compiled.stats.drafted > 0 or device == "cuda"


class Adapted(torch.nn.Module):
    """A low-rank update to one matrix, in a wrapper that passes everything on, as PEFT's does."""

    def __init__(self, model):
        super().__init__()
        self.base_model = model
        self.down, self.up = torch.nn.Linear(32, 2), torch.nn.Linear(2, 32)
        model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out + 9 * self.up(self.down(inputs[0])))

    def forward(self, *arguments, **keywords):
        return self.base_model(*arguments, **keywords)


def test_a_loaded_model_runs_as_it_is_and_is_left_as_it_was(built, tokenizer):
    torch.manual_seed(0)
    inner = copy.deepcopy(built("llama"))
    inner.generation_config.update(do_sample=True, top_k=7)
    wrapper = Adapted(inner).eval()

    def snapshot():
        parts = [
            (name, {key: id(value) for key, value in vars(part).items()}) for name, part in wrapper.named_modules()
        ]
        tensors = [(name, t.tolist(), t.requires_grad) for name, t in wrapper.state_dict(keep_vars=True).items()]
        return parts, tensors, inner.config.to_dict(), inner.generation_config.to_dict(), repr(tokenizer)

    expected, before = generated(inner, PROMPT, COUNT), snapshot()
    messages = [{"role": "user", "content": "hello"}]
    with LLM(wrapper, tokenizer=tokenizer, draft=built("llama"), lookahead=2) as llm:
        assert llm.generate(PROMPT, **GREEDY).token_ids == expected != generated(built("llama"), PROMPT, COUNT)
        assert (
            llm.tokenize(messages) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
        assert llm.sampling_defaults["top_k"] == 7
    assert snapshot() == before


def test_running_out_of_device_memory_fails_the_request_and_not_the_llm(built, tokenizer):
    def run_out(*_):
        raise torch.OutOfMemoryError

    module = built("llama")
    with LLM(module, tokenizer=tokenizer) as llm:
        with module.lm_head.register_forward_hook(run_out), pytest.raises(GenerationError, match="out of memory"):
            llm.generate(PROMPT, **GREEDY)
        assert llm.generate(PROMPT, **GREEDY).token_ids == generated(module, PROMPT, COUNT)


def test_a_prompt_is_read_in_one_pass_and_not_in_small_chunks(built, tokenizer):
    progress = []
    with LLM(built("llama"), tokenizer=tokenizer) as llm:
        list(llm.stream(list(range(100)), max_tokens=1, on_prefill=lambda done, total: progress.append(done)))
    assert progress == [100]


def test_the_command_takes_the_device_and_dtype(cli, saved):
    flags = ("-m", saved("gemma2"), "-d", saved("gemma2", noise=0.1), "--device", "cpu")
    outcome = cli("generate", "hello", *flags, "--dtype", "bfloat16", "--max-tokens", 4)
    assert outcome.status == 0
    assert "Running on the transformers backend (cpu, bfloat16)." in outcome.err.splitlines()
