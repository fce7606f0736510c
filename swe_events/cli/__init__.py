"""The `swe-events` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import importlib.metadata
import os
import sys
from typing import Annotated

import typer

from swe_events.cli import (
    compare,
    dead_letters,
    doctor,
    evaluate,
    export,
    init,
    plan,
    replay,
    run,
    services,
    sft,
    status,
    store,
    tail,
    tasks,
    weights,
)
from swe_events.errors import REFUSED_EXIT_CODE, RunError, one_line, root_cause


def _show_version(asked: bool) -> None:
    if asked:
        print(f"swe-events {importlib.metadata.version('swe-events')}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """The options that come before a subcommand."""


def build_app() -> typer.Typer:
    """Build the Typer app, with every subcommand and service."""
    app = typer.Typer(
        help="Train coding agents by asynchronous reinforcement learning, over Kafka.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_global_options)
    app.command()(init.init)
    app.command()(run.run)
    app.command()(sft.sft)
    app.command()(status.status)
    app.command()(tail.tail)
    app.command()(replay.replay)
    app.command("eval")(evaluate.evaluate)
    app.command()(compare.compare)
    app.command()(status.broker)
    app.command()(doctor.doctor)
    app.command()(plan.plan)
    app.command()(plan.selftest)
    app.command()(export.export)
    app.command()(export.archive)
    app.command()(export.restore)
    app.add_typer(dead_letters.app, name="dead-letters")
    app.add_typer(store.app, name="store")
    app.add_typer(tasks.app, name="tasks")
    app.add_typer(weights.app, name="weights")
    services.add_commands(app)
    return app


def main() -> None:
    """Run the command line. A usage error, `RunError` or `OSError` is printed with no traceback, and exits with 2."""
    try:
        sys.exit(build_app()(prog_name="swe-events", standalone_mode=False))
    except typer.TyperException as error:
        message = error.format_message()
        print(message if "\n" in message else f"error: {message.rstrip('.')}; see --help", file=sys.stderr)
        sys.exit(REFUSED_EXIT_CODE)
    except Exception as error:
        cause = root_cause(error)
        if isinstance(cause, BrokenPipeError):  # The reader of stdout, such as `head`, has exited.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(0)
        if not isinstance(cause, RunError | OSError):
            raise
        print(f"error: {one_line(cause, 1000)}", file=sys.stderr)
        sys.exit(REFUSED_EXIT_CODE)
