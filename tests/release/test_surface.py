"""Everything that was true of release 0.1.0's public surface still is. Additions pass; removals and changes fail."""

from pathlib import Path

import pytest

from tests.release.record import command_facts, library_facts, server_facts
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("release"))


def broken(name, facts):
    released = (Path(__file__).with_name("0.1.0") / f"{name}.txt").read_text().splitlines()
    assert released
    return sorted(set(released) - set(facts))


def test_the_library_keeps_its_exports_signatures_fields_options_and_errors(model):
    assert broken("library", library_facts(model)) == []


def test_the_commands_keep_their_flags_and_defaults():
    assert broken("commands", command_facts()) == []


def test_the_server_keeps_its_routes_fields_and_metrics(model):
    assert broken("server", server_facts(model)) == []
