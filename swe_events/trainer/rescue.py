"""Getting engines past damage in the store, while the run goes on.

The trainer holds the newest version's weights. If a controller cannot build that version from the store, the trainer
stores it whole, as a snapshot, so that no older object is needed.
"""

import math
import time

import anyio
import anyio.to_thread

from swe_events.bus import Bus
from swe_events.events import Incident
from swe_events.trainer.rank import TrainerRank

_CHECK_EVERY_S = 5
_SETTLE_S = 15
"""Complaints in this time after a snapshot are ignored, as the controller may not have seen it yet."""


async def keep_newest_version_readable(bus: Bus, trainer: TrainerRank, ranks_are_free: anyio.Lock) -> None:
    """Run until cancelled. `ranks_are_free` is held by whoever gives the trainer's ranks a command."""
    stored_at = -math.inf
    is_wanted = False
    async with bus.read("incidents", from_end=True) as reader:
        while True:
            events = [record.event for record in await reader.poll(_CHECK_EVERY_S)]
            has_complaint = any(isinstance(event, Incident) and event.is_about_unreadable_weights for event in events)
            is_wanted = is_wanted or (has_complaint and time.monotonic() - stored_at > _SETTLE_S)
            if not (is_wanted or await anyio.to_thread.run_sync(trainer.has_lost_newest_manifest)):
                continue
            async with ranks_are_free:
                version = await anyio.to_thread.run_sync(trainer.store_newest_whole)
            if version is not None:
                is_wanted = False
                stored_at = time.monotonic()
                detail = (
                    f"Version {version} is now stored whole, so the run goes on. "
                    "To rebuild older versions: swe-events store repair RUN"
                )
                await bus.publish(Incident(run_id=bus.run_id, service="trainer", kind="repaired", detail=detail))
