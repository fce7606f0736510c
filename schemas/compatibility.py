"""Whether a schema still takes all that a released one took, with the same meaning.

At a release, `uv run python -m schemas.compatibility` freezes the present schemas in `released/`.
"""

import json
import math
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

RELEASED = Path(__file__).parent / "released"

_PROSE = ("title", "description")
_LOWER = {"minimum": "exclusiveMinimum", "minLength": "", "minItems": "", "minProperties": ""}
_UPPER = {"maximum": "exclusiveMaximum", "maxLength": "", "maxItems": "", "maxProperties": ""}
_UNDERSTOOD = {
    *(*_PROSE, *_LOWER, *_LOWER.values(), *_UPPER, *_UPPER.values(), "$schema", "$defs", "discriminator", "default"),
    *("type", "const", "enum", "properties", "required", "additionalProperties", "items", "prefixItems"),
}
_OF_FIELDS = ("properties", "$defs")


def breaking_changes(old: dict[str, Schema], new: dict[str, Schema]) -> list[str]:
    """Both are schemas by the name of their format. A constraint that it cannot compare counts, if it is new."""
    changes = [f"{name}: the format was removed" for name in old if name not in new]
    for name in sorted(old.keys() & new.keys()):
        changes += _Comparison(old[name], new[name]).changes(old[name], new[name], name)
    return changes


class _Comparison:
    def __init__(self, old_root: Schema, new_root: Schema) -> None:
        self._old_root, self._new_root = old_root, new_root
        self._open: list[tuple[int, int]] = []

    def changes(self, old: Schema | bool, new: Schema | bool, place: str) -> list[str]:
        """Each alternative of the old must fit one of the new. If none does, the nearest explains why."""
        if old is False or (pair := (id(old), id(new))) in self._open:  # A type may contain itself.
            return []
        self._open.append(pair)
        found: list[str] = []
        for before in _alternatives(old, self._old_root):
            tries = [list(self._differences(before, each, place)) for each in _alternatives(new, self._new_root)]
            found += min(tries, key=lambda each: _distance(each, place), default=[f"{place}: is no longer allowed"])
        self._open.pop()
        return list(dict.fromkeys(found))

    def _differences(self, old: Schema, new: Schema, place: str) -> Iterator[str]:
        kind = old.get("type", "anything")
        if "type" in new and new["type"] != kind and (kind, new["type"]) != ("integer", "number"):
            yield f"{place}: no longer takes {kind}"
            return
        if "const" in new and ("const" not in old or old["const"] != new["const"]):
            yield f"{place}: no longer takes {json.dumps(old['const']) if 'const' in old else f'every {kind}'}"
        for sign, bounds in ((1, _LOWER), (-1, _UPPER)):
            for bound, exclusive in bounds.items():
                if _tightness(new, bound, exclusive, sign) > _tightness(old, bound, exclusive, sign):
                    yield f"{place}: its {bound} is tighter"
        for keyword in sorted(new.keys() - _UNDERSTOOD):
            if new[keyword] != old.get(keyword):
                yield f"{place}: its {keyword} is new or changed"
        yield from self._in_fields(old, new, place)
        if "items" in new:
            yield from self.changes(old.get("items", True), new["items"], f"{place}[]")
        members = [*old.get("prefixItems", []), *[old.get("items", True)] * len(new.get("prefixItems", []))]
        for index, (before, after) in enumerate(zip(members, new.get("prefixItems", []), strict=False)):
            yield from self.changes(before, after, f"{place}[{index}]")

    def _in_fields(self, old: Schema, new: Schema, place: str) -> Iterator[str]:
        for name in new.get("required", ()):
            if name not in old.get("required", ()):
                yield f"{place}.{name}: is newly required"
        for name, before in old.get("properties", {}).items():
            if (after := new.get("properties", {}).get(name)) is None:
                yield f"{place}.{name}: was removed"
                continue
            if "default" in before and "default" in after and not self._has_same_default(before, after):
                yield f"{place}.{name}: its default changed, and with it the meaning of records that lack it"
            yield from self.changes(before, after, f"{place}.{name}")
        if "additionalProperties" in new:
            yield from self.changes(old.get("additionalProperties", True), new["additionalProperties"], f"{place}.*")

    def _has_same_default(self, before: Schema, after: Schema) -> bool:
        """An object may have gained fields, each with its own default."""
        old, new = before["default"], after["default"]
        if not isinstance(old, dict):
            return bool(old == new)
        fields = _alternatives(after, self._new_root)[0].get("properties", {})
        defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
        return isinstance(new, dict) and defaults | old == defaults | new


def _alternatives(schema: Schema | bool, root: Schema) -> list[Schema]:
    """With references followed, and unions and enums taken apart."""
    if isinstance(schema, bool):
        return [{}] if schema else []
    for keyword in ("$ref", "anyOf", "oneOf", "enum"):
        if keyword in schema:
            rest, value = {key: each for key, each in schema.items() if key != keyword}, schema[keyword]
            if keyword == "$ref":
                value = [root["$defs"][value.removeprefix("#/$defs/")]]
            elif keyword == "enum":
                value = [{"const": each} for each in value]
            return [each for choice in value for each in _alternatives(choice | rest, root)]
    return [schema]


def _distance(differences: list[str], place: str) -> tuple[bool, int]:
    return any(each.startswith(f"{place}: no longer takes") for each in differences), len(differences)


def _tightness(schema: Schema, bound: str, exclusive: str, sign: int) -> tuple[float, bool]:
    limits = [(sign * schema[key], key == exclusive) for key in (bound, exclusive) if key in schema]
    return max(limits, default=(-math.inf, False))


def without_prose(schema: Any, names_fields: bool = False) -> Any:
    if isinstance(schema, list):
        return [without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if names_fields:
        return {name: without_prose(each) for name, each in schema.items()}
    kept = {key: each for key, each in schema.items() if key not in _PROSE}
    return {key: each if key == "default" else without_prose(each, key in _OF_FIELDS) for key, each in kept.items()}


if __name__ == "__main__":
    from schemas.generate import json_schemas

    if (path := RELEASED / f"{version('swe-events')}.json").exists():
        raise SystemExit(f"{path} exists, and a release never changes; raise the version first")
    lines = [f"{json.dumps(name)}: {json.dumps(without_prose(each))}" for name, each in json_schemas().items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
