"""The weight controller keeps a cluster's engines on the newest published version."""

import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import structlog

from swe_events.bus import Bus, join_run
from swe_events.bus.doorbell import doorbell
from swe_events.bus.outbox import outbox
from swe_events.config import Config
from swe_events.engines.client import connect_engines
from swe_events.engines.cluster import Cluster
from swe_events.errors import RunError

log = structlog.get_logger(__name__)


async def serve(config: Config) -> None:
    async with (
        join_run(config, "controller") as bus,
        doorbell(bus, "weights", config.controller.poll_s) as ring,
        outbox(bus) as report,
        _open_cluster(config, bus) as cluster,
    ):
        last_served = time.monotonic()
        while True:
            for status in await cluster.catch_up():
                log.info("engine status", **status.model_dump(exclude={"schema_version", "id", "run_id", "time"}))
                report(status)
            if (problem := cluster.problem()) is None:
                last_served = time.monotonic()
                await ring()
            elif time.monotonic() - last_served < config.engine.timeout_s:
                await anyio.sleep(0.5)
            else:
                raise RunError(f"no engine has been current for {config.engine.timeout_s:g} s: {problem}")


@asynccontextmanager
async def _open_cluster(config: Config, bus: Bus) -> AsyncIterator[Cluster]:
    if parent := config.controller.staging_dir:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="swe-events-staging-", dir=parent) as staging:
        async with connect_engines(config.engine.addresses, config.engine.timeout_s, admin=True) as engines:
            yield Cluster(config, bus.store, bus.run_id, Path(staging), engines)
