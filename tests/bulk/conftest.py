import pytest

from tests.bulk.jobs import Job
from tests.cli.conftest import cli, draft, llm, model

__all__ = ["cli", "draft", "llm", "model"]


@pytest.fixture
def job(tmp_path, cli, model):
    return Job(tmp_path, cli, model)
