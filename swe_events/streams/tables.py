"""Convert events to Arrow tables. Schemas come from the event types, so they do not depend on what a run holds.

The `keep_sets` column has, for each token, the ids that top-p sampling could have chosen. The `experts` column has the
MoE experts chosen, as [token][layer][k].
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
import orjson
import pyarrow as pa
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from swe_events.events import Assignment, Candidate, Event, Masks, Routing, Segment, TrainerStarted
from swe_events.events.attachments import Attachment, AttachmentHeader
from swe_events.events.wire import EVENT_TYPES

FORMAT_VERSION = 1

Row = dict[str, Any]

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_RENAMED: dict[tuple[type[BaseModel], str], str] = {(TrainerStarted, "settings"): "config"}
"""Renamed columns. `TrainerStarted.settings` would clash with `BatchChosen.settings`, which is on the same topic."""
_LEFT_OUT = {(Segment, "parent")}
"""Fields that are always null once an event is decoded."""
_ATTACHMENT_COLUMNS = {"trajectory_id": pa.string(), "hash": pa.string()}
_EXTRA_COLUMNS = {
    "tasks": {"task_id": pa.string()},
    "candidates": {"task_id": pa.string()},
    "trajectories": {"step": pa.int64(), "dropped_as": pa.string()},
    "decisions": {"in_force": pa.bool_()},
    "masks": _ATTACHMENT_COLUMNS | {"keep_sets": pa.list_(pa.list_(pa.uint32()))},
    "routing": _ATTACHMENT_COLUMNS | {"experts": pa.list_(pa.list_(pa.list_(pa.uint16())))},
}


@dataclass(frozen=True)
class _Column:
    """A column's Arrow type, and how to turn a field's value into one of its cells."""

    type: Any
    convert: Callable[[Any], Any] | None = None
    """None if Arrow accepts the value as it is."""

    def cell(self, value: Any) -> Any:
        return value if value is None or self.convert is None else self.convert(value)


@cache
def schema_of(topic: str) -> Any:
    """A topic's Arrow schema: the fields of all its event types, its extra columns and the Kafka position."""
    types = {}
    for kind in EVENT_TYPES[topic]:
        for name, (_, column) in _columns(kind).items():
            types[name] = column.type
    types |= _EXTRA_COLUMNS.get(topic, {}) | {"kafka_partition": pa.int32(), "kafka_offset": pa.int64()}
    return pa.schema(types, {"swe_events.format_version": str(FORMAT_VERSION), "swe_events.topic": topic})


def row_of(event: Event) -> Row:
    """An event's row, without the columns that come from its Kafka position or from `decisions`."""
    row = {name: column.cell(getattr(event, field)) for name, (field, column) in _columns(type(event)).items()}
    match event:
        case Assignment() | Candidate():
            row["task_id"] = event.task.id
        case Masks(keep_sets=keep_sets):
            row |= {"trajectory_id": event.trajectory_id, "hash": keep_sets.hash}
            row["keep_sets"] = _nested(pa.array(keep_sets.ids.astype(np.uint32)), keep_sets.sizes)
        case Routing(experts=experts):
            tokens, layers, per_token = experts.shape
            by_layer = _nested(pa.array(experts.ids.astype(np.uint16).ravel()), np.full(tokens * layers, per_token))
            row |= {"trajectory_id": event.trajectory_id, "hash": experts.hash}
            row["experts"] = _nested(by_layer, np.full(tokens, layers))
    return row


def table_of(topic: str, rows: list[Row]) -> Any:
    """An Arrow table of these rows, with the topic's schema. A cell that a row lacks is null."""
    schema = schema_of(topic)
    arrays = []
    for column in schema:
        cells: list[Any] = [row.get(column.name) for row in rows]
        if cells and isinstance(cells[0], pa.Array):  # Fast path: concatenate cells that are already Arrow arrays.
            arrays.append(_nested(pa.concat_arrays(cells), [len(cell) for cell in cells]))
        else:
            arrays.append(pa.array(cells, column.type))
    return pa.table(arrays, schema=schema)


def _nested(values: Any, sizes: Any) -> Any:
    """Split a flat Arrow array into consecutive lists of the given sizes."""
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32), values)


@cache
def _columns(kind: type[BaseModel]) -> dict[str, tuple[str, _Column]]:
    """The columns for a model's fields, as {column name: (field name, column)}."""
    fields = (AttachmentHeader if issubclass(kind, Attachment) else kind).model_fields
    kept = {name: field for name, field in fields.items() if (kind, name) not in _LEFT_OUT}
    return {_RENAMED.get((kind, name), name): (name, _column(field.annotation)) for name, field in kept.items()}


def _column(annotation: Any) -> _Column:
    """The column for a field with this type annotation."""
    origin = get_origin(annotation)
    arguments = [argument for argument in get_args(annotation) if argument is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(arguments) == 1):
        return _column(arguments[0])
    if origin is Literal:
        return _column(type(arguments[0]))
    if origin in (list, tuple) and len(set(arguments)) == 1:
        item = _column(arguments[0])
        return _Column(pa.list_(item.type), item.convert and (lambda values: [item.cell(value) for value in values]))
    if origin is dict and [_column(argument).type for argument in arguments] == [pa.string(), pa.float64()]:
        return _Column(pa.map_(pa.string(), pa.float64()))
    if annotation is datetime:
        return _Column(pa.timestamp("us", "UTC"))
    if annotation in _SCALARS:
        return _Column(_SCALARS[annotation])
    if (
        not origin
        and annotation is not Any
        and issubclass(annotation, BaseModel)
        and annotation.model_config.get("extra") != "allow"
    ):
        inner = _columns(annotation)
        return _Column(
            pa.struct({name: column.type for name, (_, column) in inner.items()}),
            lambda part: {name: column.cell(getattr(part, field)) for name, (field, column) in inner.items()},
        )
    # Anything else has a user-defined shape, such as a task's own fields, so it is stored as JSON text.
    return _Column(pa.string(), lambda value: orjson.dumps(to_jsonable_python(value)).decode())
