"""Events to Kafka records and back. A value too large for a record travels through the store."""

from dataclasses import dataclass
from typing import Any

import anyio.to_thread
import orjson
import xxhash

from swe_events.events import DeadLetter, Event, wire
from swe_events.events.envelope import Count, Part
from swe_events.store import MissingObject, Store

MAX_INLINE_BYTES = 900_000
"""Brokers take about 1 MiB by default. The rest is room for the key and headers."""
MAX_PAYLOAD_BYTES = 1 << 30
_REFERENCE_HEADER = "ce_dataref"
_EXCERPT_BYTES = 1000


class Position(Part):
    """A record's place in the log, with its id so that a log that has changed can be told."""

    topic: str
    partition: Count
    offset: Count
    id: str


@dataclass(frozen=True)
class Record:
    event: Event
    position: Position


async def pack(event: Event, store: Store) -> tuple[bytes, list[tuple[str, bytes]]]:
    """The value and headers of the record that carries this event."""
    value, headers = wire.encode(event), wire.headers(event)
    if len(value) > MAX_INLINE_BYTES:
        key = _payload_key(value)
        await anyio.to_thread.run_sync(store.put, key, value)
        headers[_REFERENCE_HEADER] = key
        value = orjson.dumps({"dataref": key, "size": len(value)})
    return value, [(name, text.encode()) for name, text in headers.items()]


async def unpack(message: Any, store: Store, run_id: str, consumer: str) -> Record | DeadLetter:
    """Decode one of aiokafka's records, or say why it cannot be used."""
    topic, value = message.topic.partition(".")[2], message.value or b""
    try:
        reference = dict(message.headers).get(_REFERENCE_HEADER)
        payload = await anyio.to_thread.run_sync(_fetch, store, reference.decode()) if reference else value
        event = wire.decode(topic, payload)
        if event.run_id != run_id:
            raise ValueError(f"it belongs to the run {event.run_id}, not {run_id}")
    except (ValueError, MissingObject) as error:
        return DeadLetter(
            id=f"{topic}-{message.partition}-{message.offset}",
            run_id=run_id,
            consumer=consumer,
            source_topic=topic,
            partition=message.partition,
            offset=message.offset,
            reason=str(error)[:_EXCERPT_BYTES],
            size=len(value),
            excerpt=value[:_EXCERPT_BYTES].decode(errors="replace"),
        )
    return Record(event, Position(topic=topic, partition=message.partition, offset=message.offset, id=event.id))


def _payload_key(value: bytes) -> str:
    return f"payloads/{xxhash.xxh3_128_hexdigest(value)}"


def _fetch(store: Store, key: str) -> bytes:
    if (store.size(key) or 0) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"its payload {key} is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
    value = store.get(key)
    if _payload_key(value) != key:
        raise ValueError(f"its payload {key} does not match its checksum")
    return value
