"""Read the native task format: a row has the fields of `Task`, with common variations in spelling accepted."""

import difflib
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from swe_events.errors import RunError, first_problem_parts
from swe_events.events.repository import Commit, HealthCheck, Repository, Verifier
from swe_events.events.task import Task
from swe_events.tasks.formats.rows import Row, as_list, from_json_text

PROMPT_FIELDS = ("prompt", "question", "problem")
_SPLITS = dict.fromkeys(["test", "eval", "val", "validation", "heldout", "held-out", "held out"], "held_out")
_DEFINITION = re.compile(r"\s*def\s+\w+\s*\(")
_PARTS: dict[str, type[BaseModel]] = {"commit": Commit, "health_check": HealthCheck, "verifier": Verifier}
_EXPECTED = {
    "prompt": "text, or a list of messages with role and content",
    "tests": 'Python code, or a list of code and {"call": ..., "expect": ...} cases',
}


def native_task(row: Row, need_tests: bool) -> Task:
    """Convert a row in the native format. Fields that `Task` does not define are kept as they are.

    With `need_tests`, the row must have `tests` or a `repository`.
    """
    if need_tests and row.has(*PROMPT_FIELDS) and not row.has("tests", "repository"):
        row.require(("tests", "repository"), advice="add tests, or name a reward function of your own as tasks.reward")
    row.require("prompt", ("id", "task_id"))
    if need_tests:
        row.require(("tests", "repository"))
    task_id = row.identifier("id", "task_id")
    names = Task.model_fields
    fields = {name: value for key, value in row.fields.items() if (name := key.strip().lower()) in names}
    fields = {name: value for name, value in fields.items() if value is not None} | {"id": task_id}
    for name in fields.keys() & {"tests", "stop"}:
        fields[name] = as_list(fields[name])
    messages = from_json_text(fields["prompt"], "[")  # A spreadsheet's cell holds them as JSON text.
    if isinstance(messages, list) and messages and all(isinstance(item, dict) and "role" in item for item in messages):
        fields["prompt"] = messages
    for name in fields.keys() & {"tests", "prompt"}:
        if isinstance(fields[name], list):
            fields[name] = [_with_lower_keys(item) for item in fields[name]]
    if "repository" in fields:
        fields["repository"] = _normalised(fields["repository"], Repository, row.place)
    others = {key: value for key, value in row.fields.items() if key.strip().lower() not in names}
    task = make_task(row.place, others | fields)
    if not task.repository and task.format is None and _DEFINITION.match(str(task.prompt)) and not task.code_prefix():
        raise RunError(
            f"{row.place}: the prompt starts like Python but does not parse, as with non-breaking spaces; "
            'fix it, or set "format" to "completion" or "chat"'
        )
    return task


def make_task(place: str, fields: dict[str, Any]) -> Task:
    """Normalise `split` and `format`, and validate the fields as a `Task`. Errors start with the location `place`."""
    for name in fields.keys() & {"split", "format"}:
        word = str(fields[name] or "").strip().lower()
        fields[name] = _SPLITS.get(word, word) or None
    try:
        return Task.model_validate(fields)
    except ValidationError as error:
        name, message = first_problem_parts(error)
        field = name.partition(".")[0]
        if expected := _EXPECTED.get(field):
            raise RunError(f'{place}: "{field}" must be {expected}') from error
        raise RunError(f'{place}: "{name}": {message}') from error


def _normalised(given: Any, part: type[BaseModel], place: str) -> Any:
    """Lower-case a nested object's keys, drop its nulls, and refuse a key that looks like a misspelt field of `part`.

    The pydantic model `part` ignores unknown keys, so a misspelling has to be caught here.
    """
    given = _with_lower_keys(from_json_text(given, "{"))
    if not isinstance(given, dict):
        return given
    # Drop nulls: Parquet gives every row every key, and fills the unset ones with null.
    fields = {key: value for key, value in given.items() if value is not None}
    for key, value in fields.items():
        if key not in part.model_fields:
            missing = part.model_fields.keys() - fields.keys()
            for meant in difflib.get_close_matches(key, missing, n=1, cutoff=0.8):
                raise RunError(f'{place}: there is no key "{key}"; write "{meant}"')
        elif key in _PARTS:
            fields[key] = _normalised(value, _PARTS[key], place)
        elif isinstance(value, dict):
            fields[key] = {name: item for name, item in value.items() if item is not None}
    return fields


def _with_lower_keys(item: Any) -> Any:
    return {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else item
