"""The `store` command group: check a run's weights and checkpoints, and rebuild those that are damaged."""

import os

import typer

from swe_events.cli.options import JsonOption, RunArgument, SetOption
from swe_events.cli.terminal import remark, run_command, say, say_json

app = typer.Typer(help="Check and repair a run's store.", no_args_is_help=True)


@app.command()
def check(run: RunArgument, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Read every version and checkpoint, and list what is damaged or missing. Exits with 1 if anything is."""
    found = []

    async def main() -> None:
        from swe_events.launcher.repairing import check_store
        from swe_events.runs.locating import reach_broker

        async with reach_broker(run, overrides or (), remark) as config:
            found.extend(await check_store(config))

    run_command(main)
    if as_json:
        say_json({"damaged": [damage.model_dump() for damage in found]})
    elif found:
        say("\n".join(f"Damaged: {damage.name} ({damage.problem})" for damage in found))
        remark("To rebuild them from the log: swe-events store repair RUN")
    else:
        say("Every version and checkpoint is intact")
    if found:
        raise typer.Exit(1)


@app.command()
def repair(run: RunArgument, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Rebuild every damaged or missing version and checkpoint, bit for bit, by training again from the log."""

    async def main() -> None:
        from swe_events.launcher.repairing import repair_store
        from swe_events.runs.locating import reach_broker

        arguments = [str(run), *(f"--set={override}" for override in overrides or ())]
        async with reach_broker(run, overrides or (), remark) as config:
            repaired = await repair_store(config, arguments, remark if as_json else say)
        if as_json:
            say_json({"repaired": [damage.model_dump() for damage in repaired]})
        elif not repaired and "LOCAL_RANK" not in os.environ:
            say("Every version and checkpoint is intact")

    run_command(main)
