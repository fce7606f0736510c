"""Read task sets in their published formats, and files of model outputs. A row's format is detected from its fields."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.tasks import tarballs
from swe_events.tasks.checks import find_flaw
from swe_events.tasks.formats.functions import human_eval_task, mbpp_task
from swe_events.tasks.formats.native import PROMPT_FIELDS, native_task
from swe_events.tasks.formats.prompts import prompt_task
from swe_events.tasks.formats.r2e_gym import r2e_gym_task
from swe_events.tasks.formats.rows import Row, read_rows
from swe_events.tasks.formats.swe_bench import swe_bench_task
from swe_events.tasks.formats.swe_smith import swe_smith_task

__all__ = ["Answer", "read_answers", "read_tasks"]

_PUBLISHED_FIELDS = ("expected_output_json", "fail_to_pass")


@dataclass(frozen=True)
class Answer:
    """A model's output to grade (a completion or a patch), with its task."""

    task: Task
    completion: str


def read_tasks(path: Path, *, need_tests: bool, allow_flaws: bool = False) -> list[Task]:
    """Read the tasks in a file, a data set or a folder of Harbor tasks, and copy their tarballs to the cache.

    A task with a flaw (see `find_flaw`) is an error unless `allow_flaws` is set. `need_tests` is False when a user's
    reward function does the scoring.
    """
    tasks: dict[str, tuple[Task, str]] = {}
    for place, task in _read(path, need_tests):
        if task.id in tasks:
            raise RunError(f'{place}: the id "{task.id}" is also on {tasks[task.id][1]}; ids must differ')
        if not allow_flaws and (flaw := find_flaw(task, need_tests=need_tests)):
            raise RunError(f"{place}: {flaw}")
        tasks[task.id] = task, place
    if not tasks and path.is_dir():
        raise RunError(f"{path} holds no folder with a task.toml; name a task file, or a folder of Harbor tasks")
    if not tasks:
        raise RunError(f"{path} holds no tasks; write one a line, in JSON or CSV, with id, prompt and tests")
    listed = [task for task, _ in tasks.values()]
    tarballs.load_beside(path, listed)
    return listed


def read_answers(path: Path, tasks: list[Task]) -> list[Answer]:
    """Read a file of answers to `tasks`: rows of `task_id` and `completion`, or SWE-bench predictions."""
    by_id = {task.id: task for task in tasks}
    answers = []
    for row in read_rows(path):
        row.require(("task_id", "id", "instance_id"))
        if "model_patch" not in row.fields:  # A null patch is allowed: it is an empty prediction.
            row.require(("completion", "model_patch"))
        task_id = row.identifier("task_id", "id", "instance_id")
        if task_id not in by_id:
            raise RunError(f'{row.place}: no task has the id "{task_id[:200]}"; check the task file')
        answers.append(Answer(by_id[task_id], row.text("completion", "model_patch")))
    if not answers:
        raise RunError(f"{path} holds no answers; write one JSON object a line, with task_id and completion")
    return answers


def _read(path: Path, need_tests: bool) -> Iterator[tuple[str, Task]]:
    """Yield `(place, task)` pairs. `place` says where the task is, for error messages."""
    if path.is_dir() or path.name in ("task.toml", "task.yaml"):
        from swe_events.tasks.formats.harbor import harbor_task, task_folders

        root = path if path.is_dir() else path.parent
        return ((str(folder), harbor_task(folder)) for folder in task_folders(root))
    return _read_rows(path, need_tests)


def _read_rows(path: Path, need_tests: bool) -> Iterator[tuple[str, Task]]:
    copies = Counter[str]()
    for row in read_rows(path):
        is_named = row.has("id", "task_id")
        is_plain = row.has(*PROMPT_FIELDS) and not (need_tests or row.has("tests", "repository", *_PUBLISHED_FIELDS))
        if not is_plain or (is_named and row.has("prompt")):
            yield row.place, _to_task(row, path.parent, need_tests)
            continue
        task = prompt_task(row)
        copies[task.id] += 1
        if copies[task.id] > 1 and not is_named:  # Some published sets repeat their rows on purpose.
            task = task.model_copy(update={"id": f"{task.id}-{copies[task.id]}"})
        yield row.place, task


def _to_task(row: Row, folder: Path, need_tests: bool) -> Task:
    """Detect a row's format from its fields, and convert it."""
    if row.has("tests", "repository"):
        return native_task(row, need_tests)
    if row.has("expected_output_json"):
        return r2e_gym_task(row)
    if row.has("image_name") and row.has("fail_to_pass") and not row.has("test_patch", "prompt"):
        return swe_smith_task(row)
    if row.has("instance_id", "fail_to_pass") and not row.has("prompt"):
        return swe_bench_task(row, folder)
    if not need_tests and row.has("prompt"):  # Skip conversion, so a user's reward function sees every field.
        return native_task(row, need_tests)
    if row.has("entry_point", "canonical_solution"):
        return human_eval_task(row)
    if row.has("test_list", "test_setup_code", "test_imports"):
        return mbpp_task(row)
    return native_task(row, need_tests)
