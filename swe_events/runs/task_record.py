"""Keeping a run's task set on record, so that a change to it is announced like a change of config."""

import xxhash

from swe_events.bus import Bus
from swe_events.events import Incident
from swe_events.tasks.splits import TaskSet

_CHANGE = " -> "


async def announce_tasks(bus: Bus, tasks: TaskSet) -> str | None:
    """Record the task set as an incident, unless it is the last one on record. Returns a line if it has changed."""
    held_out = tasks.held_out + tasks.unseen
    hashes = [" ".join(sorted(task.content_hash() for task in split)) for split in (tasks.train, held_out)]
    digest = xxhash.xxh32_hexdigest("/".join(hashes).encode())
    now = f"{len(tasks.train)} training tasks and {len(held_out)} held out (hash {digest})"
    incidents = await bus.history("incidents")
    earlier = [event.detail for event in incidents if isinstance(event, Incident) and event.kind == "tasks"]
    before = earlier[-1].rpartition(_CHANGE)[2] if earlier else None
    if before == now:
        return None
    detail = f"Tasks changed, {before}{_CHANGE}{now}" if before else now
    await bus.publish(Incident(run_id=bus.run_id, service=bus.service, kind="tasks", detail=detail))
    return detail if before else None
