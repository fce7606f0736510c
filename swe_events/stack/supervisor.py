"""Starting the services of one run, restarting those that die, and stopping them in order."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from swe_events.config import Config
from swe_events.config.loading import to_toml, with_settings
from swe_events.errors import SUPERVISED
from swe_events.files import write_text
from swe_events.stack.broker import Broker
from swe_events.stack.child import Child, free_ports
from swe_events.stack.downloads import Say
from swe_events.stack.run_folder import RunFolder

TRAINER_GRACE_S = 120
"""To finish its step and write a checkpoint. If it is killed instead, the log makes up for both."""
_GRACE_S = 10


class Supervisor:
    def __init__(self, folder: RunFolder, say: Say) -> None:
        self._folder = folder
        self._say = say
        self._services: dict[str, Child] = {}

    def start(self, *services: str) -> None:
        environment = {
            SUPERVISED: "1",
            "TMPDIR": str(self._folder.scratch),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._folder.scratch.mkdir(exist_ok=True)
        for name in services:
            command = [sys.executable, "-P", "-m", "swe_events", name, str(self._folder.live_config_file.resolve())]
            self._services[name] = Child(name, command, self._folder.path / "logs" / f"{name}.jsonl", environment)

    async def wait_for_exit(self, name: str) -> None:
        while self._services[name].exit_code != 0:
            await anyio.sleep(0.1)

    async def watch(self, broker: Broker | None) -> None:
        while True:
            for child in [*self._services.values(), *([broker.process] if broker else [])]:
                if (code := child.exit_code) is not None and (child.name, code) != ("trainer", 0):
                    child.restart()
                    self._say(f"The {child.name} stopped with exit code {code}, and was started again")
            await anyio.sleep(0.2)

    async def stop(self) -> None:
        for child in self._services.values():
            child.ask_to_stop()
        for child in self._services.values():
            await child.stop(TRAINER_GRACE_S if child.name == "trainer" else _GRACE_S)


@asynccontextmanager
async def supervise(folder: RunFolder, config: Config, broker: Broker | None, say: Say) -> AsyncIterator[Supervisor]:
    """`config` is the live one. A service that cannot be kept up ends the block with its cause."""
    write_text(folder.live_config_file, to_toml(config, folder.path))
    supervisor = Supervisor(folder, say)
    try:
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(supervisor.watch, broker)
            yield supervisor
            watchers.cancel_scope.cancel()
    finally:
        await supervisor.stop()


def live_config(config: Config, broker: Broker | None) -> Config:
    """The config with what is chosen anew at each start: addresses, and each role's share of the cores."""
    cores = len(os.sched_getaffinity(0))
    engine_cores = 0 if config.engine.urls else cores // 2
    return with_settings(
        config,
        {
            "kafka.bootstrap_servers": broker.address if broker else config.kafka.bootstrap_servers,
            "engine.port": config.engine.port or free_ports(1)[0],
            "engine.threads": config.engine.threads or max(1, engine_cores),
            "trainer.threads": config.trainer.threads or cores - engine_cores,
        },
    )
