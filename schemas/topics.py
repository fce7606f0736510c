"""What the AsyncAPI document and the event reference both say: who uses each topic, and each type's schema."""

from typing import Any, NamedTuple

from pydantic.json_schema import models_json_schema

from swe_events.events import Event
from swe_events.events.attachments import Attachment, AttachmentHeader
from swe_events.events.wire import EVENT_TYPES


class Flow(NamedTuple):
    senders: str
    readers: str


FLOWS = {
    "tasks": Flow("the feeder", "rollout workers, which share its partitions"),
    "turns": Flow("rollout workers", "whoever watches the run"),
    "trajectories": Flow("rollout workers", "the trainer and the feeder"),
    "masks": Flow("rollout workers", "the trainer"),
    "routing": Flow("rollout workers", "the trainer"),
    "decisions": Flow("the trainer", "the feeder, and the trainer when it recovers"),
    "steps": Flow("the trainer", "whoever watches the run"),
    "weights": Flow("the trainer", "controllers and the feeder"),
    "status": Flow("controllers", "the trainer, and whoever watches the run"),
    "heartbeats": Flow("the trainer, the feeder, controllers and workers", "the feeder, and whoever watches the run"),
    "incidents": Flow("`swe-events run`, and any service", "the trainer, and whoever watches the run"),
    "dead-letters": Flow("any service", "`swe-events dead-letters`"),
    "candidates": Flow("`swe-events tasks check`", "curators, which share its partitions"),
    "findings": Flow("curators", "`swe-events tasks check`"),
}


def describe_flow(topic: str) -> str:
    return f"Sent by {FLOWS[topic].senders}. Read by {FLOWS[topic].readers}."


def summary(kind: type[Event]) -> str:
    return " ".join((kind.__doc__ or "").split())


def type_schemas(ref_template: str) -> dict[str, Any]:
    """By name, the JSON Schema of each JSON event, of the binary records' header, and of all their parts."""
    kinds = [kind for kinds in EVENT_TYPES.values() for kind in kinds if not issubclass(kind, Attachment)]
    _, top = models_json_schema(
        [(kind, "validation") for kind in (*kinds, AttachmentHeader)], ref_template=ref_template
    )
    schemas: dict[str, Any] = top["$defs"]
    for kind in (*kinds, AttachmentHeader):
        # These have defaults only to spare Python's writers the trouble.
        schema = schemas[kind.__name__]
        schema["required"] = [*(name for name in ("id", "kind") if name in schema["properties"]), *schema["required"]]
    return schemas
