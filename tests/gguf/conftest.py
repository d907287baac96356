import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))
