"""The flags that commands share. A command takes a whole group by naming its class as a parameter's type."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft import machine
from foredraft.cli import values
from foredraft.cli.inputs import argument_text, read_file

if TYPE_CHECKING:
    from foredraft.engine.session import Session
    from foredraft.loading import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FALLBACK_TEMPERATURE = 0.7


def _option(panel: str, metavar: str | None, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **settings)


_model = functools.partial(_option, "Model")
_sampling = functools.partial(_option, "Sampling")
_prompt = functools.partial(_option, "Prompt")
_output = functools.partial(_option, "Output")


@dataclass(frozen=True)
class ModelFlags:
    """The arguments of `LLM`. They are checked when the model is loaded."""

    model: Annotated[
        str, _model("MODEL", "A Hub id, a folder, a GGUF file, owner/model-GGUF:TAG or ollama:NAME.", "--model", "-m")
    ] = DEFAULT_MODEL
    adapter: Annotated[str | None, _model("LORA", "A PEFT LoRA to merge into it: a Hub id or a folder.")] = None
    draft: Annotated[
        list[str] | None,
        _model(
            "DRAFT",
            "auto, none, lookup, recycle, self, mtp, a model or a head. Repeatable.",
            "--draft",
            "-d",
            show_default="auto",
        ),
    ] = None
    lookahead: Annotated[str, _model("K", "Tokens to draft per round, or auto. 0 is plain decoding.")] = "auto"
    verifier: Annotated[str, _model("NAME", "auto, rejection, block or coupled.")] = "auto"
    weights: Annotated[str, _model("FORMAT", "original, int8 or int4.")] = "original"
    draft_weights: Annotated[str, _model("FORMAT", "auto, original, int8 or int4.")] = "auto"
    backend: Annotated[str, _model("NAME", "auto, native, triton or transformers.")] = "auto"
    threads: Annotated[int | None, _model("N", "CPU threads.", show_default="one per core")] = None
    revision: Annotated[str | None, _model("REF", "A branch, tag or commit of the model on the Hub.")] = None
    max_context: Annotated[int | None, _model("N", "The most tokens in a prompt and its reply together.")] = None
    cache_bytes: Annotated[
        int | None, _model("SIZE", "Memory for the KV cache, such as 2GB or 512MiB.", parser=values.size)
    ] = None
    device: Annotated[str | None, _model("NAME", "auto, cpu, cuda, cuda:N or mps.")] = None
    dtype: Annotated[str | None, _model("NAME", "auto, float32, bfloat16 or float16.")] = None
    compile_draft: Annotated[bool, _model(None, "Compile the draft's step, for a GPU.", "--compile-draft")] = False
    tensor_parallel: Annotated[int | None, _model("N", "Shard the model over the N processes of torchrun.")] = None

    def follow_rank_zero(self) -> None:
        """Under tensor parallelism, every rank but 0 only runs passes for rank 0, and exits from here."""
        if (self.tensor_parallel or 1) > 1 and machine.job().rank:
            self.load()

    def settings(self) -> "Settings":
        drafts = self.draft or ["none" if values.lookahead(self.lookahead) == 0 else "auto"]
        arguments: dict[str, Any] = dataclasses.asdict(self) | {
            "draft": drafts[0] if len(drafts) == 1 else drafts,
            "lookahead": values.lookahead(self.lookahead),
        }
        del arguments["model"]
        from foredraft.loading import Settings  # numpy and the kernels would slow --help down

        return Settings(**arguments)

    def load(self) -> "Session":
        settings = self.settings()
        from foredraft.loading import load

        return load(self.model, settings)


@dataclass(frozen=True)
class SamplingFlags:
    """The keywords of `LLM.stream`. None means not given."""

    max_tokens: Annotated[int | None, _sampling("N", "Stop after this many tokens.", show_default="no limit")] = None
    min_tokens: Annotated[int | None, _sampling("N", "Do not end before this many tokens.")] = None
    temperature: Annotated[
        float | None, _sampling("T", "0 is greedy.", show_default=f"the model's, else {FALLBACK_TEMPERATURE}")
    ] = None
    top_k: Annotated[int | None, _sampling("K", "Sample from the K likeliest tokens.")] = None
    top_p: Annotated[float | None, _sampling("P", "Sample from the likeliest tokens that add up to P.")] = None
    min_p: Annotated[float | None, _sampling("P", "Drop tokens under P times the top probability.")] = None
    repetition_penalty: Annotated[float | None, _sampling("X", "Above 1, discourage tokens seen so far.")] = None
    presence_penalty: Annotated[float | None, _sampling("X", "Subtract X from tokens already in the output.")] = None
    frequency_penalty: Annotated[float | None, _sampling("X", "Subtract X for each time in the output.")] = None
    logit_bias: Annotated[list[str] | None, _sampling("ID=X", "Add X to a token's logit. Repeatable.")] = None
    seed: Annotated[int | None, _sampling("N", "The same seed gives the same text.")] = None
    stop: Annotated[list[str] | None, _sampling("TEXT", "Stop before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, _sampling("ID", "Stop at this token. Repeatable.")] = None
    ignore_eos: Annotated[bool | None, _sampling(None, "Carry on past the end token.", "--ignore-eos")] = None
    logprobs: Annotated[int | None, _sampling("N", "With --json: log-probabilities, and the top N.")] = None
    prompt_logprobs: Annotated[int | None, _sampling("N", "With --json: the same for the prompt.")] = None
    prediction: Annotated[str | None, _sampling("TEXT", "Text that the reply is expected to resemble.")] = None
    prediction_file: Annotated[Path | None, _sampling("PATH", "Read the prediction from a file.")] = None
    json_schema: Annotated[str | None, _sampling("JSON", "A schema that the reply must fit.")] = None
    json_schema_file: Annotated[Path | None, _sampling("PATH", "Read the schema from a file.")] = None
    regex: Annotated[str | None, _sampling("PATTERN", "A regular expression that the reply must match.")] = None
    use_cache: Annotated[bool, _sampling(None, "Reuse the cached start of a prompt.")] = True

    def keywords(self) -> dict[str, Any]:
        """The keywords that were given, checked as far as is possible without the model."""
        keywords = dataclasses.asdict(self) | {
            "logit_bias": values.logit_bias(self.logit_bias) if self.logit_bias else None,
            "stop": [argument_text(text, "--stop") for text in self.stop] if self.stop else None,
            "prediction": _text_or_file("--prediction", self.prediction, self.prediction_file),
            "prediction_file": None,
            "json_schema": _text_or_file("--json-schema", self.json_schema, self.json_schema_file),
            "json_schema_file": None,
            "regex": _text_or_file("--regex", self.regex, None),
        }
        from foredraft.grammar import require_llguidance  # numpy would slow --help down
        from foredraft.sampling import SAMPLING_OPTIONS, SamplingParams

        for name, flag in (("json_schema", "--json-schema"), ("regex", "--regex")):
            if keywords[name] is not None:
                require_llguidance(flag)
        checkable = SAMPLING_OPTIONS - {"stop_token_ids", "logit_bias"}  # these need the vocabulary
        SamplingParams.resolve({name: keywords[name] for name in checkable}, {}, vocab_size=0)
        return {name: value for name, value in keywords.items() if value is not None}


def _text_or_file(flag: str, text: str | None, path: Path | None) -> str | None:
    if path is None:
        return None if text is None else argument_text(text, flag)
    if text is not None:
        raise typer.BadParameter(f"give {flag} or {flag}-file, not both")
    return read_file(path)


def with_fallback_temperature(keywords: dict[str, Any], session: "Session") -> dict[str, Any]:
    return keywords if "temperature" in session.sampling_defaults else {"temperature": FALLBACK_TEMPERATURE} | keywords


@dataclass(frozen=True)
class PromptFlags:
    system: Annotated[str | None, _prompt("TEXT", "A system message.")] = None
    raw: Annotated[bool, _prompt(None, "Continue the text as it is, with no chat template.", "--raw")] = False
    no_think: Annotated[bool, _prompt(None, "Ask a reasoning model to answer at once.", "--no-think")] = False
    chat_template_kwargs: Annotated[str | None, _prompt("JSON", "Further variables for the chat template.")] = None
    reasoning_effort: Annotated[str | None, _prompt("LEVEL", "How hard to think: none, low, medium or high.")] = None
    max_reasoning_tokens: Annotated[int | None, _prompt("N", "End a thought after this many tokens.", min=0)] = None
    reasoning_format: Annotated[
        str | None, _prompt("NAME", "separate sends thoughts to stderr, free of any schema.", show_default="inline")
    ] = None

    @property
    def is_raw(self) -> bool:
        return self.raw

    def system_text(self) -> str | None:
        return None if self.system is None else argument_text(self.system, "--system")

    def keywords(self) -> dict[str, Any]:
        """The keywords of `LLM.stream` that were given, checked as far as is possible without the model."""
        variables = {} if self.chat_template_kwargs is None else values.template_kwargs(self.chat_template_kwargs)
        if self.no_think:
            variables["enable_thinking"] = False
        if self.is_raw and (variables or self.reasoning_effort):
            flags = (
                "--reasoning-effort needs" if self.reasoning_effort else "--no-think and --chat-template-kwargs need"
            )
            raise typer.BadParameter(f"{flags} the chat template; drop {'--raw' if self.raw else '--suffix'}")
        if self.no_think and self.reasoning_effort not in (None, "none"):
            raise typer.BadParameter("give --no-think or --reasoning-effort, not both")
        keywords = {
            "chat_template_kwargs": variables or None,
            "reasoning_effort": self.reasoning_effort,
            "max_reasoning_tokens": self.max_reasoning_tokens,
            "reasoning_format": self.reasoning_format,
        }
        from foredraft.engine.options import one_of, prompt_options  # numpy would slow --help down

        prompt_options(keywords)
        one_of(keywords, "reasoning_format", ("inline", "separate"))
        return {name: value for name, value in keywords.items() if value is not None}


@dataclass(frozen=True)
class LonePromptFlags(PromptFlags):
    """With the flags that mean nothing in a conversation."""

    suffix: Annotated[str | None, _prompt("TEXT", "Write what goes between the prompt and this text.")] = None

    @property
    def is_raw(self) -> bool:
        return self.raw or self.suffix is not None

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | ({} if self.suffix is None else {"suffix": argument_text(self.suffix, "--suffix")})


@dataclass(frozen=True)
class OutputFlags:
    json: Annotated[bool, _output(None, "Print each result as one line of JSON.", "--json")] = False
    show_drafts: Annotated[bool, _output(None, "Colour each token by where it came from.", "--show-drafts")] = False


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command for typer, replacing each dataclass parameter by that class's fields."""
    own = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: item.annotation for name, item in own.items() if dataclasses.is_dataclass(item.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [item for name in own for item in (fields[name].values() if name in groups else [own[name]])]

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
            if isinstance(given[name], ModelFlags):
                given[name].follow_rank_zero()
        command(**given)

    signature = inspect.Signature([item.replace(kind=item.KEYWORD_ONLY) for item in flat])
    spread.__signature__ = signature  # type: ignore[attr-defined]
    spread.__annotations__ = {item.name: item.annotation for item in flat}
    return spread
