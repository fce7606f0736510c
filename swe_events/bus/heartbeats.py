"""Sending a service's heartbeats, by which a process that has died or hangs is named."""

import os
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from swe_events.bus.connection import Bus
from swe_events.errors import SUPERVISED, Outage, one_line, root_cause
from swe_events.events import Heartbeat, Incident
from swe_events.events.operations import HEARTBEAT_S, Workload
from swe_events.service import activity

_SAMPLES = 20
_FAREWELL_S = 1


@asynccontextmanager
async def heartbeats(bus: Bus, max_tasks: int | None = None, instance: str | None = None) -> AsyncIterator[None]:
    """Send heartbeats during the block. A rollout worker gives `max_tasks`, and so reports its workload too.

    Unless `swe-events run` supervises the service and does so, its start and any failure are recorded as incidents.
    """
    instance = instance or f"{socket.gethostname()}/{os.getpid()}"
    records_incidents = SUPERVISED not in os.environ

    def heartbeat(workload: Workload | None = None, is_last: bool = False) -> Heartbeat:
        return Heartbeat(run_id=bus.run_id, service=bus.service, instance=instance, workload=workload, is_last=is_last)

    def incidents(kind: str, detail: str) -> list[Incident]:
        return [Incident(run_id=bus.run_id, service=bus.service, kind=kind, detail=detail)] * records_incidents

    async def keep_sending() -> None:
        while True:
            if max_tasks:
                await bus.publish(heartbeat(await _measure_workload(max_tasks)))
            else:
                await anyio.sleep(HEARTBEAT_S)
                await bus.publish(heartbeat())

    await bus.publish(heartbeat(), *incidents("started", f"The {bus.service} service started as {instance}"))
    failure = []
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_sending)
            yield
            tasks.cancel_scope.cancel()
    except Exception as error:
        failure = incidents("failed", f"The {bus.service} service stopped: {one_line(root_cause(error), 1000)}")
        raise
    finally:
        with anyio.move_on_after(_FAREWELL_S, shield=True), suppress(Outage):
            await bus.publish(heartbeat(is_last=True), *failure)


async def _measure_workload(max_tasks: int) -> Workload:
    """Sample this process's activity for the time between two heartbeats."""
    started = time.monotonic()
    cpu_at_start = time.thread_time()
    totals = Counter[activity.Activity]()
    for _ in range(_SAMPLES):
        await anyio.sleep(HEARTBEAT_S / _SAMPLES)
        totals += activity.in_progress
    return Workload(
        in_engines=totals["in_engines"] / _SAMPLES,
        in_sandboxes=max(0, totals["episodes"] - totals["in_engines"]) / _SAMPLES,
        tasks=totals["tasks"] / _SAMPLES,
        max_tasks=max_tasks,
        cpu_share=(time.thread_time() - cpu_at_start) / (time.monotonic() - started),
    )
