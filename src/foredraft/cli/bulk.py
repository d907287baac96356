"""`foredraft generate --input FILE --output FILE`."""

import functools
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from foredraft.bulk import Item, Ledger, items_of, run_batch
from foredraft.cli.conversation import Conversation
from foredraft.cli.flags import ModelFlags, PromptFlags, SamplingFlags, with_fallback_temperature
from foredraft.cli.inputs import STDIN, argument_text, note_unread_stdin, read_stdin_bytes
from foredraft.cli.meter import Meter
from foredraft.cli.process import interruptible
from foredraft.cli.report import json_line
from foredraft.cli.terminal import note, report_error
from foredraft.errors import ForedraftError, RequestError
from foredraft.files.decoding import read_bytes
from foredraft.files.journal import fingerprint
from foredraft.files.records import MAX_BYTES, PROMPT_FIELDS, is_chat, parse_records, plain_records
from foredraft.results import Result

if TYPE_CHECKING:
    from foredraft.engine.session import Session
    from foredraft.text.prompts import Prompt

DEFAULT_BATCH_SIZE = 16

_MOST_ERRORS_SHOWN = 100
_FLAGS_THAT_CHANGE_RESULTS = ("revision", "weights", "backend", "device", "dtype", "max_context", "verifier")
_option = functools.partial(typer.Option, rich_help_panel="Many prompts")


@dataclass(frozen=True)
class BulkFlags:
    input_file: Annotated[
        Path | None,
        _option("--input", metavar="PATH", help="Prompts: JSON, JSON Lines, CSV, TSV, a batch file, or one a line."),
    ] = None
    output_file: Annotated[
        Path | None, _option("--output", metavar="PATH", help="The results, as JSON Lines. Run again to resume.")
    ] = None
    batch_size: Annotated[
        int | None,
        _option(metavar="N", min=1, max=32, help="Prompts that run at once.", show_default=str(DEFAULT_BATCH_SIZE)),
    ] = None
    prompt_field: Annotated[
        str | None, _option(metavar="NAME", help="The field or column that holds each prompt.", show_default="prompt")
    ] = None
    continue_final_message: Annotated[
        bool, _option("--continue-final-message", help="Continue each chat's last message, which is the assistant's.")
    ] = False


def generate_file(flags: BulkFlags, model: ModelFlags, sampling: SamplingFlags, prompting: PromptFlags) -> None:
    """Answer every prompt of the input file. The model is loaded last, and only if there is work left for it."""
    source, output = _paths(flags)
    system, keywords = prompting.system_text(), prompting.keywords() | sampling.keywords()
    if flags.continue_final_message:
        keywords["continue_final_message"] = True
    settings = _settings(model, keywords) | {"system": system, "raw": prompting.raw}
    fields = PROMPT_FIELDS if flags.prompt_field is None else (argument_text(flags.prompt_field, "--prompt-field"),)
    items, ledger = _open_run(source, fields, output, settings)

    with closing(ledger), closing(_Tally(items, ledger)) as tally:
        if todo := [item for item in items if not item.error and not ledger.has(item)]:
            with model.load() as session, interruptible():
                keywords = with_fallback_temperature(keywords, session)
                prompt_of = _prompt_maker(session, system, prompting.is_raw)
                _run(session, todo, prompt_of, keywords, flags.batch_size or DEFAULT_BATCH_SIZE, ledger, tally)
        ledger.finish()
    note(f"Wrote {output}: {tally.summary()}")
    if tally.failed:
        raise typer.Exit(1)


def _run(
    session: "Session",
    todo: Sequence[Item],
    prompt_of: Callable[[Item], "Prompt"],
    keywords: dict[str, Any],
    size: int,
    ledger: Ledger,
    tally: "_Tally",
) -> None:
    tally.start()
    try:
        with closing(run_batch(session, todo, prompt_of, keywords, size)) as outputs:
            for item, output in outputs:
                if isinstance(output, ForedraftError):
                    item.error = str(output)
                    tally.fail(item)
                    continue
                if output.result:
                    ledger.add(item, _fields(output.result))
                tally.advance(len(output.token_ids), output.result)
    except KeyboardInterrupt:
        tally.close()
        note(f"Stopped with {tally.done} done. Run the same command again to resume.")
        raise


def _paths(flags: BulkFlags) -> tuple[Path, Path]:
    source, output = flags.input_file, flags.output_file
    if source is None and output is None and (flags.prompt_field is not None or flags.continue_final_message):
        flag = "--continue-final-message" if flags.continue_final_message else "--prompt-field"
        raise typer.BadParameter(f"{flag} is for a file of prompts; add --input and --output, or drop it")
    if source is None or output is None:
        hint = "" if source else "; to save one reply, use > FILE"
        raise typer.BadParameter(f"a file of prompts needs both --input and --output{hint}")
    if output == Path("-"):
        raise typer.BadParameter("--output must be a file, so that the run can be resumed")
    with suppress(OSError):  # whoever opens a file says what is wrong with it
        if source.samefile(output):
            raise typer.BadParameter("--output is the input file; give it another name")
    return source, output


def _open_run(source: Path, fields: Sequence[str], output: Path, settings: dict[str, Any]) -> tuple[list[Item], Ledger]:
    """The input's items, and the results that earlier runs have for them."""
    piped = source == Path("-")
    data, name = (read_stdin_bytes(MAX_BYTES), STDIN) if piped else (read_bytes(source, MAX_BYTES), os.fspath(source))
    records = parse_records(data, name, fields)
    if not piped:
        note_unread_stdin("To take the prompts from it, use --input -")
    items = items_of(records, settings, fields)
    try:
        return items, Ledger(output, items, settings)
    except RequestError:
        # Release 0.1.0 read no tables, and its runs still resume.
        with suppress(RequestError):
            lines = items_of(plain_records(data, name), settings)
            ledger = Ledger(output, lines, settings)
            if any(map(ledger.has, lines)):
                note(f"{name} is read as one prompt a line, as it was when {output} was begun.")
                return lines, ledger
            ledger.close()
        raise


def _settings(model: ModelFlags, keywords: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide the results. Those that decide only the speed may change when a run is resumed."""
    loading = {flag: getattr(model, flag) for flag in _FLAGS_THAT_CHANGE_RESULTS}
    if model.adapter is not None:  # left out otherwise, so that files from before adapters still resume
        loading["adapter"] = [_resolved(model.adapter), _adapter_version(model.adapter)]
    sampling = {flag: value for flag, value in keywords.items() if flag not in ("prediction", "use_cache")}
    template = sampling.pop("chat_template_kwargs", None)
    return {"model": _resolved(model.model)} | loading | sampling | {"template": template}


def _resolved(name: str) -> str:
    """The real path of a file or a folder, with any tag. Other names stay as they are."""
    source, colon, tag = name.rpartition(":")
    if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (Path's raise for an odd name)
        return os.path.realpath(path)
    return _resolved(source) + colon + tag if source and not name.startswith("ollama:") else name


def _adapter_version(name: str) -> str:
    """Changes when a local adapter is saved again, as training tends to do in the same folder."""
    files = []
    with suppress(OSError, ValueError):  # loading says what is wrong with the folder
        for file in sorted(Path(_resolved(name)).glob("adapter_*")):
            files.append((file.name, file.stat().st_size, file.stat().st_mtime))
    return fingerprint(files)


def _prompt_maker(session: "Session", system: str | None, raw: bool) -> Callable[[Item], "Prompt"]:
    conversation = Conversation(session, system, raw)

    def prompt_of(item: Item) -> "Prompt":
        prompt: Any = item.prompt
        if isinstance(prompt, str) and item.keywords is None:
            if prompt.isspace() and not raw:
                raise RequestError("the prompt is empty; fill it in or remove it")
            prompt = conversation.opening(prompt)
        elif is_chat(prompt):
            if raw:
                raise RequestError("chat messages need the chat template; drop --raw or --suffix, or give a string")
            if system is not None and prompt[0].get("role") not in ("system", "developer"):
                prompt = [{"role": "system", "content": system}, *prompt]
        return cast("Prompt", prompt)

    return prompt_of


def _fields(result: Result) -> dict[str, Any]:
    """A result's fields in the output file. Timings and draft counts would differ between runs, so are left out."""
    fields = {name: value for name, value in json.loads(json_line(result)).items() if value is not None}
    del fields["stats"]
    return fields | {"prompt_tokens": result.stats.prompt_tokens}


class _Tally:
    """Counts finished and failed prompts, and shows the run's progress."""

    def __init__(self, items: Sequence[Item], ledger: Ledger) -> None:
        self.done = self._earlier = sum(map(ledger.has, items))
        self.failed = self._tokens = 0
        self._cut_short = sum(map(ledger.was_cut_short, items))
        self._total = len(items)
        self._meter = Meter()
        self._started = self._latest = 0.0
        if self._earlier:
            note(f"Resuming: {self._earlier} of {self._total} are done already.")
        for item in items:
            if item.error:
                self.fail(item)

    def start(self) -> None:
        self._started = time.monotonic()
        self.advance(0, None)

    def advance(self, tokens: int, result: Result | None) -> None:
        self._tokens += tokens
        self._latest = time.monotonic()
        if result:
            self.done += 1
            self._cut_short += result.finish_reason == "length"
        self._meter.update("Generating", self.done + self.failed, self._total, self._speed())

    def fail(self, item: Item) -> None:
        self.failed += 1
        if self.failed <= _MOST_ERRORS_SHOWN:
            self._meter.close()
            report_error(f"line {item.line}: {item.error}")
        if self.failed == _MOST_ERRORS_SHOWN:
            note("Any further errors appear only in the output file.")

    def summary(self) -> str:
        parts = [f"{self.done} of {self._total} done" + (f" ({self._earlier} earlier)" if self._earlier else "")]
        if self.failed:
            parts.append(f"{self.failed} failed")
        if self._cut_short:
            parts.append(f"{self._cut_short} reached the token limit")
        if self._tokens:
            parts += [f"{self._tokens} tokens in {self._latest - self._started:.1f} s", self._speed()]
        return ", ".join(parts)

    def close(self) -> None:
        self._meter.close()

    def _speed(self) -> str:
        return f"{self._tokens / (self._latest - self._started):.1f} tokens/s" if self._tokens else ""
