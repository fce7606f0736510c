"""Export a run's Kafka topics as a folder of Parquet files, one for each topic, written a row group at a time."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from swe_events.bus import Bus, Record
from swe_events.bus.records import payload_size
from swe_events.events import BatchChosen, DeadLetter, Diverged, Dropped, Event, Trajectory
from swe_events.files import atomic_write
from swe_events.run_state.ledger import Decisions
from swe_events.streams.log_bounds import LogBounds
from swe_events.streams.tables import Row, row_of, schema_of, table_of

ROW_GROUP_BYTES = 8 << 20
"""A row group is written once the encoded Kafka records behind its rows total this many bytes."""


@dataclass
class ExportCounts:
    """For one topic: the rows written, and the records left out as duplicates or as unusable."""

    rows: int = 0
    repeats: int = 0
    unusable: int = 0


async def export_parquet(bus: Bus, folder: Path, topics: Sequence[str]) -> dict[str, ExportCounts]:
    """Write `<topic>.parquet` for each topic, from the log as it is now. `folder` appears only once it is complete."""
    bounds = await LogBounds.take(bus)
    outcomes = _Outcomes()
    if {"decisions", "trajectories"} & set(topics):
        async with aclosing(bounds.messages("decisions")) as messages:
            async for message in messages:
                record = await bus.unpack(message)
                if isinstance(record, Record):
                    outcomes.add(record.event)
    with atomic_write(folder) as scratch:
        scratch.mkdir()
        return {topic: await _write(bounds, topic, outcomes, scratch / f"{topic}.parquet") for topic in topics}


class _Outcomes:
    """Computes extra columns from the `decisions` topic, where the trainer records its batches and drops.

    A trajectory gets the `step` that trained on it, or the reason it was dropped (`dropped_as`). A decision gets
    `in_force`, which is false if it repeats a step's batch, or comes from a trainer that a newer one had replaced.
    """

    def __init__(self) -> None:
        self._decisions = Decisions()
        self._in_force: set[str] = set()
        self._trained_in: dict[str, int] = {}
        self._dropped_as: dict[str, str] = {}

    def add(self, decision: Event) -> None:
        if self._decisions.add(decision):
            self._in_force.add(decision.id)
            if isinstance(decision, BatchChosen):
                self._trained_in |= dict.fromkeys(decision.trajectory_ids, decision.step)
            elif isinstance(decision, Diverged):
                self._trained_in = {name: step for name, step in self._trained_in.items() if step != decision.step}
            elif isinstance(decision, Dropped):
                self._dropped_as |= dict.fromkeys(decision.trajectory_ids, decision.reason)

    def columns(self, event: Event) -> Row:
        if isinstance(event, Trajectory):
            return {"step": self._trained_in.get(event.id), "dropped_as": self._dropped_as.get(event.id)}
        return {"in_force": event.id in self._in_force} if event.topic == "decisions" else {}


async def _write(bounds: LogBounds, topic: str, outcomes: _Outcomes, path: Path) -> ExportCounts:
    """Write one topic's Parquet file, leaving out duplicate events and records that cannot be decoded."""
    bus = bounds.bus
    counts = ExportCounts()
    size = 0
    seen: set[str] = set()
    rows: list[Row] = []

    def flush(rows: list[Row]) -> None:
        try:
            writer.write_table(table_of(topic, rows))
            counts.rows += len(rows)
        except OverflowError:
            # Some row has an integer too large for a 64-bit column. Bisect, to leave out only such rows.
            if len(rows) == 1:
                counts.unusable += 1
            else:
                flush(rows[: len(rows) // 2])
                flush(rows[len(rows) // 2 :])

    schema = schema_of(topic)
    schema = schema.with_metadata(schema.metadata | {b"swe_events.run_id": bus.run_id.encode()})
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        async with aclosing(bounds.messages(topic)) as messages:
            async for message in messages:
                record = await bus.unpack(message)
                if isinstance(record, DeadLetter):
                    counts.unusable += 1
                elif record.event.id in seen:
                    counts.repeats += 1
                else:
                    seen.add(record.event.id)
                    position = {"kafka_partition": message.partition, "kafka_offset": message.offset}
                    rows.append(row_of(record.event) | outcomes.columns(record.event) | position)
                    size += payload_size(message)
                    if size >= ROW_GROUP_BYTES:
                        flush(rows)
                        rows = []
                        size = 0
        if rows:
            flush(rows)
    return counts
