"""The `run` command: turn its flags into settings, and start the launcher."""

from pathlib import Path
from typing import Annotated

import typer

from swe_events.cli.options import JsonOption, ModelOption, SetOption, TasksOption, flags_as_overrides
from swe_events.cli.terminal import remark, run_command, say, say_json


def run(
    folder: Annotated[Path, typer.Option("--dir", help="The folder for the run's Kafka data, weights and config.")],
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="A TOML file.")] = None,
    steps: Annotated[int | None, typer.Option(help="Optimiser steps in the whole run.")] = None,
    model: ModelOption = None,
    tasks: TasksOption = None,
    origin: Annotated[
        str | None, typer.Option("--from", metavar="RUN@STEP", help="Start as a copy of another run at that step.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the whole RL loop on this machine, or resume it."""

    async def main() -> None:
        from swe_events.config.loading import config_file, read_settings
        from swe_events.launcher.local_run import run_locally
        from swe_events.launcher.origin import Origin
        from swe_events.runs.folder import RunFolder

        flags = flags_as_overrides({"steps": steps, "model.name": model, "tasks.file": tasks})
        given = read_settings(config and config_file(config), [*flags, *(overrides or ())])
        show = remark if as_json else say  # With --json, stdout holds only the summary.
        summary = await run_locally(RunFolder(folder), given, show, Origin.parse(origin) if origin else None)
        if as_json:
            say_json(summary)

    run_command(main, farewell="Stopping. The same command resumes the run.")
