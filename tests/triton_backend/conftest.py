"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

import importlib.util
from functools import cache

import pytest

from tests.families.cases import CASES
from tests.heads.conftest import target_of  # noqa: F401
from tests.support.checkpoints import write_checkpoint

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return cache(lambda case: write_checkpoint(tmp_path_factory.mktemp("model"), CASES[case][0], **CASES[case][1]))
