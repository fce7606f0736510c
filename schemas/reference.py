"""docs/events.md: every event's fields, from the types' docstrings."""

import json
from typing import Any

from schemas.topics import describe_flow, summary, type_schemas
from swe_events.events import Event
from swe_events.events.attachments import Attachment
from swe_events.events.wire import EVENT_TYPES

_INTRO = """# Events

<!-- Generated from swe_events/events by schemas/generate.py. -->

A run's topics are called `<name>.<topic>`. Each event type below can be imported from `swe_events.events`.
[Streams](streams.md) says how to read them, and [schemas/](../schemas/README.md) has the exact bounds, the record
headers and the AsyncAPI document. A field with no default is always there.
"""
_ELSEWHERE = {"Task": "[Task](tasks.md)"}
_BINARY = (
    "The value is [binary](../schemas/attachments.md). Its header has the fields below. "
    "In Python and in `tail --json`, the arrays are under `{}`."
)


def event_reference() -> str:
    schemas, parts = type_schemas("{model}"), list[str]()
    envelope = {name: schemas["AttachmentHeader"]["properties"][name] for name in Event.model_fields}
    text = f"{_INTRO}\n| Topic | Events |\n|---|---|\n"
    for topic, kinds in EVENT_TYPES.items():
        text += f"| [`{topic}`](#{topic}) | {', '.join(f'`{kind.__name__}`' for kind in kinds)} |\n"
    text += "\n## Every event\n" + _table({"properties": envelope}, parts)
    for topic, kinds in EVENT_TYPES.items():
        text += f"\n## `{topic}`\n\n{describe_flow(topic)}\n"
        for kind in kinds:
            text += f"\n### {kind.__name__}\n\n{summary(kind)}\n"
            if issubclass(kind, Attachment):
                [arrays] = kind.model_fields.keys() - Attachment.model_fields.keys()
                text += f"\n{_BINARY.format(arrays)}\n"
            text += _table(schemas.get(kind.__name__, schemas["AttachmentHeader"]), parts, leave_out=envelope)
    text += "\n## Parts\n"
    for name in parts:  # It grows as parts name others.
        about = schemas[name].get("description")
        text += f"\n### {name}\n" + (f"\n{about}\n" if about else "") + _table(schemas[name], parts)
    return text


def _table(schema: dict[str, Any], parts: list[str], leave_out: Any = ()) -> str:
    text = "\n| Field | Type | Default | Meaning |\n|---|---|---|---|\n"
    for name, field in schema["properties"].items():
        if name not in leave_out:
            has_default = "default" in field and name not in schema.get("required", ())
            default = f"`{json.dumps(field['default'])}`" if has_default else ""
            meaning = " ".join(field.get("description", "").split()).replace("|", r"\|")
            text += f"| `{name}` | {_type(field, parts)} | {default} | {meaning} |\n"
    return text


def _type(schema: dict[str, Any], parts: list[str]) -> str:
    match schema:
        case {"$ref": name} if name in _ELSEWHERE:
            return _ELSEWHERE[name]
        case {"$ref": name}:
            parts += [] if name in parts else [name]
            return f"[{name}](#{name.lower()})"
        case {"anyOf": choices}:
            return " or ".join(_type(each, parts) for each in choices)
        case {"const": value}:
            return f"`{json.dumps(value)}`"
        case {"enum": values}:
            return " or ".join(f"`{json.dumps(each)}`" for each in values)
        case {"items": item}:
            return f"list of {_type(item, parts)}"
        case {"prefixItems": items}:
            return f"[{', '.join(_type(each, parts) for each in items)}]"
        case {"format": "date-time"}:
            return "ISO time"
    return str(schema["type"])
