"""Reading topics whole and in order, as the trainer, the feeder and monitors do."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio
from aiokafka import TopicPartition

from swe_events.bus.clients import broker_deadline
from swe_events.bus.records import Position, Record
from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError


class Reader:
    def __init__(self, consumer: Any, kafka: KafkaConfig, decode: Callable[[Any], Awaitable[Record | None]]) -> None:
        self._consumer = consumer
        self._kafka = kafka
        self._decode = decode
        self._partitions: list[Any] = []

    async def poll(self, timeout_s: float = 1) -> list[Record]:
        """The next records, or none if none came in time. An absent broker looks like a quiet one."""
        # Iterating over the consumer would skip an oversized record silently, and `getone` is unsafe to cancel.
        fetched = await self._consumer.getmany(timeout_ms=int(timeout_s * 1000), max_records=1000)
        decoded = [await self._decode(message) for messages in fetched.values() for message in messages]
        return [record for record in decoded if record]

    async def backlog(self) -> AsyncIterator[Record]:
        """Every record up to where the topics end now, and perhaps a few later ones."""
        for partition, end in (await self._end_offsets()).items():
            while await self._consumer.position(partition) < end:
                with broker_deadline(self._kafka):
                    records: list[Record] = []
                    while not records and await self._consumer.position(partition) < end:
                        records = await self.poll()
                for record in records:
                    yield record

    async def follow(self) -> AsyncIterator[Record]:
        while True:
            for record in await self.poll():
                yield record

    async def assign(self, partitions: list[Any], from_end: bool) -> None:
        self._partitions = partitions
        with broker_deadline(self._kafka):
            self._consumer.assign(partitions)
            await (self._consumer.seek_to_end if from_end else self._consumer.seek_to_beginning)(*partitions)

    async def resume_at(self, topic: str, position: Position) -> None:
        partition = TopicPartition(topic, position.partition)
        message = await self._peek(partition, position.offset)
        record = message and await self._decode(message)
        if not record or record.position != position:
            raise RunError(
                f"{topic} no longer holds record {position.id} at offset {position.offset}: "
                "the log lost its tail or was replaced; restore the broker's data, or start a new run"
            )

    async def first_headers(self) -> dict[str, bytes]:
        partition = self._partitions[0]
        message = await self._peek(partition, await self._consumer.position(partition))
        return dict(message.headers) if message else {}

    async def _peek(self, partition: Any, offset: int) -> Any | None:
        """The message at this offset, which stays the next to be read."""
        if offset >= (await self._end_offsets()).get(partition, 0):
            return None
        self._consumer.seek(partition, offset)
        with broker_deadline(self._kafka):
            while not (fetched := await self._consumer.getmany(partition, timeout_ms=1000, max_records=1)):
                await anyio.sleep(0)
        self._consumer.seek(partition, offset)
        return fetched[partition][0]

    async def _end_offsets(self) -> dict[Any, int]:
        with broker_deadline(self._kafka):
            return dict(await self._consumer.end_offsets(self._partitions))
