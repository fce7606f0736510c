"""Start the services of one run, restart those that die, and stop them in order."""

import os
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from swe_events.bus.clients import probe
from swe_events.config import Config
from swe_events.config.loading import to_toml, with_settings
from swe_events.errors import RunError
from swe_events.files import write_text
from swe_events.launcher.incidents import Record
from swe_events.launcher.launches import Launch
from swe_events.runs.broker import Broker
from swe_events.runs.child_process import ChildProcess, free_ports
from swe_events.runs.downloads import Say
from swe_events.runs.folder import RunFolder

_GRACE_S = 10
_QUIET_STOP_S = 3
"""A stop that takes longer than this says what it waits for."""
_MIN_FREE_DISK_BYTES = 16 << 20


class Supervisor:
    """Runs a run's services as child processes, and restarts them and the local broker when they exit."""

    def __init__(self, folder: RunFolder, config: Config, broker: Broker | None, say: Say, record: Record) -> None:
        self._broker = broker.process if broker else None
        self._kafka = config.kafka
        self._trainer_grace_s = config.trainer.stop_grace_s
        self._record = record
        self._disk_timeout_s = config.store.timeout_s
        self._folder = folder
        self._say = say
        self._services: dict[str, ChildProcess] = {}

    def start(self, *launches: Launch) -> None:
        self._folder.scratch.mkdir(exist_ok=True)
        for name, command, environment, log in launches:
            self._services[name] = ChildProcess(name, command, self._folder.path / "logs" / log, environment)

    async def stop_one(self, name: str) -> None:
        """Stop a service, and no longer restart it."""
        await self._services.pop(name).stop(_GRACE_S)

    async def wait_for_exit(self, name: str) -> None:
        """Wait until a service exits with code 0, through any restarts."""
        while not self.has_finished(name):
            await anyio.sleep(0.1)

    def has_finished(self, name: str) -> bool:
        return name in self._services and self._services[name].exit_code == 0

    def note_progress(self) -> None:
        """Reset each child's restart count after a training step, so the restart limit applies only between steps."""
        for child in self._children():
            child.reset_restarts()

    async def watch(self) -> None:
        """Keep restarting each child that exits, except a finished trainer. Raises if a restart cannot help."""
        while True:
            for child in self._children():
                if child.exit_code is not None and (child.name, child.exit_code) != ("trainer", 0):
                    await self._wait_for_disk_space()
                    if child in self._children():  # It may have been stopped on purpose during the wait.
                        self._restart(child)
            await anyio.sleep(0.2)

    def _children(self) -> list[ChildProcess]:
        return [*filter(None, [self._broker]), *self._services.values()]

    async def _wait_for_disk_space(self) -> None:
        """If the run's disk is full, wait up to `store.timeout_s` for space. Raise if it is still full."""

        def is_full() -> bool:
            return shutil.disk_usage(self._folder.path).free < _MIN_FREE_DISK_BYTES

        if is_full():
            self._say(f"The disk of {self._folder.path} is full; waiting {self._disk_timeout_s:g} s for room")
            with anyio.move_on_after(self._disk_timeout_s):
                while is_full():
                    await anyio.sleep(0.5)
                return
            raise RunError(f"the disk of {self._folder.path} is full; make room, and the same command resumes the run")

    def _restart(self, child: ChildProcess) -> None:
        """Restart a child, and raise if that fails. For the monitor, go on without it instead of raising."""
        code = child.exit_code
        cause = child.cause()
        try:
            child.restart()
        except RunError as error:
            if child.name != "monitor":
                raise
            del self._services[child.name]
            self._say(f"Going on without a dashboard, as {error}")
        else:
            message = f"The {child.name} stopped with exit code {code}, and was started again"
            self._say(message)
            self._record(child.name, "restarted", f"{message}: {cause}" if cause else message)

    async def stop(self) -> None:
        """Signal every service at once, and kill those that outlast their time. A broker that works is left running."""
        started = time.monotonic()
        for child in self._services.values():
            child.ask_to_stop()
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as waits:
                for child in self._services.values():
                    grace_s = self._trainer_grace_s if child.name == "trainer" else _GRACE_S
                    waits.start_soon(self._wait_or_kill, child, started + grace_s)
                waits.start_soon(self._kill_a_hung_broker)

    async def _wait_or_kill(self, child: ChildProcess, deadline: float) -> None:
        announce_at = time.monotonic() + _QUIET_STOP_S
        while child.exit_code is None and time.monotonic() < deadline:
            if time.monotonic() > announce_at:
                task = "to finish its step and save" if child.name == "trainer" else "to exit"
                self._say(f"Waiting up to {deadline - time.monotonic():.0f} s for the {child.name} {task}")
                announce_at = deadline
            await anyio.sleep(0.05)
        if child.exit_code is None:
            self._say(f"The {child.name} did not stop in time, and was killed. The log has all that it had done.")
            child.kill()

    async def _kill_a_hung_broker(self) -> None:
        """It has flushed whatever it acknowledged, and each client's goodbye to it would take seconds."""
        if self._broker and self._broker.exit_code is None:
            with anyio.move_on_after(2 * _QUIET_STOP_S), suppress(RunError):
                await probe(self._kafka)
                return
            self._say("The broker does not answer, and was killed")
            self._broker.kill()


@asynccontextmanager
async def supervise(
    folder: RunFolder, config: Config, broker: Broker | None, say: Say, record: Record = lambda *_: None
) -> AsyncIterator[Supervisor]:
    """Write `config` as the run's live config, and yield a supervisor whose services stop when the block ends.

    The live config is the file that the services read. If a service cannot be restarted, the block is cancelled and
    the service's error is raised.
    """
    write_text(folder.live_config_file, to_toml(config, folder.path))
    supervisor = Supervisor(folder, config, broker, say, record)

    async def watch_and_stop() -> None:
        # Stopping here overlaps the block's own clean-up, which is slow if the broker hangs.
        try:
            await supervisor.watch()
        finally:
            watchers.cancel_scope.cancel()
            await supervisor.stop()

    async with anyio.create_task_group() as watchers:
        watchers.start_soon(watch_and_stop)
        yield supervisor
        watchers.cancel_scope.cancel()


def live_config(config: Config, broker: Broker | None) -> Config:
    """Fill in the settings that are chosen at each start: addresses, and the engine's and trainer's CPU threads."""
    cores = len(os.sched_getaffinity(0))
    engine_cores = 0 if config.engine.urls else cores // 2
    port, *sglang_ports = free_ports(1 + len(config.devices.engines))
    engine_share = engine_cores // max(1, sum(map(len, config.devices.engines)))
    trainer_share = (cores - engine_cores) // max(1, len(config.devices.trainer))
    # `borrowed_threads` are extra threads that the engine uses while the trainer is idle.
    has_thread_settings = config.engine.threads or config.engine.borrowed_threads is not None
    borrowed_threads = config.engine.borrowed_threads if has_thread_settings else cores - max(1, engine_cores)
    return with_settings(
        config,
        {
            "kafka.bootstrap_servers": broker.address if broker else config.kafka.bootstrap_servers,
            "engine.port": config.engine.port or port,
            "engine.urls": config.engine.urls or [f"http://127.0.0.1:{number}" for number in sglang_ports],
            "engine.threads": config.engine.threads or max(1, engine_share),
            "engine.borrowed_threads": borrowed_threads,
            "trainer.threads": config.trainer.threads or max(1, trainer_share),
        },
    )
