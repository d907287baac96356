import pytest

from tests.server.protocols.clients import served, tokenizer_with_tags
from tests.server.servers import Parrot


@pytest.fixture(scope="package")
def tagged(tmp_path_factory):
    return tokenizer_with_tags(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="package")
def parrot(tagged):
    """A model that thinks and calls tools as its `reply` says, behind `parrot.server`."""
    model = Parrot(tagged)
    with served(model.llm, defaults={"temperature": 0}) as model.server:
        yield model
