"""Reading whole topics in order, outside any consumer group, as the trainer and the monitor do."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from itertools import islice
from typing import Any

import anyio
from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from swe_events.bus.clients import broker_deadline
from swe_events.bus.records import Position, Record, payload_reference, payload_size
from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError

_MAX_FETCH_RECORDS = 32
"""The most records to take from the consumer at once. This bounds memory: the broker limits only compressed bytes."""
_POLL_BYTES = 32 << 20
LOST_TAIL = "the log lost its tail or was replaced; restore the broker's data, or start a new run"


class Reader:
    """Reads the events of some partitions in offset order, and skips bad records. `Bus.read` opens one."""

    def __init__(
        self,
        consumer: Any,
        kafka: KafkaConfig,
        decode: Callable[[Any], Awaitable[Record | None]],
        end_offsets: Callable[[list[Any]], Awaitable[dict[Any, int]]],
        parallel_payloads: int = 1,
    ) -> None:
        self._parallel_payloads = parallel_payloads
        self._end_offsets = end_offsets
        self._consumer = consumer
        self._kafka = kafka
        self._decode = decode
        self._partitions: list[Any] = []
        self._fetched: deque[Any] = deque()
        """Raw messages. Each is decoded only when it is read, as a small record may refer to a large payload."""
        self._decoded: dict[tuple[str, int, int], Record | None] = {}
        """The records of the latest payloads fetched together, by topic, partition and offset, until they are read."""

    async def poll(self, timeout_s: float = 1) -> list[Record]:
        """Return the next records, or an empty list if none came in time or the broker is down."""
        await self.wait(timeout_s)
        records = []
        size = 0
        while self._fetched and size < _POLL_BYTES:
            size += payload_size(self._fetched[0])
            records.append(await self._next())
        return [record for record in records if record]

    async def wait(self, timeout_s: float) -> None:
        """Wait until there is something to read, or for `timeout_s` at most. Safe to cancel."""
        if self._fetched:
            return
        if not self._partitions:
            await anyio.sleep(timeout_s)
            return
        try:
            # Use `getmany`: iterating the consumer skips an oversized record silently, and `getone` is not cancel-safe.
            fetched = await self._consumer.getmany(timeout_ms=int(timeout_s * 1000), max_records=_MAX_FETCH_RECORDS)
        except OffsetOutOfRangeError as error:
            topics = ", ".join(partition.topic for partition in error.args[0])
            raise RunError(f"{topics} no longer holds records that were read from it: {LOST_TAIL}") from error
        self._fetched.extend(message for messages in fetched.values() for message in messages)

    async def backlog(self) -> AsyncIterator[Record]:
        """Yield every record up to the topics' current end, and perhaps a few more. The caller may stop early."""
        ends = await self._end_offsets(self._partitions)
        while self._fetched or await self._fetch_up_to(ends):
            if record := await self._next():
                yield record

    async def raw(self) -> AsyncGenerator[Any, None]:
        """Like `backlog`, but yield aiokafka's messages undecoded, which is many times faster."""
        ends = await self._end_offsets(self._partitions)
        while self._fetched or await self._fetch_up_to(ends):
            yield self._fetched.popleft()

    async def ranges(self) -> dict[Any, range]:
        """The offsets that each partition holds now."""
        if not self._partitions:
            return {}
        with broker_deadline(self._kafka):
            starts = await self._consumer.beginning_offsets(self._partitions)
        ends = await self._end_offsets(self._partitions)
        return {partition: range(starts[partition], ends[partition]) for partition in self._partitions}

    def seek(self, partition: Any, offset: int) -> None:
        """Continue this partition from `offset`, discarding the messages already fetched from it."""
        self._fetched = deque(message for message in self._fetched if (message.topic, message.partition) != partition)
        self._consumer.seek(partition, offset)

    async def follow(self) -> AsyncIterator[Record]:
        """Yield records as they arrive, for ever."""
        while True:
            for record in await self.poll():
                yield record

    async def assign(self, partitions: list[Any], from_end: bool) -> None:
        """Set the partitions to read, and start at their beginning or their end."""
        self._partitions = partitions
        if not partitions:
            return
        with broker_deadline(self._kafka):
            self._consumer.assign(partitions)
            if from_end:
                await self._consumer.seek_to_end(*partitions)
            else:
                await self._consumer.seek_to_beginning(*partitions)

    async def read_at(self, topic: str, position: Position) -> Record:
        """Read the record at `position`, and continue after it. Raises `RunError` if the log no longer holds it."""
        message = await self._peek(TopicPartition(topic, position.partition), position.offset)
        record = message and await self._next()
        if not isinstance(record, Record) or record.position != position:
            raise RunError(f"{topic} no longer holds record {position.id} at offset {position.offset}: {LOST_TAIL}")
        return record

    async def resume_at(self, topic: str, position: Position) -> None:
        """Check that the log still holds the record at `position`, and make it the next to be read."""
        await self.read_at(topic, position)
        self.seek(TopicPartition(topic, position.partition), position.offset)

    async def first_headers(self) -> dict[str, bytes]:
        """The Kafka headers of the first partition's first record, or {} if there is none. Call before any reading."""
        partition = self._partitions[0]
        with broker_deadline(self._kafka):
            first = await self._consumer.position(partition)
        message = await self._peek(partition, first)
        return dict(message.headers) if message else {}

    async def _next(self) -> Record | None:
        """Decode the next message, and only then remove it from the queue, so a cancelled read loses nothing."""
        message = self._fetched[0]
        if self._parallel_payloads > 1 and payload_reference(message) and _place(message) not in self._decoded:
            await self._decode_payloads()
        is_decoded = _place(message) in self._decoded
        record = self._decoded.pop(_place(message)) if is_decoded else await self._decode(message)
        self._fetched.popleft()
        return record

    async def _decode_payloads(self) -> None:
        """Decode the next few messages whose values are in the store, all at once."""

        async def decode(message: Any) -> None:
            self._decoded[_place(message)] = await self._decode(message)

        self._decoded.clear()
        async with anyio.create_task_group() as fetches:
            for message in islice(filter(payload_reference, self._fetched), self._parallel_payloads):
                fetches.start_soon(decode, message)

    async def _fetch_up_to(self, ends: dict[Any, int]) -> bool:
        """Fetch more messages. Return False if every partition has been read up to its offset in `ends`."""
        with broker_deadline(self._kafka):
            for partition, end in ends.items():
                while not self._fetched and await self._consumer.position(partition) < end:
                    await self.wait(1)
        return bool(self._fetched)

    async def _peek(self, partition: Any, offset: int) -> Any | None:
        """Return the message at this offset, or None if the partition ends before it.

        The message becomes the next to be read, and those queued before it are discarded.
        """
        while self._fetched:
            message = self._fetched[0]
            if _place(message) == (*partition, offset):
                return message
            self._fetched.popleft()
        ends = await self._end_offsets(self._partitions)
        if offset >= ends.get(partition, 0):
            return None
        self._consumer.seek(partition, offset)
        with broker_deadline(self._kafka):
            while True:
                fetched = await self._consumer.getmany(partition, timeout_ms=1000, max_records=_MAX_FETCH_RECORDS)
                if fetched:
                    break
                await anyio.sleep(0)
        self._fetched.extend(fetched[partition])
        return self._fetched[0]


def _place(message: Any) -> tuple[str, int, int]:
    return message.topic, message.partition, message.offset
