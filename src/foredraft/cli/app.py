"""The command's entry point: it lists the subcommands, and turns an error into one line and an exit status."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import foredraft
from foredraft.cli.bench import bench
from foredraft.cli.chat import chat
from foredraft.cli.check import check
from foredraft.cli.flags import with_flag_groups
from foredraft.cli.generate import generate
from foredraft.cli.models import models
from foredraft.cli.serve import serve
from foredraft.cli.terminal import Output, report_error, showing_notices
from foredraft.errors import ForedraftError

COMMANDS = (generate, chat, serve, bench, check, models)

_CONTEXT: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
# Older releases of typer take this class from click and newer ones have their own, but none exports it.
_UsageError: Any = typer.BadParameter.__base__


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    parser = _parser()
    try:
        with showing_notices():
            status = parser.main(arguments or ["--help"], "foredraft", standalone_mode=False)
    except _UsageError as error:
        message = error.format_message().removeprefix("Invalid value: ")
        if "unexpected extra argument" in message and error.ctx and error.ctx.info_name == "generate":
            message += "; put the prompt in quotes"
        report_error(f"{message} (see {error.ctx.command_path if error.ctx else 'foredraft'} --help)")
        return 2
    except ForedraftError as error:
        report_error(str(error))
    except MemoryError:
        report_error("out of memory; try --weights int8, a smaller --max-context or a smaller model")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        report_error(f"unexpected {type(error).__name__}: {error} (set PYTHONDEVMODE=1 for a traceback to report)")
    else:
        return int(status or 0)
    return 1


def _parser() -> Any:
    app = typer.Typer(add_completion=False, context_settings=_CONTEXT)
    app.callback()(_root)
    for command in COMMANDS:
        app.command()(with_flag_groups(command))
    root: Any = typer.main.get_command(app)
    for parser in (root, *root.commands.values()):
        for parameter in parser.get_params(typer.Context(parser, **_CONTEXT)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # or typer shows a switch as if it took a value
    return root


def _show_version(asked: bool) -> None:
    if asked:
        Output().write(f"foredraft {foredraft.__version__}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Faster language model generation by exact speculative sampling."""
