"""Running a benchmark: the contenders take turns prompt by prompt, and each finished turn goes into the journal."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timezone
from pathlib import PurePath
from typing import Any, TypeAlias

import foredraft
from foredraft.bench import paper, quality
from foredraft.bench.config import BenchConfig
from foredraft.bench.contenders import Contenders
from foredraft.bench.folder import OutputFolder
from foredraft.bench.hardware import describe_hardware
from foredraft.bench.intervals import Estimate, mean_score, pass_rate
from foredraft.bench.passes import CostCurve, measure_costs
from foredraft.bench.results import FORMAT, Contender, Results, Row, Turn, summarise
from foredraft.bench.trials import Trial, in_turn, run_trial
from foredraft.bench.workloads import Case, Workload
from foredraft.chat.messages import normalise_messages
from foredraft.errors import RequestError
from foredraft.files.journal import Journal, fingerprint

log = logging.getLogger("foredraft")

OnProgress: TypeAlias = Callable[[int, int, str], object]
"""Called before each trial with how many are done, how many there are, and what comes next."""

PLAIN = Contender("plain", "none", 0)

_WARM_UP_TOKENS = 8


@contextmanager
def loaded(config: BenchConfig) -> Iterator[Run]:
    """Load the models and check the prompts against them. Nothing is written yet."""
    with closing(Contenders(config.model, **config.arguments)) as shared:
        yield Run(config, shared)


class Run:
    """A benchmark whose models are loaded and whose prompts are tokenised."""

    def __init__(self, config: BenchConfig, shared: Contenders) -> None:
        self._config = config
        self._contenders = _contenders_for(config, shared)
        self._sessions = {
            draft: shared.session(draft=draft) for draft in dict.fromkeys(c.draft for c in self._contenders)
        }
        self._models = shared.models
        self._hardware = describe_hardware(shared.instruction_set, shared.threads)
        self._chat = self._sessions[PLAIN.draft].has_chat_template and not config.raw
        if not self._chat and not config.raw:
            log.info("The model has no chat template, so it continues each prompt as it is (--raw).")
        self._workloads = {workload.name: workload for workload in config.workloads}
        self._prompts = {
            (workload.name, index): self._tokens(workload, case)
            for workload in config.workloads
            for index, case in enumerate(workload.cases)
        }

    def finish(self, folder: OutputFolder, on_progress: OnProgress) -> Results:
        """Measure the prompts that are not yet in the folder's journal, and return the results for all of them."""
        folder.create()
        with Journal(folder.journal, FORMAT, self._journal_settings()) as journal:
            costs, turns = _read_journal(journal)
            if turns:
                log.info("Resuming from %s, with %d of %d prompts done.", folder.path, len(turns), len(self._prompts))
            else:
                log.info("If this run is cut short, repeat it with --output %s to resume.", folder.path)
            if not costs:
                log.info("Timing single passes for the cost model.")
                costs = measure_costs(self._models)
                journal.append({"pass_costs": [dataclasses.asdict(curve) for curve in costs]})
            for turn in self._remaining_turns(turns, on_progress):
                journal.append({"turn": dataclasses.asdict(turn)})
                turns.append(turn)
            return self._results(costs, turns)

    def _journal_settings(self) -> dict[str, Any]:
        """The settings that a journal must match to be resumed, since measurements under others do not compare."""
        config = self._config
        return {
            # No key for a missing adapter, so that journals from before adapters still resume.
            **{name: value for name, value in config.arguments.items() if (name, value) != ("adapter", None)},
            "release": foredraft.__version__,
            "experiment": config.experiment,
            "models": {model.name: fingerprint(model.checkpoint.version()) for model in self._models},
            "hardware": [self._hardware.processor, self._hardware.instruction_set, self._hardware.threads],
            "sampling": {workload.name: workload.options for workload in config.workloads},
            "prompts": fingerprint(list(self._prompts.items())),
        }

    def _remaining_turns(self, done: Sequence[Turn], on_progress: OnProgress) -> Iterator[Turn]:
        finished = {(turn.workload, turn.case) for turn in done}
        left = [(number, key) for number, key in enumerate(self._prompts) if key not in finished]
        if left:
            self._warm_up()
        count, total = len(finished) * len(self._contenders), len(self._prompts) * len(self._contenders)
        for number, (name, index) in left:
            workload, prompt, trials = self._workloads[name], self._prompts[name, index], {}
            for contender in in_turn(self._contenders, number):
                on_progress(count, total, f"{name} {index + 1}/{len(workload.cases)}, {contender.name}")
                options = workload.options | {"seed": index, "lookahead": contender.lookahead}
                trials[contender.name] = run_trial(
                    self._sessions[contender.draft], prompt, self._models, warm=False, **options
                )
                count += 1
            yield Turn(name, index, trials)

    def _results(self, costs: list[CostCurve], turns: Sequence[Turn]) -> Results:
        by_prompt = {(turn.workload, turn.case): turn for turn in turns}
        turns = [by_prompt[key] for key in self._prompts]
        config = self._config
        rows: list[Row] = []
        for workload in config.workloads:
            rows += self._rows(workload, [turn for turn in turns if turn.workload == workload.name], costs)
        if config.experiment == "speedup" and len(config.workloads) > 1:
            rows += self._rows(None, turns, costs)
        return Results(
            foredraft=foredraft.__version__,
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            experiment=config.experiment,
            model=config.model,
            arguments=config.arguments,
            chat_template=self._chat,
            hardware=self._hardware,
            contenders=self._contenders,
            rows=rows,
            pass_costs=costs,
            workloads=config.workloads,
            turns=turns,
        )

    def _rows(self, workload: Workload | None, turns: Sequence[Turn], costs: Sequence[CostCurve]) -> Iterator[Row]:
        plain = [turn.trials[PLAIN.name] for turn in turns]
        for contender in self._contenders:
            trials = [turn.trials[contender.name] for turn in turns]
            name, score = (workload.name, self._quality(workload, contender, trials)) if workload else (None, None)
            yield summarise(name, contender.name, trials, plain, costs, score)

    def _quality(self, workload: Workload, contender: Contender, trials: Sequence[Trial]) -> Estimate | None:
        if self._config.experiment != "table1":
            return None
        replies = [trial.text for trial in trials]
        if workload.task != "humaneval":
            return mean_score(quality.rouge_2(workload.cases, replies))
        if not self._config.run_code:
            return None
        log.info("Running the tests of %d programs from %s decoding.", len(replies), contender.name)
        return pass_rate(quality.passes_tests(workload.cases, replies))

    def _tokens(self, workload: Workload, case: Case) -> list[int]:
        prompt = case.prompt
        tightest = min(self._sessions.values(), key=lambda session: session.max_context)
        try:
            if not self._chat and isinstance(prompt[0], dict):
                prompt = "\n\n".join(message["content"] for message in normalise_messages(prompt))
            tokens = tightest.tokenize(prompt)
            if len(tokens) + (reply := workload.options.get("min_tokens", 0)) > tightest.max_context:
                raise RequestError(
                    f"{len(tokens)} prompt tokens and {reply} more exceed the context of {tightest.max_context}; "
                    "shorten the prompt or lower --max-tokens"
                )
        except RequestError as error:
            raise type(error)(f"{workload.place_of(case)}: {error}") from None
        return tokens

    def _warm_up(self) -> None:
        """Generate a few untimed tokens. The prompt is one token, so no drafter sees text that will be measured."""
        prompt = next(iter(self._prompts.values()))[:1]
        for session in self._sessions.values():
            run_trial(session, prompt, max_tokens=_WARM_UP_TOKENS, seed=0, ignore_eos=True)


def _contenders_for(config: BenchConfig, shared: Contenders) -> list[Contender]:
    drafts = config.arguments["draft"]
    if config.experiment == "speedup":
        names = [PurePath(draft).name for draft in drafts]
        if len({PLAIN.name, "", *names}) < len(drafts) + 2:
            names = [f"draft {draft}" for draft in drafts]
        return [PLAIN, *(Contender(*pair, config.arguments["lookahead"]) for pair in zip(names, drafts, strict=True))]
    # `auto` would add lookup, and the paper has a draft model alone.
    if (draft := shared.sibling() if drafts == ["auto"] else drafts[0]) is None:
        raise RequestError(f"no draft model is known for {config.model}; name one with -d")
    if config.experiment == "table1":
        return [PLAIN, Contender("speculative", draft, paper.TABLE_LOOKAHEAD)]
    return [Contender(f"K = {k}", draft, k) if k else PLAIN for k in paper.FIGURE_LOOKAHEADS]


def _read_journal(journal: Journal) -> tuple[list[CostCurve], list[Turn]]:
    costs, turns = [], []
    for line, entry in enumerate(journal.entries, 2):
        try:
            if "pass_costs" in entry:
                costs = [CostCurve(**curve) for curve in entry["pass_costs"]]
            else:
                trials = {name: Trial(**trial) for name, trial in entry["turn"]["trials"].items()}
                turns.append(Turn(**entry["turn"] | {"trials": trials}))
        except (KeyError, TypeError, AttributeError):
            raise RequestError(f"line {line} of {journal.path} is damaged; delete that line to redo its work") from None
    return costs, turns
