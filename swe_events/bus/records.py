"""Events to Kafka records and back. A value too large for a record travels through the store."""

from collections.abc import Sequence
from contextlib import suppress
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


async def pack_all(events: Sequence[Event], store: Store) -> list[tuple[bytes, list[tuple[str, bytes]]]]:
    """The value and headers of each event's record. Large payloads are in the store when this returns."""
    records = []
    async with anyio.create_task_group() as uploads:
        for event in events:
            value, headers = wire.encode(event), wire.headers(event)
            if len(value) > MAX_INLINE_BYTES:
                key = headers[_REFERENCE_HEADER] = _payload_key(value)
                uploads.start_soon(anyio.to_thread.run_sync, store.put, key, value)
                value = orjson.dumps({"dataref": key, "size": len(value)})
                await anyio.lowlevel.checkpoint()
            records.append((value, [(name, text.encode()) for name, text in headers.items()]))
    return records


async def unpack(message: Any, store: Store, run_id: str, consumer: str) -> Record | DeadLetter:
    """Decode one of aiokafka's records, or say why it cannot be used."""
    topic, value = message.topic.partition(".")[2], message.value or b""
    try:
        reference = payload_reference(message)
        payload = await anyio.to_thread.run_sync(_fetch, store, reference) if reference else value
        event = wire.decode(topic, payload)
        if event.run_id != run_id:
            raise ValueError(f"it belongs to the run {event.run_id}, not {run_id}")
    except (ValueError, MissingObject) as error:
        return dead_letter(message, run_id, consumer, str(error))
    return Record(event, Position(topic=topic, partition=message.partition, offset=message.offset, id=event.id))


def dead_letter(message: Any, run_id: str, consumer: str, reason: str) -> DeadLetter:
    topic, value = message.topic.partition(".")[2], message.value or b""
    return DeadLetter(
        id=f"{topic}-{message.partition}-{message.offset}",
        run_id=run_id,
        consumer=consumer,
        source_topic=topic,
        partition=message.partition,
        offset=message.offset,
        reason=reason[:_EXCERPT_BYTES],
        size=len(value),
        excerpt=value[:_EXCERPT_BYTES].decode(errors="replace"),
    )


def claimed_id(message: Any, run_id: str) -> str | None:
    """The event's id by the record's headers alone, if they say that it is of this run."""
    headers = dict(message.headers)
    is_ours = headers.get("ce_source") == wire.source(run_id).encode()
    return headers["ce_id"].decode(errors="replace") if is_ours and headers.get("ce_id") else None


def payload_reference(message: Any) -> str:
    """The key of a value that is in the store. Empty if the record holds its value."""
    return bytes(dict(message.headers).get(_REFERENCE_HEADER) or b"").decode(errors="replace")


def payload_size(message: Any) -> int:
    """As far as the record tells, before anything is fetched."""
    if payload_reference(message):
        with suppress(ValueError, LookupError, TypeError):
            return max(MAX_INLINE_BYTES, int(orjson.loads(message.value)["size"]))
    return len(message.value or b"")


def _payload_key(value: bytes) -> str:
    return f"payloads/{xxhash.xxh3_128_hexdigest(value)}"


def _fetch(store: Store, key: str) -> bytes:
    if (store.size(key) or 0) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"its payload {key} is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
    value = store.get(key)
    if _payload_key(value) != key:
        raise ValueError(f"its payload {key} does not match its checksum")
    return value
