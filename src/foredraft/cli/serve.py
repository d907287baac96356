"""`foredraft serve`."""

import os
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft import machine
from foredraft.cli.flags import DEFAULT_MODEL, ModelFlags
from foredraft.cli.process import INTERRUPTED
from foredraft.cli.request_defaults import DefaultChatFlags, DefaultSamplingFlags
from foredraft.cli.terminal import report_error
from foredraft.errors import ForedraftError, how_to_install

if TYPE_CHECKING:
    from foredraft.engine.session import Session
    from foredraft.server.hosting import Host

_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "llguidance")
_SWITCH_SECONDS = 0.0002
"""How long a thread waits for the GIL before it asks for it. The engine lets go of it dozens of times a step, so at
Python's 5 ms one request that is being prepared would slow every stream."""


def _option(metavar: str | None, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Server", **settings)


@dataclass(frozen=True)
class _ServedModelFlags(ModelFlags):
    model: Annotated[
        list[str],
        typer.Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="A Hub id, a folder, a GGUF file, owner/model-GGUF:TAG or ollama:NAME. Repeat it to serve several.",
            rich_help_panel="Model",
        ),
    ] = (DEFAULT_MODEL,)  # type: ignore[assignment]

    def load(self) -> "Session":
        """Load the model for a rank that only follows rank 0."""
        from foredraft.loading import load

        return load(self.model[-1], self.settings())

    def follow_rank_zero(self) -> None:
        """Followers ignore signals: torchrun sends them to every rank, but rank 0 still has requests to finish."""
        if (self.tensor_parallel or 1) > 1 and machine.job().rank:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        if len(set(self.model)) == 1:  # otherwise every rank is about to refuse the flags
            super().follow_rank_zero()


def serve(
    *,
    host: Annotated[str, _option("ADDRESS", "Where to listen. The default admits this machine only.")] = "127.0.0.1",
    port: Annotated[int, _option("N", "0 picks a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        _option(
            "NAME", "What clients call the model. Repeat it for aliases, or for each model.", show_default="--model"
        ),
    ] = None,
    api_key: Annotated[str | None, _option("KEY", "Require this bearer token.", envvar="FOREDRAFT_API_KEY")] = None,
    cors_origin: Annotated[
        list[str] | None, _option("URL", "Let pages from this origin call the server, or * for all. Repeatable.")
    ] = None,
    max_queue: Annotated[int, _option("N", "The most choices running or waiting.", min=1, max=4096)] = 256,
    drain_seconds: Annotated[
        int, _option("N", "How long requests may take to finish after SIGTERM or Ctrl-C.", min=0, max=86400)
    ] = 25,
    log_prompts: Annotated[bool, _option(None, "Write each prompt to the log.", "--log-prompts")] = False,
    model: _ServedModelFlags,
    sampling: DefaultSamplingFlags,
    chat: DefaultChatFlags,
) -> None:
    """Serve models over OpenAI's, Anthropic's and Ollama's APIs, with a playground page."""
    if api_key is not None and not (api_key and all("!" <= char <= "~" for char in api_key)):
        raise typer.BadParameter("give printable ASCII with no spaces", param_hint="'--api-key'")
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise ForedraftError(f"serve needs {missing[0]}; {how_to_install('serve')}")
    from foredraft.server import Server, Settings, SingleHost, SwappingHost, bind, is_loopback, load_now, offer

    names = _names_by_model(model.model, served_model_name or [])
    if len(names) > 1 and (model.tensor_parallel or 1) > 1:
        raise typer.BadParameter("it shards one model; give one --model", param_hint="'--tensor-parallel'")
    defaults, template = sampling.keywords() | chat.keywords(), chat.template()

    def prepare(session: "Session") -> None:
        if template is not None:
            session.use_chat_template(template)

    # Loading can mean a long download, so a port that is taken is reported first.
    with bind(host, port) as listener, ExitStack() as loaded:
        settings = Settings(
            max_queue=max_queue,
            drain_seconds=drain_seconds,
            api_key=api_key,
            cors_origins=tuple(origin.rstrip("/") for origin in cors_origin or []),
            loopback=is_loopback(listener.getsockname()[0]),
            log_prompts=log_prompts,
            defaults=defaults,
        )
        models: Host
        if len(names) == 1:
            session, details = load_now(model.model[-1], model.settings())
            prepare(loaded.enter_context(session))
            models = SingleHost(session, names[model.model[-1]], settings, details)
        else:
            models = SwappingHost([offer(each, names[each], model.settings(), prepare) for each in names], settings)
        sys.setswitchinterval(_SWITCH_SECONDS)
        server = Server(models, settings)
        server.run_on(listener)
        status = INTERRUPTED if server.signal == signal.SIGINT else 0
        if server.stuck:
            report_error("the engine was stuck in a step, so the server is exiting without it")
            os._exit(1)
        if models.loading:  # a download's threads would keep the process alive
            os._exit(status)
    raise typer.Exit(status)


def _names_by_model(models: list[str], served: list[str]) -> dict[str, tuple[str, ...]]:
    """What clients call each model. A lone name goes to the last model, as the last value of a repeated flag wins."""
    served, hint = list(filter(None, served)), "'--served-model-name'"
    if len(set(models)) == 1:
        return {models[0]: tuple(dict.fromkeys(served)) or (models[0],)}
    if len(served) > 1 and len(served) != len(models):
        raise typer.BadParameter(f"give one for each of the {len(models)} models, in order", param_hint=hint)
    owners: dict[str, str] = {}
    for name, model in zip([*models[: len(models) - len(served)], *served], models, strict=True):
        if owners.setdefault(name, model) != model:
            raise typer.BadParameter(f"two models are called {name}; give each its own name", param_hint=hint)
    order = reversed(dict.fromkeys(reversed(models)))
    return {model: tuple(name for name in owners if owners[name] == model) for model in order}
