"""A run's tasks: which are trained on, and which are kept for evaluation."""

import math
from dataclasses import dataclass

import xxhash

from swe_events.config.task_settings import TasksConfig
from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.tasks.builtin.bug_fixes import bug_fix_tasks
from swe_events.tasks.builtin.functions import builtin_tasks
from swe_events.tasks.formats import read_tasks


@dataclass(frozen=True)
class TaskSet:
    """A run's tasks, divided into the training split and the two evaluation splits."""

    train: list[Task]
    held_out: list[Task]
    unseen: list[Task]
    """Evaluation tasks of kinds that never appear in training."""


def load_tasks(config: TasksConfig) -> TaskSet:
    """Read or generate the tasks of each configured set, and divide them into splits."""
    tasks = all_tasks(config)
    trained_sets = {task.task_set for task in tasks if not task.is_held_out}
    for name in config.set_names:
        if not (name in trained_sets if name else trained_sets):
            file = config.of_set(name).file
            raise RunError(f'every task in {file} is held out; give some of them "split": "train"')
    return TaskSet(
        train=[task for task in tasks if task.split in ("train", None)],
        held_out=[task for task in tasks if task.split == "held_out"],
        unseen=[task for task in tasks if task.split == "unseen"],
    )


def all_tasks(config: TasksConfig) -> list[Task]:
    """The tasks of every set, each with its split and its set's name.

    An id that an earlier set also has becomes `<set>/<id>`.
    """
    by_id: dict[str, Task] = {}
    for name in config.set_names:
        source = config.of_set(name)
        builtin = bug_fix_tasks if source.builtin == "repositories" else builtin_tasks
        tasks = read_tasks(source.file, need_tests=source.runs_tests) if source.file else builtin()
        for task in with_splits(tasks, source.held_out_share):
            task_id = task.id
            while task_id in by_id:
                task_id = f"{name}/{task_id}"
            by_id[task_id] = task.model_copy(update={"id": task_id, "task_set": name}) if name else task
    return list(by_id.values())


def with_splits(tasks: list[Task], share: float) -> list[Task]:
    """Mark about `share` of the tasks as held out, unless any task already names its split.

    Tasks are chosen by the hash of their prompt, so that tasks with the same prompt land in the same split.
    """
    if any(task.split for task in tasks):
        return tasks
    hashes = [xxhash.xxh3_64_intdigest(repr(task.prompt).encode()) for task in tasks]
    distinct = sorted(set(hashes))
    count = min(math.ceil(share * len(distinct)), len(distinct) - 1)  # Leave at least one prompt to train on.
    chosen = set(distinct[:count])
    return [
        task.model_copy(update={"split": "held_out"}) if digest in chosen else task
        for task, digest in zip(tasks, hashes, strict=True)
    ]
