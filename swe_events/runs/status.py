"""Work out a run's status from its Kafka topics alone."""

import time
from dataclasses import asdict
from typing import Any

from swe_events.bus import Bus
from swe_events.bus.records import claimed_id
from swe_events.bus.work_queue import tasks_lag
from swe_events.events import EngineStatus, TrainerStarted, VersionPublished
from swe_events.run_state.diagnosis import diagnose
from swe_events.run_state.engine_registry import EngineRegistry
from swe_events.run_state.ledger import Ledger
from swe_events.run_state.timeline import Timeline
from swe_events.runs.recent import read_recent

_INCIDENT_FIELDS = {"time", "service", "kind", "detail"}


async def read_status(bus: Bus) -> dict[str, Any]:
    """Report the diagnosis, latest incidents, step, version, engines, trajectories, lag and dead letters, as JSON.

    The lag is the rollout workers' consumer lag on `tasks`. Dead letters report records that a service could not use.
    """
    ledger = Ledger()
    # Read steps, then decisions, then trajectories, so that every batch or trajectory referred to is also read.
    steps = await bus.history("steps")
    decisions = await bus.history("decisions")
    for event in [*steps, *decisions]:
        ledger.add(event)
    async with bus.read("trajectories") as reader:
        async for message in reader.raw():
            # Fast path: count a trajectory that is already trained or dropped (nearly all are) without decoding it.
            trajectory_id = claimed_id(message, bus.run_id)
            if trajectory_id and ledger.is_settled(trajectory_id):
                ledger.produce(trajectory_id)
            elif record := await bus.decode(message):
                ledger.add(record.event)
    registry = EngineRegistry()
    for event in await bus.history("status"):
        assert isinstance(event, EngineStatus)
        registry.add(event)
    versions = [event for event in await bus.history("weights") if isinstance(event, VersionPublished)]
    newest = max(versions, key=lambda event: event.version, default=None)
    lag = await tasks_lag(bus)
    starts = [event for event in decisions if isinstance(event, TrainerStarted)]
    timeline = Timeline(starts[-1].settings if starts else None)
    async with read_recent(bus, timeline):
        diagnosis = diagnose(timeline, lag, time.time())
    return {
        "diagnosis": asdict(diagnosis),
        "incidents": [event.model_dump(mode="json", include=_INCIDENT_FIELDS) for event in timeline.incidents],
        "run_id": bus.run_id,
        "name": bus.identity.name,
        "step": ledger.step,
        "version": newest.version if newest else None,
        "checksum": newest.checksum if newest else None,
        "engines": [
            report.model_dump(mode="json", exclude={"schema_version", "id", "run_id"}) for report in registry.engines()
        ],
        "ledger": ledger.counts(),
        "lag": {"tasks": lag},
        "dead_letters": len({event.id for event in await bus.history("dead-letters")}),
    }
