"""The peers that are Python libraries. Each runs in a script of workers/, under the peer's own interpreter."""

import json
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE

from benchmarks.peers.engine import Mode, Models, PeerError, Request, Run, Setting, peer_environment, require
from foredraft.checkpoint import open_checkpoint

OPENVINO_TARGET_FORMAT = "fp16"
OPENVINO_DRAFT_FORMAT = "int8"


def downloaded(model: str) -> Path:
    """The folder of the very files that Foredraft loads."""
    checkpoint = open_checkpoint(model)
    checkpoint.weights().close()
    return checkpoint.folder


class _Worker:
    """A process that answers one job a line, and waits on its input in between."""

    def __init__(self, python: Path, script: str, target: Path, draft: Path, threads: int) -> None:
        require(python, target, draft)
        self._script = Path(__file__).with_name("workers") / script
        self._command = [python.absolute(), self._script, target, draft, str(threads)]
        self._environment = peer_environment() | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(threads)}
        self._running = ExitStack()
        self._process: subprocess.Popen[str] | None = None

    def run(self, weights: str, setting: Setting, request: Request, warm_up: Request) -> Run:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        job = {"setting": setting, "warm_up": asdict(warm_up), "request": asdict(request)}
        print(json.dumps(job), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return Run(**json.loads(line))
        self._log.seek(0)
        log = "".join(self._log.readlines()[-10:])
        raise PeerError(f"{self._script.name} failed (exit status {process.wait()}). Its log ends:\n{log}")

    def close(self) -> None:
        self._process = None
        self._running.close()

    def _start(self) -> subprocess.Popen[str]:
        self._log = self._running.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._process = self._running.enter_context(
            subprocess.Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=self._log, text=True, env=self._environment)
        )
        self._running.callback(self._process.kill)
        return self._process


class Transformers(_Worker):
    name = "transformers"

    def __init__(self, python: Path, models: Models, threads: int) -> None:
        folders = downloaded(models.target), downloaded(models.draft)
        super().__init__(python, "run_transformers.py", *folders, threads)

    def choices(self, weights: str, mode: Mode, workload: str, *, greedy: bool) -> list[list[Setting]]:
        if weights != "original":
            return []
        dtypes = [{"dtype": "float32"}, {"dtype": "bfloat16"}]
        if mode != "speculative":
            return [dtypes]
        assistants: list[Setting] = [
            {"num_assistant_tokens": most, "assistant_confidence_threshold": least}
            for most, least in ((20, 0.4), (2, 0), (5, 0), (8, 0))
        ]
        lookups: list[Setting] = [{"prompt_lookup_num_tokens": count} for count in (20, 10)]
        return [dtypes, lookups + assistants[:1] if workload == "edit" else assistants + lookups[1:]]


class OpenVino(_Worker):
    name = "OpenVINO GenAI"

    def __init__(self, python: Path, models: Models, threads: int) -> None:
        target = models.openvino(models.target, OPENVINO_TARGET_FORMAT)
        draft = models.openvino(models.draft, OPENVINO_DRAFT_FORMAT)
        super().__init__(python, "run_openvino.py", target, draft, threads)

    def choices(self, weights: str, mode: Mode, workload: str, *, greedy: bool) -> list[list[Setting]]:
        if weights != "original" or not greedy:  # its draft sampling is reported not to be exact
            return []
        if mode != "speculative":
            return [[{"ATTENTION_BACKEND": "PA"}, {"ATTENTION_BACKEND": "SDPA"}]]
        drafts: list[Setting] = [{"num_assistant_tokens": count} for count in (4, 2, 7)]
        drafts.append({"assistant_confidence_threshold": 0.4})
        lookups: list[Setting] = [{"num_assistant_tokens": count, "max_ngram_size": 3} for count in (10, 20, 4)]
        return [lookups + drafts if workload == "edit" else drafts + lookups]
