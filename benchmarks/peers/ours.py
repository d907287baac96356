"""Foredraft as a contender. It runs in this process, whose threads sleep while a peer has its turn."""

from importlib.metadata import version

from benchmarks.peers.engine import Request, Run, Setting
from foredraft import LLM
from foredraft.bench.contenders import Contenders
from foredraft.bench.trials import Trial, run_trial
from foredraft.files.journal import fingerprint

NAME = "Foredraft"
DEFAULT: Setting = {}
PLAIN: Setting = {"draft": "none", "lookahead": 0}


class Foredraft:
    name = NAME

    def __init__(self, contenders: dict[str, Contenders]) -> None:
        """`contenders` holds the target in each weight format."""
        self._contenders = contenders
        self._llms: dict[str, LLM] = {}

    def run(self, weights: str, setting: Setting, request: Request, warm_up: Request) -> Run:
        key = fingerprint([weights, setting])
        if key not in self._llms:
            self._llms[key] = self._contenders[weights].session(**setting)
            _trial(self._llms[key], warm_up)
        trial = _trial(self._llms[key], request)
        return Run(
            version=version("foredraft"),
            token_ids=trial.token_ids,
            prompt_tokens=trial.prompt_tokens,
            first_token_seconds=trial.first_token_seconds,
            decode_seconds=trial.decode_seconds,
            decode_tokens=trial.decode_tokens,
        )


def _trial(llm: LLM, request: Request) -> Trial:
    return run_trial(
        llm,
        request.prompt,
        seed=request.seed,
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        stop=list(request.stop),
    )
