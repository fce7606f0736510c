"""A subcommand for each service in the `swe_events.services` entry-point group, built in or a user's.

An entry point names an `async def serve(config: Config) -> None`, which is cancelled on SIGINT or SIGTERM.
"""

import atexit
import gc
import os
from collections.abc import Callable
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Annotated, Any

import typer

from swe_events.cli.options import JsonOption, RunArgument, SetOption
from swe_events.cli.terminal import remark, run_command, run_until_signalled, say, say_json
from swe_events.errors import SUPERVISED, RunError, root_cause

GROUP = "swe_events.services"

ConfigArgument = Annotated[
    Path | None, typer.Argument(metavar="CONFIG", help="A TOML file, or the folder of a live run to join.")
]

# Each service's `--help` text. Taking it from the service's docstring would import the service, and so torch.
_HELP = {
    "monitor": "Serve a run's dashboard and Prometheus metrics.",
    "feeder": "Service: send tasks to rollout workers at the trainer's pace.",
    "rollout": "Service: sample and score episodes, and send them to Kafka.",
    "proxy": "Service: serve the model to external agents, recording tokens.",
    "curator": "Service: check whether tasks are fit to train on.",
    "trainer": "Service: train on episodes and publish new weights.",
    "controller": "Service: keep inference engines on the newest weights.",
    "node": "Service: download new weights for one machine's engines.",
    "engine": "Service: the local inference engine.",
}


def add_commands(app: typer.Typer) -> None:
    """Add a subcommand for each installed service, the monitor first."""
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name != "monitor"):
        make_command = {"rollout": _rollout_command, "monitor": _monitor_command}.get(entry.name, _service_command)
        command = make_command(entry)
        app.command(entry.name, help=_HELP.get(entry.name, f"Service: {entry.value}"))(command)


def _service_command(entry: EntryPoint) -> Callable[..., None]:
    def command(config: ConfigArgument = None, overrides: SetOption = None) -> None:
        _serve(entry, config, overrides or [])

    return command


def _rollout_command(entry: EntryPoint) -> Callable[..., None]:
    def command(
        config: ConfigArgument = None,
        once: Annotated[bool, typer.Option("--once", help="Print one episode, with no broker or trainer.")] = False,
        task: Annotated[str | None, typer.Option(help="With --once: the id of the task to roll out.")] = None,
        overrides: SetOption = None,
        as_json: JsonOption = False,
    ) -> None:
        if once:
            run_command(lambda: _print_one_episode(config, overrides or [], task, as_json))
        else:
            _serve(entry, config, overrides or [])

    return command


def _monitor_command(entry: EntryPoint) -> Callable[..., None]:
    """Build the `monitor` command.

    The monitor is the only service that also works on a stopped run, so its `serve` gets a second argument: a function
    that connects to the run's Kafka broker, starting the broker if needed.
    """

    def command(
        run: RunArgument,
        compared: Annotated[
            list[Path] | None, typer.Option("--compare", metavar="RUN", help="Draw its curves too. May be repeated.")
        ] = None,
        overrides: SetOption = None,
    ) -> None:
        from swe_events.config import load_config
        from swe_events.config.loading import as_overrides, config_file
        from swe_events.runs.locating import require_broker, watch_until_done

        given = overrides or []
        config = load_config(run, given)
        require_broker(run, config.kafka)
        for other in compared or ():
            require_broker(other, load_config(other).kafka)
        folder = config_file(run).parent
        if not config.monitor.index_dir and (folder / "logs").is_dir():  # `run` made this folder.
            given = [*given, *as_overrides({"monitor.index_dir": folder / "monitor"})]
        others = [partial(watch_until_done, other, (), remark) for other in compared or ()]
        _serve(entry, run, given, partial(watch_until_done, run, given, remark), others)

    return command


def _serve(entry: EntryPoint, path: Path | None, overrides: list[str], *more: object) -> None:
    """Run a service's `serve(config, *more)`, with JSON logs and health probes, until it ends or is signalled."""
    from swe_events.logs import log_as_json, log_fatal
    from swe_events.runs.locating import config_of
    from swe_events.runs.pdeathsig import die_with_parent
    from swe_events.service.health import serve_probes, watched

    if os.environ.get(SUPERVISED):  # Started by `swe-events run`.
        die_with_parent()  # Our parent may be `torchrun`, which leaves its ranks running if it is killed.
    config = config_of(path, overrides)
    log_as_json(entry.name)
    try:
        with serve_probes(config.health):
            serve = _load(entry)
            run_until_signalled(lambda: watched(serve(config, *more)))
    except typer.Exit:
        raise
    except Exception as error:
        cause = root_cause(error)
        if isinstance(cause, RunError) and not os.environ.get(SUPERVISED):
            raise
        raise typer.Exit(log_fatal(cause)) from error


def _load(entry: EntryPoint) -> Any:
    """Import a service with garbage collection off, which saves about a fifth of the time of importing torch."""
    gc.disable()
    try:
        return entry.load()
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise extension modules report leaks at exit.


async def _print_one_episode(path: Path | None, overrides: list[str], task_id: str | None, as_json: bool) -> None:
    from swe_events.config import load_config
    from swe_events.evaluation.single_episode import describe_episode, run_single_episode

    task, trajectory = await run_single_episode(load_config(path, overrides), task_id)
    if as_json:
        say_json(trajectory.model_dump(mode="json"))
    else:
        say(describe_episode(task.prompt_text(), trajectory))
