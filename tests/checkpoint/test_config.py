import json

import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

from foredraft.checkpoint import Config, open_checkpoint
from tests.checkpoint.refusals import refused
from tests.native.models import edit_config
from tests.support.checkpoints import write_checkpoint


def config(**values):
    return Config(values, "owner/model")


def test_the_first_spelling_that_is_not_null_wins():
    assert config(old=None, new=8, newer=9).integer("absent", "old", "new", "newer") == 8


def test_false_zero_and_empty_are_values_rather_than_gaps():
    values = config(flag=False, count=0, text="")
    assert values.flag("flag", default=True) is False
    assert values.integer("count", default=5, minimum=0) == 0
    assert values.number("count", default=5.0) == 0.0
    assert values.text("text", default="x") == ""


def test_null_gives_the_default_but_is_still_present():
    values = config(window=None)
    assert values.integer("window", default=None) is None
    assert values.has("window") and not values.has("other")
    assert values.keys() == ["window"]


def test_an_integer_serves_as_a_number():
    assert repr(config(theta=10000).number("theta")) == "10000.0"


def test_a_missing_key_is_named_in_every_spelling():
    with refused("owner/model", "hidden_size or n_embd"):
        config().integer("hidden_size", "n_embd")


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        *[("integer", value) for value in (True, 2.0, "2", 0, [1] * 1000)],
        *[("number", value) for value in (False, "1", float("nan"), float("-inf"), 10**400)],
        ("flag", 1),
        ("flag", "true\n"),
        ("text", 3),
    ],
)
def test_a_wrong_value_is_refused_even_with_a_default(getter, value):
    with refused("owner/model", "size in config.json"):
        getattr(config(size=value), getter)("size", default=None)


def test_sections_nest_and_name_their_path():
    values = config(rope_scaling={"factor": "8", "type": "llama3"}, odd=3)
    rope = values.section("rope_parameters", "rope_scaling")
    assert rope.text("rope_type", "type") == "llama3"
    assert values.section("absent").keys() == []
    with refused("rope_scaling.factor"):
        rope.number("factor")
    with refused("odd", "an object"):
        values.section("odd")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (None, {}),
        ({"do_sample": True, "temperature": None, "max_length": 20}, {}),
        ({"temperature": 0.6, "top_k": 20, "top_p": 1}, {"temperature": 0.6, "top_k": 20, "top_p": 1.0}),
        ({"min_p": 0, "repetition_penalty": 1.1, "top_k": -1}, {"min_p": 0.0, "repetition_penalty": 1.1, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.0}),
    ],
)
def test_sampling_defaults_hold_only_what_the_checkpoint_sets(tmp_path, settings, expected):
    assert (
        open_checkpoint(write_checkpoint(tmp_path, generation_config=settings)).generation.sampling_defaults == expected
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("temperature", -1), ("top_k", 1.5), ("top_k", -2), ("top_p", 0), ("top_p", 1.1), ("min_p", 2)],
        *[("repetition_penalty", 0), ("do_sample", "no"), ("eos_token_id", [1, "2"]), ("eos_token_id", True)],
    ],
)
def test_bad_generation_settings_are_refused(tmp_path, key, value):
    with refused(f"{key} in generation_config.json"):
        open_checkpoint(write_checkpoint(tmp_path, generation_config={key: value}))


@pytest.mark.parametrize("generation", [None, {}, {"do_sample": True, "top_k": 9}])
def test_sampling_defaults_in_config_json_count_as_in_transformers(tmp_path, generation):
    older = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": None, "repetition_penalty": 1.2}
    edit_config(write_checkpoint(tmp_path, generation_config=generation), **older, no_repeat_ngram_size=3)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.to_diff_dict()
    ours = open_checkpoint(tmp_path).generation
    assert ours.sampling_defaults == {key: theirs[key] for key in older.keys() - {"do_sample"} if key in theirs}
    assert bool(ours.ignored) == ("no_repeat_ngram_size" in theirs) == (generation is None)


def test_sampling_defaults_under_text_config_come_last(tmp_path):
    settings = {"top_k": 7, "top_p": None, "text_config": {"do_sample": True, "top_k": 9, "top_p": 0.5}}
    theirs = GenerationConfig.from_model_config(dict(settings))
    ours = open_checkpoint(edit_config(write_checkpoint(tmp_path), **settings)).generation.sampling_defaults
    assert ours == {"top_k": theirs.top_k, "top_p": theirs.top_p} == {"top_k": 7, "top_p": 0.5}


def test_bad_sampling_defaults_in_config_json_are_only_named(tmp_path):
    generation = open_checkpoint(edit_config(write_checkpoint(tmp_path), top_p=0)).generation
    assert (generation.sampling_defaults, generation.ignored) == ({}, ["invalid sampling defaults in config.json"])


@pytest.mark.parametrize(
    ("generation", "model", "expected"),
    [
        *[([3, 4], 5, {3, 4}), (0, 5, {0}), (None, [5, 6], {5, 6}), ([], 5, {5}), (None, None, set())],
        *[(-1, 5, {5}), ([-1, 4], 5, {4}), (None, -1, set())],
    ],
)
def test_eos_ids_come_from_the_generation_config_first(tmp_path, generation, model, expected):
    write_checkpoint(tmp_path, generation_config={"eos_token_id": generation}, eos_token_id=model)
    assert open_checkpoint(tmp_path).generation.eos_token_ids == expected


@pytest.mark.parametrize("outer", [None, 7])
def test_a_multimodal_checkpoints_eos_ids_are_those_that_transformers_finds(tmp_path, outer):
    settings = {"eos_token_id": outer, "text_config": {"eos_token_id": 9}}
    expected = GenerationConfig.from_model_config(dict(settings)).eos_token_id
    write_checkpoint(tmp_path, generation_config={})
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert open_checkpoint(tmp_path).generation.eos_token_ids == {expected}
