import pytest

from tests.heads.cases import TARGETS, write_target


@pytest.fixture(scope="session")
def target_of(tmp_path_factory):
    folders = {}

    def write(case):
        if (key := repr(TARGETS[case])) not in folders:
            folders[key] = write_target(tmp_path_factory.mktemp("target"), case)
        return folders[key]

    return write
