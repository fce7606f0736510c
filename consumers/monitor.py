"""The monitor: serves a run's dashboard and metrics from its event log, and never writes to the log."""

import os
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial

import anyio
import anyio.to_thread
import structlog
from aiokafka.errors import KafkaError

from swe_events.bus import Bus
from swe_events.bus.clients import probe
from swe_events.config import Config
from swe_events.errors import SUPERVISED, RunError, one_line, root_cause
from swe_events.files import cache_folder
from swe_events.monitoring.address import listen_for_browsers, monitor_token, page_url
from swe_events.monitoring.app import monitor_app
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.index import Index, open_index
from swe_events.monitoring.sinks import feed, sinks_named_in
from swe_events.monitoring.state import MonitorState
from swe_events.service.http import serve_http

log = structlog.get_logger(__name__)


Watch = Callable[[Callable[[Bus], Awaitable[None]]], Awaitable[None]]
"""Runs a function on a connection to the run, and runs it again whenever the run's local broker changes address."""


async def serve(config: Config, watch: Watch, compared: Sequence[Watch] = ()) -> None:
    """Serve the dashboard and feed the metric sinks until cancelled. The `compared` runs' curves are drawn too."""
    state = MonitorState(config.monitor)
    others = [MonitorState(config.monitor) for _ in compared]
    sinks = sinks_named_in(config.monitor)
    token = monitor_token(config.monitor)
    index_folder = config.monitor.index_dir or cache_folder() / "monitor"
    with listen_for_browsers(config.monitor) as listener:
        if SUPERVISED not in os.environ:
            if config.kafka.bootstrap_servers:
                await probe(config.kafka)
            print(f"Dashboard at {page_url(config.monitor.host, listener.getsockname()[1], token)}", flush=True)
        with ExitStack() as indexes:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(serve_http, monitor_app(state, others, token), listener)
                for name, sink in sinks.items():
                    tasks.start_soon(feed, name, sink, state)
                index_of = cache(lambda run_id: indexes.enter_context(open_index(index_folder, run_id)))
                for other_watch, other in zip(compared, others, strict=True):
                    tasks.start_soon(_keep_following, other_watch, other, index_of, True)
                await _keep_following(watch, state, index_of, False)


async def _keep_following(
    watch: Watch, state: MonitorState, index_of: Callable[[str], Index], curves_only: bool
) -> None:
    """Read a run's events into `state`. While the run or its broker is absent, keep the reason there."""

    async def follow(bus: Bus) -> None:
        run = FollowedRun(bus, index_of(bus.run_id), curves_only=curves_only)
        try:
            await run.follow(partial(state.attach, run))
        finally:
            state.detached = state.detached or "Reading the log again"

    while True:
        try:
            await watch(follow)
        except Exception as error:
            cause = root_cause(error)
            if not isinstance(cause, RunError | KafkaError | OSError | sqlite3.OperationalError):
                raise
            if state.detached != one_line(cause):
                log.warning("waiting for the run", reason=one_line(cause))
            state.detached = one_line(cause)
        await anyio.sleep(1)
