"""`swe-events run`: check and prepare everything, start the services, train, and evaluate on the way.

The feeder releases tasks, the rollout worker samples them on the inference engines, the trainer publishes numbered
versions of the weights, and the controller loads each version into the engines.
"""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from swe_events.bus import Bus, Reader, join_run
from swe_events.bus.clients import probe
from swe_events.config import Config
from swe_events.config.changes import training_settings
from swe_events.config.loading import Settings
from swe_events.config.settings import KafkaConfig
from swe_events.evaluation.held_out import VersionChanged, evaluation_key, record_evaluation, sample_held_out
from swe_events.events import Dropped, EngineStatus, Step
from swe_events.events.training import EQUAL_REWARDS
from swe_events.launcher import launches, progress
from swe_events.launcher.devices import check_devices
from swe_events.launcher.incidents import incident_log
from swe_events.launcher.origin import Origin
from swe_events.launcher.preparation import needs_tasks, prepare
from swe_events.launcher.references import require_a_passing_reference
from swe_events.launcher.resuming import model_for_resume, repair_once_the_trainer_is_done
from swe_events.launcher.stalls import StallReporter
from swe_events.launcher.supervisor import Supervisor, live_config, supervise
from swe_events.models.auto_classes import check_trust
from swe_events.models.hub import check_model, fetch_model, read_config
from swe_events.monitoring.address import listen_for_browsers, monitor_token, page_url
from swe_events.monitoring.sinks import sinks_named_in
from swe_events.rl.objective import Objective
from swe_events.rollout.agents.factory import agent_for_run, wait_for_first_version
from swe_events.rollout.agents.harness import Program
from swe_events.rollout.grading.rewards import open_grader
from swe_events.run_state.evaluations import Evaluation
from swe_events.runs.broker import Broker
from swe_events.runs.child_process import free_ports
from swe_events.runs.downloads import Say
from swe_events.runs.folder import RunFolder
from swe_events.runs.task_record import announce_tasks
from swe_events.store import open_store
from swe_events.store.documents import read_document
from swe_events.tasks.splits import TaskSet, load_tasks
from swe_events.weights.chain import latest_version, read_manifest, write_version

_DROPS_SHOWN = 3
_LAST_LOOK_S = 3
"""Time for the monitor, and then an open page, to fetch the last evaluation."""


async def run_locally(folder: RunFolder, given: Settings, say: Say, origin: Origin | None = None) -> dict[str, Any]:
    """Start, resume or fork a run in `folder`, with the `given` settings, and train it to its last step.

    Returns the final step and version, and the held-out evaluations before and after training.
    """
    config, changes = folder.resolve_config(origin.settings_for(folder, given) if origin else given)
    tasks = None if needs_tasks(config) else load_tasks(config.tasks)
    has_model_in_store = await _check_before_downloads(config, say, bool(origin))
    with folder.claim():
        # Test the monitor's port after locking the folder, so a run already live here is not reported as a busy port.
        if config.monitor.with_run and config.monitor.port:
            listen_for_browsers(config.monitor).close()
        for change in changes:
            say(f"Config changed, {change}")
        await prepare(config, folder, say)
        tasks = tasks or load_tasks(config.tasks)
        say(f"Model {config.model.name}; {len(tasks.train)} training tasks, {len(tasks.held_out)} held out")
        if latest_version(open_store(config)) is None:
            await require_a_passing_reference(config, tasks.train, say)
        if not has_model_in_store:
            model = await anyio.to_thread.run_sync(fetch_model, config.initial_model, abandon_on_cancel=True)
        async with _local_broker(folder, config.kafka, say) as broker:
            live = live_config(config, broker)
            if origin:
                await origin.copy_into(live, say)
            async with join_run(live, "run") as bus, incident_log(live, bus.run_id) as record:
                folder.save_config(config)
                for change in changes:
                    record("run", "config", f"Config changed: {change.partition(':')[0]}")  # Values may hold secrets.
                if task_change := await announce_tasks(bus, tasks):
                    say(task_change)
                if has_model_in_store:
                    model = await model_for_resume(config, bus.store, folder, say)
                    await _check_model(config, model, say)
                say(f"Kafka at {live.kafka.bootstrap_servers}, topics {bus.topic_name('*')}")
                say(f"Logs in {folder.path / 'logs'}")
                record("run", "started", "The run was started")
                async with supervise(folder, live, broker, say, record) as services:
                    summary = await _train_and_watch(live, folder, model, tasks, bus.read_only, services, say)
    say(f"To see the dashboard again: swe-events monitor {shlex.quote(str(folder.path))}")
    return summary


async def _check_before_downloads(config: Config, say: Say, is_fork: bool) -> bool:
    """Fail early on a bad objective, metrics sink, harness, store, grader, broker, model or device map.

    Returns whether a store has the model already. Its folder and the hub are then not needed, and not looked at.
    """
    Objective.from_config(config)
    if config.monitor.with_run:
        sinks_named_in(config.monitor)
    for harness in config.programs():
        Program.of(harness, config.tasks.import_path)
    open_store(config).check()
    async with open_grader(config):
        pass
    if config.kafka.bootstrap_servers:
        await probe(config.kafka)
    if is_fork or latest_version(open_store(config)) is not None:
        return True
    model_folder = await anyio.to_thread.run_sync(check_model, config.model.name, abandon_on_cancel=True)
    await _check_model(config, model_folder, say)
    return False


async def _check_model(config: Config, model_folder: Path, say: Say) -> None:
    check_trust(model_folder, trust_remote_code=config.model.trust_remote_code)
    await anyio.to_thread.run_sync(check_devices, config, model_folder, say, abandon_on_cancel=True)


async def _train_and_watch(
    config: Config, folder: RunFolder, model: Path, tasks: TaskSet, bus: Bus, services: Supervisor, say: Say
) -> dict[str, Any]:
    """Train, with a dashboard if the config asks for one, and say what holds the run up."""
    if config.monitor.with_run:
        port = config.monitor.port or free_ports(1)[0]
        token = monitor_token(config.monitor)
        services.start(launches.monitor(folder, port, token))
        say(f"Dashboard at {page_url(config.monitor.host, port, token)}")
    stalls = StallReporter(bus, training_settings(config), say)
    repairing = anyio.Lock()
    async with anyio.create_task_group() as background:
        background.start_soon(stalls.keep_reporting)
        background.start_soon(
            repair_once_the_trainer_is_done, bus, folder, lambda: services.has_finished("trainer"), repairing, say
        )
        summary = await _train(config, folder, model, tasks, bus, services, stalls, say)
        async with repairing:
            background.cancel_scope.cancel()
    if config.monitor.with_run and summary["after"]:
        await anyio.sleep(_LAST_LOOK_S)
    return summary


@asynccontextmanager
async def _local_broker(folder: RunFolder, config: KafkaConfig, say: Say) -> AsyncIterator[Broker | None]:
    """Run a local Kafka broker in the run's folder, or yield None if the config names an external broker."""
    if config.bootstrap_servers:
        yield None
    else:
        async with folder.own_broker(config.maven_mirror, say) as broker:
            yield broker


async def _train(
    config: Config,
    folder: RunFolder,
    model: Path,
    tasks: TaskSet,
    bus: Bus,
    services: Supervisor,
    stalls: StallReporter,
    say: Say,
) -> dict[str, Any]:
    """Start the services and follow training to its end, evaluating before, after and every `eval.every` steps."""

    async def evaluate(version: int) -> Evaluation | None:
        with stalls.evaluating():
            return await _evaluate(config, tasks, bus, version, say)

    served: dict[str, int | None] = {}
    async with bus.read("status", from_end=True) as statuses:
        services.start(launches.trainer(config, folder))
        # SGLang builds its layers for the format it first loads. If the run publishes another, start it on a version.
        if config.devices.engines and (config.model.quantization or read_config(model).get("quantization_config")):
            model = folder.scratch / "published"
            await wait_for_first_version(bus.store)
            await anyio.to_thread.run_sync(write_version, bus.store, read_manifest(bus.store).version, model)
        services.start(*launches.engines(config, folder, model))
        services.start(launches.service("controller", folder), launches.worker(folder))
        # Wait for the new controller to report on the engines. Until then, an engine may hold another run's weights.
        await _wait_for_engines(statuses, served, 0)
        before = await evaluate(0)
        async with bus.read("steps", "decisions") as reader:
            steps = _StepFollower(config.steps, reader, services, say)
            await steps.catch_up()
            for last_step in _evaluated_steps(config, tasks, steps.done):
                services.start(launches.feeder(folder, last_step))
                await steps.show_until(last_step)
                await services.stop_one("feeder")
                version = read_manifest(bus.store).version
                await _wait_for_engines(statuses, served, version)
                try:
                    await evaluate(version)
                except* VersionChanged:  # In a resumed run, tasks already queued can carry training past `last_step`.
                    say(f"Training went on, so measure it with: swe-events eval RUN --version {version} --record")
            services.start(launches.feeder(folder, config.steps))
            await steps.show_until(config.steps)
        await services.wait_for_exit("trainer")
        final = read_manifest(bus.store)
        await _wait_for_engines(statuses, served, final.version)
    after = await evaluate(final.version)
    if before and after:
        for line in progress.compare(before, after):
            say(line)
    return {
        "step": final.step,
        "version": final.version,
        "before": before.model_dump() if before else None,
        "after": after.model_dump() if after else None,
    }


async def _wait_for_engines(statuses: Reader, served: dict[str, int | None], version: int) -> None:
    """Wait until some engine reports `version` or a later one, and none reports an earlier one.

    `served` maps each engine to the version that it last reported, and is updated in place.
    """
    while min((reported for reported in served.values() if reported is not None), default=-1) < version:
        for record in await statuses.poll():
            assert isinstance(record.event, EngineStatus)
            served[record.event.engine] = record.event.version


def _evaluated_steps(config: Config, tasks: TaskSet, done: int) -> list[int]:
    """The steps at which to pause and evaluate: multiples of `eval.every` from `done` on, except the last step."""
    every = config.eval.every
    if not (every and config.eval.samples and tasks.held_out):
        return []
    return [step for step in range(every, config.steps, every) if step >= done]


class _StepFollower:
    """Prints a line for each training step. Between steps, it prints why the first few episodes were dropped."""

    def __init__(self, total: int, reader: Reader, services: Supervisor, say: Say) -> None:
        self.done = 0
        """The last step that the trainer has finished."""
        self._total = total
        self._reader = reader
        self._services = services
        self._say = say

    async def catch_up(self) -> None:
        """Skip the steps that are already in the log, and say where the run resumes."""
        async for record in self._reader.backlog():
            if isinstance(record.event, Step):
                self.done = max(self.done, record.event.step)
        if self.done >= self._total:
            self._say(f"All {self.done} steps are done; raise --steps for more")
        elif self.done:
            self._say(f"Resuming after step {self.done}")

    async def show_until(self, last_step: int) -> None:
        """Print progress until the trainer has finished `last_step`."""
        lines = progress.StepLines(self._total)
        headings = f"{progress.HEADINGS}\n"
        drops = 0
        while self.done < last_step:
            for record in await self._reader.poll():
                event = record.event
                if isinstance(event, Step) and event.step > self.done:
                    self._say(headings + lines.line(event))
                    self._services.note_progress()
                    self.done = event.step
                    headings = ""
                    drops = 0
                elif isinstance(event, Dropped) and event.reason not in ("superseded", EQUAL_REWARDS):
                    drops += 1
                    if drops <= _DROPS_SHOWN:
                        self._say(f"Dropped from group {event.group} as {event.reason}: {event.detail!r}")


async def _evaluate(config: Config, tasks: TaskSet, bus: Bus, version: int, say: Say) -> Evaluation | None:
    """Print and return a version's held-out evaluation, running it first unless its result is already in the store.

    Returns None if evaluation is off, or if there is no stored result and training has moved past this version.
    """
    if not config.eval.samples or not tasks.held_out:
        return None
    key = evaluation_key(config, tasks, version)
    if bus.store.size(key) is None:
        if (latest_version(bus.store) or 0) != version:
            say(f"The engine is past version {version}; measure it with: swe-events eval RUN --version {version}")
            return None
        say(f"Evaluating version {version}")
        async with agent_for_run(config, bus.store) as agent:
            outcomes = await sample_held_out(agent, config, tasks, version, progress.counter(say))
        record_evaluation(bus.store, config, tasks, version, outcomes)
    evaluation = read_document(bus.store, key, Evaluation)
    for line in progress.describe(evaluation):
        say(line)
    return evaluation
