"""Fixed end offsets for all of a run's Kafka topics, which give a consistent view while they are still growing."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Self

from swe_events.bus import Bus
from swe_events.bus.topics import partitions_of

ORDER = (
    *("dead-letters", "status", "steps", "weights", "decisions"),
    *("trajectories", "masks", "routing", "turns", "tasks", "findings", "candidates", "heartbeats", "incidents"),
)
"""The order in which to read the topics' end offsets.

A record refers only to older records, in topics later in this list. Those topics' end offsets are read later, so if a
record is within the bounds, every record that it refers to is within the bounds too.
"""


@dataclass(frozen=True)
class LogBounds:
    """The end offsets of a run's topics, and a way to read the records before them."""

    bus: Bus
    ends: dict[str, list[int]]
    """By topic, each partition's end offset (exclusive)."""

    @classmethod
    async def take(cls, bus: Bus) -> Self:
        """Read the current end offsets, one topic at a time in `ORDER`."""
        partitions = await partitions_of(bus.kafka, [bus.topic_name(topic) for topic in ORDER])
        ends = {}
        for topic in ORDER:
            of_topic = [partition for partition in partitions if partition.topic == bus.topic_name(topic)]
            offsets = await bus.end_offsets(of_topic)
            ends[topic] = [offsets[partition] for partition in sorted(offsets)] or [0]
        return cls(bus, ends)

    async def messages(self, topic: str) -> AsyncGenerator[Any, None]:
        """Yield a topic's undecoded records within the bounds, in order within each partition.

        A caller that may stop early must wrap this in `aclosing`.
        """
        ends = self.ends[topic]
        if any(ends):
            async with self.bus.read(topic, wait_ms=10) as reader:
                async for message in reader.raw():
                    if message.offset < ends[message.partition]:
                        yield message
                    elif len(ends) == 1:
                        return
