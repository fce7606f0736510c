"""The topics as one AsyncAPI 3 document, with no reference to another file."""

from importlib.metadata import version
from typing import Any

from schemas.topics import describe_flow, summary, type_schemas
from swe_events.bus.records import MAX_INLINE_BYTES
from swe_events.bus.topics import KEEP_FOR_EVER
from swe_events.events import Event
from swe_events.events.attachments import Attachment
from swe_events.events.wire import EVENT_TYPES

_SCHEMAS = "#/components/schemas/"
_REFERENCE = "PayloadReference"
_KAFKA = {"bindingVersion": "0.5.0"}
_KEY = {"kafka": {"key": {"type": "string", "description": "The event's id."}} | _KAFKA}


def asyncapi_document() -> dict[str, Any]:
    messages = {kind.__name__: _message(kind) for kinds in EVENT_TYPES.values() for kind in kinds}
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "swe-events",
            "version": version("swe-events"),
            "description": "The log of one run. Expect a record more than once, and ignore fields you do not know.",
            "license": {"name": "MIT"},
        },
        "defaultContentType": "application/json",
        "servers": {
            "kafka": {
                "host": "{address}",
                "protocol": "kafka",
                "variables": {"address": {"description": "`swe-events broker RUN` prints it."}},
            }
        },
        "channels": {topic: _channel(topic) for topic in EVENT_TYPES},
        "operations": {
            f"send-{topic}": {"action": "send", "channel": {"$ref": f"#/channels/{topic}"}} for topic in EVENT_TYPES
        },
        "components": {
            "parameters": {"run": {"description": "The run's name."}},
            "messages": messages | {_REFERENCE: _reference_message()},
            "schemas": _as_draft_7(type_schemas(_SCHEMAS + "{model}")) | {"Headers": _headers()},
        },
    }


def _channel(topic: str) -> dict[str, Any]:
    names = [*(kind.__name__ for kind in EVENT_TYPES[topic]), _REFERENCE]
    retention = {key: [value] if key == "cleanup.policy" else int(value) for key, value in KEEP_FOR_EVER.items()}
    return {
        "address": f"{{run}}.{topic}",
        "description": describe_flow(topic),
        "parameters": {"run": {"$ref": "#/components/parameters/run"}},
        "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in names},
        "bindings": {"kafka": {"topicConfiguration": retention} | _KAFKA},
    }


def _message(kind: type[Event]) -> dict[str, Any]:
    layout = "schemas/attachments.md has the layout. The header inside it is an `AttachmentHeader`."
    is_binary = issubclass(kind, Attachment)
    return {
        "name": kind.__name__,
        "summary": summary(kind),
        "contentType": "application/octet-stream" if is_binary else "application/json",
        "headers": {"$ref": f"{_SCHEMAS}Headers"},
        "payload": {"type": "string", "format": "binary", "description": layout}
        if is_binary
        else {"$ref": _SCHEMAS + kind.__name__},
        "bindings": _KEY,
    }


def _reference_message() -> dict[str, Any]:
    return {
        "name": _REFERENCE,
        "summary": f"Stands for a value over {MAX_INLINE_BYTES:,} bytes, which is in the run's store.",
        "headers": {"$ref": f"{_SCHEMAS}Headers"},
        "payload": {
            "type": "object",
            "properties": {
                "dataref": {"type": "string", "description": "Its key in the store, as in the `ce_dataref` header."},
                "size": {"type": "integer", "description": "In bytes."},
            },
            "required": ["dataref", "size"],
        },
        "bindings": _KEY,
    }


def _headers() -> dict[str, Any]:
    always = {
        "ce_specversion": {"const": "1.0"},
        "ce_id": {"description": "The event's id."},
        "ce_source": {"pattern": "^/swe-events/", "description": "`/swe-events/<run_id>`"},
        "ce_type": {"pattern": r"^swe-events\.[a-z-]+\.v\d+$", "description": "`swe-events.<topic>.v<schema_version>`"},
        "ce_time": {"format": "date-time"},
        "content-type": {"enum": ["application/json", "application/octet-stream"]},
    }
    headers: dict[str, Any] = always | {"ce_dataref": {"description": "Only if the value is in the store."}}
    return {
        "description": "CloudEvents, in binary mode.",
        "type": "object",
        "properties": {name: {"type": "string"} | schema for name, schema in headers.items()},
        "required": list(always),
    }


def _as_draft_7(schema: Any) -> Any:
    """AsyncAPI's dialect lists a tuple's members under `items`, and ignores whatever stands beside a `$ref`."""
    if isinstance(schema, list):
        return [_as_draft_7(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {"items" if key == "prefixItems" else key: _as_draft_7(value) for key, value in schema.items()}
    return {"allOf": [{"$ref": schema.pop("$ref")}], **schema} if "$ref" in schema and len(schema) > 1 else schema
