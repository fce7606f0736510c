import json
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from schemas.compatibility import RELEASED, breaking_changes, without_prose
from schemas.generate import ROOT, json_schemas
from swe_events.events import wire

ASYNCAPI = json.loads((ROOT / "schemas" / "asyncapi.json").read_text())


def test_schemas_take_all_that_any_release_took():
    releases = sorted(RELEASED.glob("*.json"))
    assert releases
    for path in releases:
        assert breaking_changes(json.loads(path.read_text()), json_schemas()) == [], f"against {path.name}"


def changes(before, after):
    """Between two sets of fields, in a part that an event holds an optional list of."""

    def schema(fields):
        return {
            "topic": create_model(
                "Event", parts=(list[create_model("Part", **fields)] | None, None)
            ).model_json_schema()
        }

    return breaking_changes({"topic": without_prose(schema(before)["topic"])}, schema(after))


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


NARROWED = [
    (float, int, "no longer takes number"),
    (str | None, str, "no longer takes null"),
    (int | str, int, "no longer takes string"),
    (Literal["a", "b", "c"], Literal["a", "b"], 'no longer takes "c"'),
    (Literal[1, 2], Literal[2], "no longer takes 1"),
    (str, Literal["a", "b"], "no longer takes every string"),
    (int, bounded(int, ge=0), "its minimum is tighter"),
    (bounded(float, ge=0), bounded(float, gt=0), "its minimum is tighter"),
    (bounded(int, le=10), bounded(int, le=9), "its maximum is tighter"),
    (bounded(str, max_length=9), bounded(str, max_length=8), "its maxLength is tighter"),
    (list[int], bounded(list[int], min_length=1), "its minItems is tighter"),
    (str, bounded(str, pattern="^a"), "its pattern is new or changed"),
    (int, bounded(int, multiple_of=2), "its multipleOf is new or changed"),
    (list[float], list[int], "no longer takes number"),
    (tuple[int, float], tuple[int, int], "no longer takes number"),
    (dict[str, object], dict[str, str], "no longer takes anything"),
]


@pytest.mark.parametrize(("wide", "narrow", "message"), NARROWED)
def test_narrowing_is_caught_and_widening_is_not(wide, narrow, message):
    [change] = changes({"title": wide}, {"title": narrow})
    assert change.startswith("topic.parts[].title") and change.endswith(message)
    assert changes({"title": narrow}, {"title": wide}) == []


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({"a": int, "b": (int, 1), "c": (str | None, None)}, []),
        ({"a": (int, 0), "b": (int, Field(1, description="Reworded."))}, []),
        ({"a": int}, ["b: was removed"]),
        ({"a": int, "b": int}, ["b: is newly required"]),
        ({"a": int, "b": (int, 1), "c": int}, ["c: is newly required"]),
        ({"z": int, "b": (int, 1)}, ["z: is newly required", "a: was removed"]),
        ({"a": int, "b": (int, 2)}, ["b: its default changed, and with it the meaning of records that lack it"]),
    ],
)
def test_fields_may_only_be_added_with_defaults(after, expected):
    assert changes({"a": int, "b": (int, 1)}, after) == [f"topic.parts[].{each}" for each in expected]


@pytest.mark.parametrize(("given", "breaks"), [({}, False), ({"a": 2}, True), ({"b": 2}, True)])
def test_default_object_may_gain_fields_that_have_their_own_defaults(given, breaks):
    old, new = create_model("Inner", a=(int, 1)), create_model("Inner", a=(int, 1), b=(int, 1))
    assert bool(changes({"inner": (old, old())}, {"inner": (new, new(**given))})) == breaks


def test_removing_a_format_a_kind_of_decision_or_its_field_is_caught():
    old, new = json_schemas(), json_schemas()
    del new["steps"], new["decisions"]["$defs"]["Dropped"]["properties"]["detail"]
    assert breaking_changes(old, new) == ["steps: the format was removed", "decisions.detail: was removed"]
    new["decisions"]["oneOf"].pop()
    assert any('no longer takes "drop"' in change for change in breaking_changes(old, new))


def test_type_that_contains_itself_is_compared():
    class Tree(BaseModel):
        children: list["Tree"]

    assert breaking_changes({"tree": Tree.model_json_schema()}, {"tree": Tree.model_json_schema()}) == []


def fits(value, message, part):
    schema = {**ASYNCAPI["components"]["messages"][message][part], "components": ASYNCAPI["components"]}
    return jsonschema.Draft7Validator(schema).is_valid(value)


@pytest.mark.parametrize("topic", wire.TOPICS)
def test_each_golden_record_is_exactly_one_message_of_its_asyncapi_channel(topic):
    channel, paths = ASYNCAPI["channels"][topic], list((ROOT / "schemas" / "examples").glob(f"{topic}.*"))
    assert paths and channel["address"] == "{run}." + topic
    for path in paths:
        event = wire.decode(topic, path.read_bytes())
        value = path.read_text("latin-1") if path.suffix == ".bin" else json.loads(path.read_text())
        assert [name for name in channel["messages"] if fits(value, name, "payload")] == [type(event).__name__]
        assert fits(wire.headers(event), type(event).__name__, "headers")
