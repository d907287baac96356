"""`foredraft serve`."""

import os
import signal
import sys
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from foredraft import machine
from foredraft.cli.flags import ModelFlags
from foredraft.cli.process import INTERRUPTED
from foredraft.cli.terminal import report_error
from foredraft.errors import ForedraftError, how_to_install

_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "llguidance")
_SWITCH_SECONDS = 0.0002
"""How long a thread waits for the GIL before it asks for it. The engine lets go of it dozens of times a step, so at
Python's 5 ms one request that is being prepared would slow every stream."""


def _option(metavar: str | None, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Server", **settings)


class _ServedModelFlags(ModelFlags):
    def follow_rank_zero(self) -> None:
        """Followers ignore signals: torchrun sends them to every rank, but rank 0 still has requests to finish."""
        if (self.tensor_parallel or 1) > 1 and machine.job().rank:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        super().follow_rank_zero()


def serve(
    *,
    host: Annotated[str, _option("ADDRESS", "Where to listen. The default admits this machine only.")] = "127.0.0.1",
    port: Annotated[int, _option("N", "0 picks a free one.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        list[str] | None, _option("NAME", "What clients call the model. Repeatable.", show_default="--model")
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
) -> None:
    """Serve a model over OpenAI's API, with a playground page."""
    if api_key is not None and not (api_key and all("!" <= char <= "~" for char in api_key)):
        raise typer.BadParameter("give printable ASCII with no spaces", param_hint="'--api-key'")
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise ForedraftError(f"serve needs {missing[0]}; {how_to_install('serve')}")
    from foredraft.server import Server, Settings, SingleHost, bind, is_loopback

    # Loading can mean a long download, so a port that is taken is reported first.
    with bind(host, port) as listener, model.load() as session:
        names = tuple(dict.fromkeys(filter(None, served_model_name or []))) or (model.model,)
        settings = Settings(
            max_queue=max_queue,
            drain_seconds=drain_seconds,
            api_key=api_key,
            cors_origins=tuple(origin.rstrip("/") for origin in cors_origin or []),
            loopback=is_loopback(listener.getsockname()[0]),
            log_prompts=log_prompts,
        )
        sys.setswitchinterval(_SWITCH_SECONDS)
        server = Server(SingleHost(session, names, settings), settings)
        server.run_on(listener)
        if server.stuck:
            report_error("the engine was stuck in a step, so the server is exiting without it")
            os._exit(1)
    if server.signal == signal.SIGINT:
        raise typer.Exit(INTERRUPTED)
