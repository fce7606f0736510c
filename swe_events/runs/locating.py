"""Turn a command's RUN argument (a run's folder or its config, live or stopped) into a config and a broker.

A `Bus` is a connection to the run's Kafka topics (its log) and its object store. `overrides` are `--set` assignments.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import anyio

from swe_events.bus import Bus, watch_run
from swe_events.config import Config, load_config
from swe_events.config.loading import config_file, with_settings
from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError
from swe_events.runs.downloads import Say
from swe_events.runs.folder import BorrowedBroker, RunFolder

Result = TypeVar("Result")


def config_of(run: Path | None, overrides: Iterable[str] = ()) -> Config:
    """Load a run's config. For a live run, it has the addresses in use, so a service started by hand can join."""
    if run is None:
        return load_config(None, overrides)
    file = config_file(run)
    folder = RunFolder(file.parent)
    if file == folder.config_file and folder.is_live:
        file = folder.live_config_file
    return load_config(file, overrides)


def require_broker(run: Path, config: KafkaConfig) -> None:
    """Raise unless the config names a broker, or the run's folder has a local one."""
    folder = RunFolder(config_file(run).parent)
    if not (config.bootstrap_servers or (folder.path / "kafka").is_dir() or folder.is_live):
        raise RunError(
            f"{run} has no broker of its own yet, and names none; start the run, or set kafka.bootstrap_servers"
        )


@asynccontextmanager
async def reach_broker(run: Path, overrides: Iterable[str], say: Say) -> AsyncIterator[Config]:
    """Yield the run's config with its broker's address. A stopped local broker is started for the block."""
    async with _reach(run, overrides, say) as (config, _):
        yield config


@asynccontextmanager
async def watch(run: Path, overrides: Iterable[str], say: Say) -> AsyncIterator[Bus]:
    """Yield a read-only bus on the run's log. A stopped local broker is started for the block."""
    async with reach_broker(run, overrides, say) as config, watch_run(config) as bus:
        yield bus


async def watch_until_done(
    run: Path, overrides: Sequence[str], say: Say, work: Callable[[Bus], Awaitable[Result]]
) -> Result:
    """Run `work` on a read-only bus and return its result, starting over whenever the broker moves.

    This is for long reads. A local broker changes address when its run stops or resumes, and `work` is then cancelled
    and called again.
    """
    while True:
        async with _reach(run, overrides, say) as (config, borrowed), anyio.create_task_group() as tasks:
            if borrowed:
                tasks.start_soon(cancel_when, borrowed.is_over, tasks.cancel_scope)
            async with watch_run(config) as bus:
                result = await work(bus)
            tasks.cancel_scope.cancel()
            return result


async def cancel_when(is_over: Callable[[], bool], scope: anyio.CancelScope) -> None:
    while not is_over():
        await anyio.sleep(0.2)
    scope.cancel()


@asynccontextmanager
async def _reach(run: Path, overrides: Iterable[str], say: Say) -> AsyncIterator[tuple[Config, BorrowedBroker | None]]:
    """Yield the config with its broker's address, and the run folder's local broker (None if the config names one)."""
    config = load_config(run, overrides)
    folder = RunFolder(config_file(run).parent)
    if config.kafka.bootstrap_servers:
        yield config, None
        return
    require_broker(run, config.kafka)
    async with folder.borrow_broker(config.kafka.maven_mirror, say) as borrowed:
        yield with_settings(config, {"kafka.bootstrap_servers": borrowed.address}), borrowed
