"""Connecting to one run's Kafka topics, to publish and read its events."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import anyio.to_thread
import structlog
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.errors import KafkaError, KafkaTimeoutError, UnknownTopicOrPartitionError

from swe_events.bus.clients import PRODUCER_OPTIONS, broker_deadline, kafka_client, probe
from swe_events.bus.reader import Reader
from swe_events.bus.records import Position, Record, pack_all, unpack
from swe_events.bus.topics import ensure_topics, partitions_of
from swe_events.config import Config
from swe_events.config.settings import KafkaConfig
from swe_events.errors import SUPERVISED, Outage, RunError, one_line
from swe_events.events import DeadLetter, Event, wire
from swe_events.retry import Retry
from swe_events.store import Store, open_retrying_store, open_store
from swe_events.store.identity import RunIdentity, claim_identity, read_identity
from swe_events.store.keys import manifest_key

log = structlog.get_logger(__name__)

Unpack = Callable[[Any], Awaitable[Record | DeadLetter]]


@dataclass
class Bus:
    """A connection to one run's topics and its store. `join_run` and `watch_run` open one."""

    kafka: KafkaConfig
    store: Store
    identity: RunIdentity
    service: str
    _surveyor: Any
    """A consumer that only asks for end offsets. Using a reader's consumer would mean waiting behind its fetch."""
    _producer: Any | None
    """None if the connection is read-only."""

    @property
    def run_id(self) -> str:
        return self.identity.run_id

    @property
    def read_only(self) -> Self:
        """A copy of this connection that writes nothing, not even dead letters (reports of bad records)."""
        return replace(self, _producer=None)

    def topic_name(self, topic: str) -> str:
        """The topic's full name in Kafka: `<run name>.<topic>`."""
        return f"{self.identity.name}.{topic}"

    async def publish(self, *events: Event) -> None:
        """Send the events to their topics, and return once the broker has acknowledged them all."""
        if self._producer is None:
            raise RuntimeError("this connection only watches the run")
        packed = await pack_all(events, self.store)
        with broker_deadline(self.kafka):
            deliveries = []
            for event, (value, headers) in zip(events, packed, strict=True):
                deliveries.append(await self._send(self._producer, event, value, headers))
            outcomes = await asyncio.gather(*deliveries, return_exceptions=True)
        refusal = next((outcome for outcome in outcomes if isinstance(outcome, BaseException)), None)
        if refusal:
            # An idempotent producer is unusable after a failed delivery, so there is no retry.
            raise Outage(f"Kafka did not take a record ({one_line(refusal)}); check the broker's log and its disk")

    @asynccontextmanager
    async def read(
        self,
        *topics: str,
        resume_at: Sequence[Position] = (),
        from_end: bool = False,
        wait_ms: int = 500,
        parallel_payloads: int = 1,
        unpack: Unpack | None = None,
    ) -> AsyncIterator[Reader]:
        """Open a reader on every partition of these topics, outside any consumer group.

        It starts at the beginning, or at the end with `from_end`. Each position in `resume_at` sets the first record
        to read from its partition, and the log must still hold that record. `wait_ms` is how long the broker lets a
        fetch wait for new records, which is also how long that fetch can delay a seek. `parallel_payloads` is
        how many large values to fetch from the store at once. `unpack` replaces the method of that name.
        """
        partitions = await partitions_of(self.kafka, [self.topic_name(topic) for topic in topics])
        async with kafka_client(
            AIOKafkaConsumer, self.kafka, enable_auto_commit=False, auto_offset_reset="none", fetch_max_wait_ms=wait_ms
        ) as consumer:
            reader = Reader(
                consumer, self.kafka, partial(self.decode, unpack=unpack), self.end_offsets, parallel_payloads
            )
            await reader.assign(partitions, from_end)
            for position in resume_at:
                await reader.resume_at(self.topic_name(position.topic), position)
            yield reader

    async def end_offsets(self, partitions: list[Any]) -> dict[Any, int]:
        """The offset after the last record of each partition. Retries for up to `kafka.timeout_s`."""
        if not partitions:
            return {}
        with broker_deadline(self.kafka):
            return dict(await Retry(KafkaError).call_async(lambda: self._surveyor.end_offsets(partitions)))

    async def count_partitions(self, topic: str) -> int:
        """Ask the broker how many partitions a topic has now. Later events are spread over all of them."""
        producer = self._producer
        assert producer is not None
        with broker_deadline(self.kafka):
            await producer.client.force_metadata_update()
            return len(await Retry(KafkaError).call_async(lambda: producer.partitions_for(self.topic_name(topic))))

    async def history(self, *topics: str) -> list[Event]:
        """Every event that these topics hold now."""
        async with self.read(*topics) as reader:
            return [record.event async for record in reader.backlog()]

    async def unpack(self, message: Any) -> Record | DeadLetter:
        """Decode an aiokafka message. For a bad one, return a `DeadLetter` without logging or publishing it."""
        return await unpack(message, self.store, self.run_id, self.service)

    async def decode(self, message: Any, unpack: Unpack | None = None) -> Record | None:
        """Decode an aiokafka message. For a bad one, log it, dead-letter it unless read-only, and return None."""
        record = await (unpack or self.unpack)(message)
        if isinstance(record, DeadLetter):
            log.warning("unusable record", record=record.id, reason=record.reason)
            if self._producer is not None and record.source_topic != DeadLetter.topic:
                await self.publish(record)
            return None
        return record

    async def _send(self, producer: Any, event: Event, value: bytes, headers: list[tuple[str, bytes]]) -> Any:
        """Queue the record in the producer, and return the future of its delivery."""
        topic = self.topic_name(event.topic)
        while True:
            # Retry until the caller's deadline: in an outage, aiokafka raises these errors after its shorter timeout.
            with suppress(UnknownTopicOrPartitionError, KafkaTimeoutError):
                partition = event.work_number % len(await producer.partitions_for(topic))
                return await producer.send(topic, value, event.id.encode(), partition, headers=headers)


@asynccontextmanager
async def join_run(config: Config, service: str, *, is_forking: bool = False) -> AsyncIterator[Bus]:
    """Connect to a run as a service that may publish. The first to connect creates the run's identity and topics.

    `service` names the caller's consumer group, and appears in its dead letters. `is_forking` is for the process that
    copies another run into this one: any other caller is refused until the copy is complete, which is when the
    store holds the manifest of weight version 0.
    """
    store = open_retrying_store(config)
    # Fail fast on a bad broker or store. Services under `swe-events run`, which has checked both, wait out an outage.
    if SUPERVISED not in os.environ:
        await probe(config.kafka)
        await anyio.to_thread.run_sync(store.check)
    identity = await anyio.to_thread.run_sync(claim_identity, store, config.name)
    if identity.forked_from and not is_forking and await anyio.to_thread.run_sync(store.size, manifest_key(0)) is None:
        raise RunError(f"the fork in {store.url} was cut off while it was copied; give the same --from again")
    await ensure_topics(config.kafka, identity.name)
    async with (
        kafka_client(AIOKafkaProducer, config.kafka, **PRODUCER_OPTIONS) as producer,
        _offset_consumer(config.kafka) as offset_consumer,
    ):
        bus = Bus(config.kafka, store, identity, service, offset_consumer, producer)
        await _refuse_another_runs_topics(bus)
        yield bus


@asynccontextmanager
async def watch_run(config: Config) -> AsyncIterator[Bus]:
    """Connect read-only to a run that has already started."""
    store = open_store(config)
    identity = await anyio.to_thread.run_sync(read_identity, store)
    await probe(config.kafka)
    async with _offset_consumer(config.kafka) as offset_consumer:
        yield Bus(config.kafka, store, identity, "watcher", offset_consumer, None)


async def _refuse_another_runs_topics(bus: Bus) -> None:
    """Raise `RunError` if the first record on `decisions` was written by a different run."""
    async with bus.read("decisions") as reader:
        headers = await reader.first_headers()
        source = headers.get("ce_source", b"").decode(errors="replace")
    if wire.is_of_another_run(source, bus.run_id):
        raise RunError(
            f"the topics {bus.topic_name('*')} belong to a run with another store; "
            "give this run another name, or set store.url to that run's store"
        )


def _offset_consumer(kafka: KafkaConfig) -> AbstractAsyncContextManager[Any]:
    """Open the consumer for end offsets. Its first request for a topic always needs a retry, so backoff is short."""
    return kafka_client(AIOKafkaConsumer, kafka, retry_backoff_ms=20)
