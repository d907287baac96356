"""Tensors that a model does not use get one notice, on either backend."""

import numpy as np
import pytest

from foredraft import LLM
from tests.checkpoint.refusals import refused
from tests.checkpoint.test_weights import FIRST, edit_index
from tests.native.models import edit_config, load, read_tensors, score, write_tensors
from tests.native.oracle import TOKENS, assert_close, oracle_logits
from tests.support.checkpoints import write_checkpoint

INV_FREQ = "model.layers.0.self_attn.rotary_emb.inv_freq"
both_backends = pytest.mark.parametrize("backend", ["native", "transformers"])


def notices(folder, backend, caplog):
    with LLM(folder, backend=backend, draft="self" if backend == "native" else "none", threads=1):
        return [record.getMessage() for record in caplog.records if record.name == "foredraft" and record.levelno > 20]


@both_backends
@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("gpt2", ["multiple_choice_head.summary.bias", "multiple_choice_head.summary.weight"]),
        ("llama", ["model.layers.0.self_attn.q_proj.bias"]),
        ("llama", ["model.layers.2.enorm.weight", "model.layers.2.input_layernorm.weight", "v_head.weight"]),
    ],
)
def test_extra_tensors(tmp_path, caplog, backend, family, extra):
    write_tensors(tmp_path, read_tensors(write_checkpoint(tmp_path, family)) | dict.fromkeys(extra, np.ones(64)))
    [notice] = notices(tmp_path, backend, caplog)
    assert extra[0] in notice and (f"{len(extra) - 1} more" in notice) == (len(extra) > 1)
    assert_close(score(load(tmp_path), TOKENS), oracle_logits(tmp_path, TOKENS))


@both_backends
def test_an_index_that_lists_a_buffer_which_was_never_saved(tmp_path, caplog, backend):
    edit_index(write_checkpoint(tmp_path, shards=2), lambda index: index.update({INV_FREQ: FIRST}))
    [notice] = notices(tmp_path, backend, caplog)
    assert INV_FREQ in notice
    assert_close(score(load(tmp_path), TOKENS), oracle_logits(tmp_path, TOKENS))


@both_backends
def test_the_buffers_that_older_checkpoints_all_hold_get_no_notice(tmp_path, caplog, backend):
    write_tensors(tmp_path, read_tensors(write_checkpoint(tmp_path)) | {INV_FREQ: np.ones(8)})
    assert notices(tmp_path, backend, caplog) == []


@both_backends
def test_a_whole_layer_more_is_refused(tmp_path, backend):
    with refused("'model.layers.1', a layer that config.json does not have"):
        LLM(edit_config(write_checkpoint(tmp_path), num_hidden_layers=1), backend=backend, draft="none")
