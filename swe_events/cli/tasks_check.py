"""The `tasks check` command: filter a task file down to the tasks that are fit to train on.

Tasks are inspected in this process or, with `--curators`, by curator services that take them from a Kafka topic.
"""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from swe_events.cli.options import JsonOption, SetOption
from swe_events.cli.terminal import remark, run_command, say, say_json
from swe_events.errors import RunError

if TYPE_CHECKING:
    from swe_events.config import Config
    from swe_events.curation.checking import Inspect
    from swe_events.events.task import Task


def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A task file, or a folder of Harbor tasks.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="KEPT", help="Where the kept tasks go, as JSONL.")],
    held_out: Annotated[
        Path | None, typer.Option(help="A file of evaluation tasks. Training tasks that overlap them are rejected.")
    ] = None,
    difficulty: Annotated[
        bool, typer.Option("--difficulty", help="Keep only tasks whose pass rate is within tasks.pass_rate_band.")
    ] = False,
    curators: Annotated[
        bool, typer.Option("--curators", help="Have running `swe-events curator` services check the tasks.")
    ] = False,
    config: Annotated[
        Path | None, typer.Option(help="A config file or a run's folder. --difficulty uses the run's newest weights.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Keep the tasks whose tests are sound, and report why the others were rejected. Run it again to resume."""

    async def main() -> None:
        from swe_events.curation.checking import check_tasks, report_path
        from swe_events.curation.inspection import UNCHECKED
        from swe_events.runs.locating import config_of
        from swe_events.tasks import tarballs
        from swe_events.tasks.formats import read_tasks
        from swe_events.tasks.splits import with_splits

        settings = config_of(config, overrides or ())
        if output.is_dir() or output.resolve() in (file.resolve(), held_out and held_out.resolve()):
            raise RunError(f"{output} is a folder, or an input whose rejected tasks would be lost; choose another -o")
        read = partial(read_tasks, need_tests=settings.tasks.runs_tests, allow_flaws=True)
        tasks = read(file) if held_out else with_splits(read(file), settings.tasks.held_out_share)
        extra_held_out = [
            task.model_copy(update={"split": "held_out"}) for task in (read(held_out) if held_out else [])
        ]
        policy = _policy(settings) if difficulty else None
        tarballs.save_beside(output, tasks)
        async with AsyncExitStack() as stack:
            if curators:
                inspect = await _curator_inspection(settings, tasks, stack)
            else:
                inspect = await _local_inspection(settings, policy, stack)
            report = await check_tasks(tasks, extra_held_out, output, settings, inspect, policy, remark)
        where = f"The kept tasks are in {output}, and the reasons in {report_path(output)}"
        if as_json:
            say_json(report.summary())
        else:
            say("\n".join([*report.headlines(), where]))
        unchecked = [rejection for rejection in report.rejections.values() if rejection.reason == UNCHECKED]
        if unchecked:
            raise RunError(
                f"{len(unchecked)} tasks could not be checked ({unchecked[0].detail}); fix that and run again"
            )

    run_command(main, "Stopped. The same command resumes.")


def _policy(config: Config) -> tuple[str, int]:
    """Identify the weights that `--difficulty` samples from.

    Returns the checksum and number of the run's newest version, or (model name, 0) if no version is published.
    """
    from swe_events.store import open_store
    from swe_events.weights.chain import latest_version, read_manifest

    store = open_store(config)
    version = latest_version(store)
    if version is None:
        return config.model.name, 0
    return read_manifest(store, version).checksum, version


async def _local_inspection(config: Config, policy: tuple[str, int] | None, stack: AsyncExitStack) -> Inspect:
    """Return a function that inspects tasks in this process. `stack` closes its grader and sampler."""
    from swe_events.curation.checking import inspect_locally
    from swe_events.curation.inspection import Inspector
    from swe_events.rollout.grading.rewards import open_grader

    grader = await stack.enter_async_context(open_grader(config))
    sampler = None
    if policy:
        from swe_events.evaluation.held_out import agent_at_version, sampler_of
        from swe_events.models.hub import fetch_model
        from swe_events.rollout.agents.factory import agent_with_own_engine

        def open_agent() -> AbstractAsyncContextManager[Any]:
            if policy[0] == config.model.name:
                return agent_with_own_engine(config, fetch_model(config.model.name), 0)
            return agent_at_version(config, policy[1])

        sampler = await stack.enter_async_context(sampler_of(open_agent, config))
    return partial(inspect_locally, Inspector(config, grader, sampler))


async def _curator_inspection(config: Config, tasks: list[Task], stack: AsyncExitStack) -> Inspect:
    """Return a function that has curator services inspect tasks, over Kafka. `stack` closes the bus."""
    from swe_events.bus import join_run
    from swe_events.curation.remote import inspect_by_curators
    from swe_events.tasks import tarballs

    if not config.kafka.bootstrap_servers:
        raise RunError("--curators needs a broker; give the --config that they use, or that of a live run")
    bus = await stack.enter_async_context(join_run(config, "check"))
    tarballs.upload(bus.store, tasks)
    remark(f"Waiting for curators on {bus.topic_name('candidates')}; start each with: swe-events curator CONFIG")
    return partial(inspect_by_curators, bus)
