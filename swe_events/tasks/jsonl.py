"""Reading JSONL files that users write: tasks, and answers to them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from swe_events.errors import RunError
from swe_events.files import read_text
from swe_events.tasks.checks import flaw_in
from swe_events.tasks.task import Task

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 16 << 20
MAX_NESTING = 64

_SPLITS = dict.fromkeys(["test", "eval", "val", "validation", "heldout", "held-out", "held out"], "held_out")
_DEFINITION = re.compile(r"\s*def\s+\w+\s*\(")
_EXPECTED = {
    "prompt": "text, or a list of messages with role and content",
    "tests": 'Python code, or a list of code and {"call": ..., "expect": ...} cases',
}


@dataclass(frozen=True)
class Line:
    place: str
    fields: dict[str, Any]

    def take(self, name: str, *aliases: str) -> Any:
        """Remove a field, whatever its letter case. None if it is absent."""
        for wanted in (name, *aliases):
            for key in self.fields:
                if key.strip().lower() == wanted:
                    return self.fields.pop(key)
        return None

    def require(self, *names: str) -> None:
        """At least one of these fields must have a value."""
        if not any(key.strip().lower() in names and value is not None for key, value in self.fields.items()):
            raise RunError(f'{self.place}: no "{names[0]}" field (found: {", ".join(self.fields)[:200]})')


@dataclass(frozen=True)
class Answer:
    task: Task
    completion: str


def read_tasks(path: Path, *, need_tests: bool) -> list[Task]:
    tasks: dict[str, tuple[Task, str]] = {}
    for line in _read_lines(path):
        task = _to_task(line, need_tests)
        if task.id in tasks:
            raise RunError(f'{line.place}: the id "{task.id}" is also on {tasks[task.id][1]}; ids must differ')
        tasks[task.id] = task, line.place
    if not tasks:
        raise RunError(f"{path} holds no tasks; write one JSON object a line, with id, prompt and tests")
    return [task for task, _ in tasks.values()]


def read_answers(path: Path, tasks: list[Task]) -> list[Answer]:
    by_id = {task.id: task for task in tasks}
    answers = []
    for line in _read_lines(path):
        line.require("task_id", "id")
        line.require("completion")
        task_id, completion = str(line.take("task_id", "id")).strip(), line.take("completion")
        if task_id not in by_id:
            raise RunError(f'{line.place}: no task has the id "{task_id[:200]}"; check the task file')
        if not isinstance(completion, str):
            raise RunError(f'{line.place}: "completion" must be text')
        answers.append(Answer(by_id[task_id], completion))
    return answers


def _read_lines(path: Path) -> Iterator[Line]:
    # Not `splitlines`, which also breaks at separators that JSON strings may hold.
    for number, text in enumerate(read_text(path, MAX_FILE_BYTES).split("\n"), 1):
        place = f"{path} line {number}"
        if not (text := text.lstrip("\ufeff").strip()):
            continue
        if len(text) > MAX_LINE_CHARACTERS:
            raise RunError(f"{place}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        try:
            fields = orjson.loads(text)
        except orjson.JSONDecodeError as error:
            raise RunError(
                f"{place}: not valid JSON ({error.msg} at column {error.colno}); write one JSON object a line"
            ) from error
        if not isinstance(fields, dict):
            raise RunError(f"{place}: not a JSON object; write one JSON object a line")
        if _is_deeper_than(fields, MAX_NESTING):
            raise RunError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels")
        yield Line(place, fields)


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(child, levels - 1) for child in children)


def _to_task(line: Line, need_tests: bool) -> Task:
    line.require("id", "task_id")
    line.require("prompt")
    if need_tests:
        line.require("tests")
    task_id = line.take("id", "task_id")
    fields = {name: value for name in Task.model_fields if (value := line.take(name)) is not None}
    fields["id"] = str(task_id).strip() if isinstance(task_id, str | int) else task_id
    for name in fields.keys() & {"tests", "stop"}:
        fields[name] = _as_list(fields[name])
    for name in fields.keys() & {"tests", "prompt"}:
        if isinstance(fields[name], list):
            fields[name] = [_with_lower_keys(item) for item in fields[name]]
    for name in fields.keys() & {"split", "format"}:
        word = str(fields[name]).strip().lower()
        fields[name] = _SPLITS.get(word, word) or None
    try:
        task = Task.model_validate(line.fields | fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        complaint = f" must be {_EXPECTED[name]}" if name in _EXPECTED else f": {problem['msg']}"
        raise RunError(f'{line.place}: "{name}"{complaint}') from error
    if task.format is None and _DEFINITION.match(str(task.prompt)) and task.code_prefix() is None:
        raise RunError(
            f"{line.place}: the prompt starts like Python but does not parse, as with non-breaking spaces; "
            'mend it, or set "format" to "completion" or "chat"'
        )
    if need_tests and (flaw := flaw_in(task.tests)):
        raise RunError(f"{line.place}: {flaw}")
    return task


def _as_list(value: Any) -> Any:
    """One item stands for a list of it. Spreadsheets and data frames store a list as its JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return orjson.loads(value)
        except orjson.JSONDecodeError:
            pass
    return [value] if isinstance(value, str | dict) else value


def _with_lower_keys(item: Any) -> Any:
    return {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else item
