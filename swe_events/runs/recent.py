"""Reading a run's recent past into a timeline, in a time that does not grow with the run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from swe_events.bus import Bus, Reader
from swe_events.run_state.timeline import TOPIC_TAILS, Timeline


@asynccontextmanager
async def read_recent(bus: Bus, timeline: Timeline) -> AsyncIterator[Reader]:
    """Add the ends of the timeline's topics to it, and yield the reader, from which later events can be added."""
    async with bus.read(*TOPIC_TAILS) as reader:
        for partition, offsets in (await reader.ranges()).items():
            tail = TOPIC_TAILS[partition.topic.rpartition(".")[2]]
            reader.seek(partition, max(offsets.start, offsets.stop - tail))
        async for record in reader.backlog():
            timeline.add(record.event)
        yield reader
