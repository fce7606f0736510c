"""Give a tool call's arguments the types that the tool's JSON Schema asks for.

Many call syntaxes write every value as bare text, in which only the schema tells the string "3.10" from a number.
"""

import ast
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import orjson

from swe_events.rollout.proxy.chat import Tool

_JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class BareText(str):
    """An argument that was written without quotes, so that it may stand for a value of any type."""


def typed_arguments(name: str, arguments: dict[str, Any], tools: Sequence[Tool]) -> dict[str, Any]:
    """The arguments of a call of `name`. Text that is no value of a wanted type stays text, for the tool to refuse."""
    root = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    objects = list(_alternatives(root, root, set()))
    typed = dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, str):
            declared = [_at(schema, ["properties", key], schema.get("additionalProperties")) for schema in objects]
            schemas = [part for schema in declared for part in _alternatives(schema, root, set())]
            typed[key] = _typed(str(value), isinstance(value, BareText), schemas) if schemas else str(value)
    return typed


def _typed(text: str, is_bare: bool, schemas: list[dict[str, Any]]) -> Any:
    """The value that `text` stands for, given every schema that it may match."""
    members = [member for schema in schemas for member in _members(schema)]
    types = {_JSON_TYPES.get(type(member)) for member in members}
    for schema in schemas:
        types.update(kind for kind in _as_list(schema.get("type")) if isinstance(kind, str))
    if types and any(schema.get("nullable") for schema in schemas):
        types.add("null")
    if text in members or types == {"string"}:
        return text
    # Quotes say that a string is meant, so they are overruled only where no string is allowed.
    if not is_bare and (not types or "string" in types):
        return text
    value = _literal(text)
    kind = _JSON_TYPES.get(type(value))
    if not types or (kind in types and kind != "string") or (kind == "integer" and "number" in types):
        return value
    is_whole = kind == "number" and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole and "integer" in types else text


def _literal(text: str) -> Any:
    """The value that `text` spells in JSON, or in Python as some templates write it, or else `text`."""
    with suppress(ValueError):
        return orjson.loads(text)
    if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("[", "{")):
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return orjson.loads(orjson.dumps(ast.literal_eval(text.strip())))
    return text


def _alternatives(schema: Any, root: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
    """The schema and all that it refers to or combines, each once. A malformed part is skipped."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in _as_list(schema.get(keyword))]
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        steps = unquote(reference).split("/")[1:]
        parts.append(_at(root, [step.replace("~1", "/").replace("~0", "~") for step in steps]))
    for part in parts:
        yield from _alternatives(part, root, seen)


def _at(value: Any, path: list[str], default: Any = None) -> Any:
    """What lies at `path` in a JSON value, or else `default`."""
    try:
        for step in path:
            value = value[int(step) if isinstance(value, list) else step]
    except (LookupError, TypeError, ValueError):
        return default
    return value


def _members(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
