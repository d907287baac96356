"""Files that release 0.1.0 wrote still open whole. Its model had other weights, so its replies cannot be made again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import foredraft
from foredraft.backends.cpu import CpuBackend
from foredraft.bench.hardware import describe_hardware
from tests.release.record import BENCH, BULK, Workspace, leaves

RELEASED = Path(__file__).with_name("0.1.0")


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["replies.jsonl", "replies.jsonl.journal"])
def test_a_half_finished_bulk_run_resumes(workspace, name):
    shutil.copy(RELEASED / name, workspace.folder)
    assert "2 of 4 are done already" in workspace.run(BULK)
    released, replies = lines(RELEASED / "replies.jsonl"), lines(workspace.folder / "replies.jsonl")
    assert replies[:2] == released
    assert [reply["id"] for reply in replies] == ["q0", "q1", "q2", "q3"]
    assert all(reply.keys() >= released[0].keys() for reply in replies)


def digest(value):
    """As the release computed it, so that a change to today's code cannot hide itself."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def install_journal(workspace, turns):
    """The released journal's first turns. bench refuses another machine's, so its header is made to name this one."""
    header, costs, *finished = lines(RELEASED / "journal.jsonl")
    folder, hardware = workspace.snapshot.resolve(), describe_hardware(CpuBackend(1).runtime.instruction_set, 1)
    files = [(file.name, file.stat().st_size, file.stat().st_mtime) for file in sorted(folder.glob("*.safetensors"))]
    header["settings"] |= {
        "models": dict.fromkeys(header["settings"]["models"], digest([str(folder), files])),
        "hardware": [hardware.processor, hardware.instruction_set, 1],
        "release": foredraft.__version__,
    }
    header["fingerprint"] = digest(header["settings"])
    (output := workspace.folder / "bench").mkdir()
    (output / "journal.jsonl").write_text("".join(json.dumps(x) + "\n" for x in [header, costs, *finished[:turns]]))
    return output


def test_a_half_finished_bench_resumes(workspace):
    output = install_journal(workspace, turns=2)
    assert "2 of 4 prompts done" in workspace.run(BENCH)
    released, results = (json.loads((folder / "results.json").read_text()) for folder in (RELEASED, output))
    kept = {"turns": released["turns"][:2], "pass_costs": released["pass_costs"]}
    assert leaves(kept).items() <= leaves(results).items()
    assert [turn["case"] for turn in results["turns"]] == [0, 1, 2, 3]


def test_a_finished_bench_is_recognised_and_written_again_with_every_field_and_figure(workspace):
    output = install_journal(workspace, turns=4)
    shutil.copy(RELEASED / "results.json", output)
    workspace.run(BENCH)
    released, results = (leaves(json.loads((folder / "results.json").read_text())) for folder in (RELEASED, output))
    assert released.keys() <= results.keys() and results[".created"] != released[".created"]
    lasting = [path for path in released if not path.startswith((".created", ".foredraft", ".hardware"))]
    assert {path: results[path] for path in lasting} == pytest.approx({path: released[path] for path in lasting})
