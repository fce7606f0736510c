"""The weight controller: keeps a cluster's engines on the newest published weight version.

It works through nodes, one for each machine with engines, which download the weights and update those engines.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import structlog

from swe_events.bus import join_run
from swe_events.bus.heartbeats import heartbeats
from swe_events.bus.notifications import notifications
from swe_events.bus.outbox import outbox
from swe_events.config import Config
from swe_events.engines.discovery import Discovery
from swe_events.engines.http import cluster_client
from swe_events.events import EngineStatus, Incident
from swe_events.service import health
from swe_events.store import Store
from swe_events.weight_sync.coordinator import Coordinator
from swe_events.weight_sync.node import EngineReport, Node, open_local_node
from swe_events.weight_sync.remote import RemoteNode

log = structlog.get_logger(__name__)


async def serve(config: Config) -> None:
    """Update the engines on each `weights` event or poll interval, and publish their status, until cancelled."""
    health.not_ready("no engine has been given a version yet")
    instance = secrets.token_hex(8)
    serving = set[str]()
    async with (
        join_run(config, "controller") as bus,
        notifications(bus, "weights", config.controller.poll_s) as wait_for_event,
        outbox(bus) as send,
        heartbeats(bus),
        _open_nodes(config, bus.store) as nodes,
        anyio.create_task_group() as tasks,
    ):

        def report(engine: EngineReport) -> None:
            log.info("engine status", **dict(engine))
            if engine.error:
                serving.discard(engine.engine)
            else:
                serving.add(engine.engine)
            if serving:
                health.ready()
            else:
                health.not_ready(f"no engine is current: {engine.error}")
            send(
                EngineStatus(run_id=bus.run_id, cluster=config.controller.cluster, controller=instance, **dict(engine))
            )

        def report_damage(problem: str) -> None:
            log.error("damaged weights", problem=problem)
            send(Incident(run_id=bus.run_id, service="controller", kind="damaged", detail=problem))

        coordinator = Coordinator(config, bus.store, tasks, report, report_damage)
        while True:
            coordinator.wake(await nodes.clients())
            await wait_for_event()
            coordinator.check_progress()


@asynccontextmanager
async def _open_nodes(config: Config, store: Store) -> AsyncIterator[Discovery[Node]]:
    """Discover the cluster's `node` services. If the config lists none, run one node in this process."""
    if config.controller.nodes:
        async with cluster_client(config.controller.node_timeout_s, admin=True) as http:
            yield Discovery(config.controller.nodes, lambda url: RemoteNode(url, http))
    else:
        async with open_local_node(config, store) as node:
            yield Discovery([node.url], lambda _: node)
