"""The wire format: encoding events as Kafka values and CloudEvents headers, and decoding them."""

from typing import Annotated, Any

import orjson
from pydantic import Field, TypeAdapter, ValidationError

from swe_events.errors import first_problem
from swe_events.events.attachments import Attachment
from swe_events.events.curation import Candidate, Finding
from swe_events.events.envelope import Event
from swe_events.events.episodes import Assignment, Trajectory, TurnTaken
from swe_events.events.masks import Masks
from swe_events.events.operations import DeadLetter, EngineStatus, Heartbeat, Incident
from swe_events.events.routing import Routing
from swe_events.events.segments import shortened
from swe_events.events.training import BatchChosen, Decision, Diverged, Dropped, Step, TrainerStarted, VersionPublished

JSON_TOPICS: dict[str, TypeAdapter[Any]] = {
    "tasks": TypeAdapter(Assignment),
    "turns": TypeAdapter(TurnTaken),
    "trajectories": TypeAdapter(Trajectory),
    "steps": TypeAdapter(Step),
    "decisions": TypeAdapter(Annotated[Decision, Field(discriminator="kind")]),
    "weights": TypeAdapter(VersionPublished),
    "status": TypeAdapter(EngineStatus),
    "heartbeats": TypeAdapter(Heartbeat),
    "incidents": TypeAdapter(Incident),
    "dead-letters": TypeAdapter(DeadLetter),
    "candidates": TypeAdapter(Candidate),
    "findings": TypeAdapter(Finding),
}
BINARY_TOPICS: dict[str, type[Attachment]] = {"masks": Masks, "routing": Routing}
TOPICS = (*JSON_TOPICS, *BINARY_TOPICS)
_TYPES: tuple[type[Event], ...] = (
    *(Assignment, TurnTaken, Trajectory, Masks, Routing, TrainerStarted, BatchChosen, Diverged, Dropped, Step),
    *(VersionPublished, EngineStatus, Heartbeat, Incident, DeadLetter, Candidate, Finding),
)
EVENT_TYPES = {kind.topic: [other for other in _TYPES if other.topic == kind.topic] for kind in _TYPES}
"""The event classes of each topic. Topics are in the order in which a task's events occur."""


def encode(event: Event) -> bytes:
    """An event's Kafka value: binary for an attachment, and JSON for any other."""
    if isinstance(event, Attachment):
        return event.to_bytes()
    if isinstance(event, Trajectory) and event.schema_version >= 2:
        event = event.model_copy(update={"segments": shortened(event.segments)})
    return orjson.dumps(event.model_dump(mode="json"))


def decode(topic: str, value: bytes) -> Event:
    """Parse a Kafka value. Raises `ValueError`, with a one-line reason, unless it is a valid event of this topic."""
    try:
        if topic in BINARY_TOPICS:
            return BINARY_TOPICS[topic].from_bytes(value)
        event: Event = JSON_TOPICS[topic].validate_python(orjson.loads(value))
    except ValidationError as error:
        raise ValueError(first_problem(error)) from error
    except orjson.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error}") from error
    return event


def source(run_id: str) -> str:
    """The CloudEvents `source` of a run's events."""
    return f"/swe-events/{run_id}"


def is_of_another_run(ce_source: str, run_id: str | None) -> bool:
    """Whether a `ce_source` header names a run other than `run_id` (any run, if None). False if it names no run."""
    return ce_source.startswith(source("")) and (run_id is None or ce_source != source(run_id))


def headers(event: Event) -> dict[str, str]:
    """The CloudEvents headers of an event's record."""
    return {
        "ce_specversion": "1.0",
        "ce_id": event.id,
        "ce_source": source(event.run_id),
        "ce_type": f"swe-events.{event.topic}.v{event.schema_version}",
        "ce_time": event.time.isoformat(),
        "content-type": "application/octet-stream" if isinstance(event, Attachment) else "application/json",
    }


def to_json(event: Event) -> dict[str, Any]:
    """Any event as plain JSON data, binary ones included."""
    if isinstance(event, Attachment):
        return event.header() | event.arrays_as_json()
    return event.model_dump(mode="json")
