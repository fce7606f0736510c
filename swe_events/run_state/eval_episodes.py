"""Storing and reading the episodes of a recorded evaluation, for people to inspect.

A version is a numbered set of weights that the trainer published.
"""

from collections.abc import Iterator, Sequence

from swe_events.errors import RunError
from swe_events.events import Trajectory
from swe_events.run_state.evaluations import EVALUATIONS
from swe_events.store import Store
from swe_events.store.documents import Document, read_document
from swe_events.store.keys import numbered_keys


class TaskEpisodes(Document):
    """One held-out task's episodes, the greedy one first. Their token ids are not stored."""

    version: int
    task_id: str
    split: str
    prompt: str
    episodes: list[Trajectory]


def write_episodes(store: Store, evaluation_key: str, by_task: Sequence[TaskEpisodes]) -> None:
    """Store one document for each task, in a folder named after the evaluation's key."""
    for number, episodes in enumerate(by_task):
        store.put(f"{_folder(evaluation_key)}/{number:08d}.json", episodes.to_bytes())


def read_episodes(store: Store, version: int | None, *, missing_ok: bool = False) -> Iterator[TaskEpisodes]:
    """Read the recorded evaluation episodes of `version`. If it is None, use the newest version that has any."""
    by_version: dict[int, list[str]] = {}
    for evaluation_key, evaluated in numbered_keys(store, EVALUATIONS).items():
        for key in episode_keys(store, evaluation_key):
            by_version.setdefault(evaluated, []).append(key)
    wanted = max(by_version, default=0) if version is None else version
    if wanted not in by_version and not missing_ok:
        recorded = ", ".join(map(str, by_version)) or "none"
        raise RunError(f"version {wanted} has no recorded episodes (those that do: {recorded}); use --record first")
    return (read_document(store, key, TaskEpisodes) for key in by_version.get(wanted, ()))


def episode_keys(store: Store, evaluation_key: str) -> list[str]:
    """The keys of an evaluation's `TaskEpisodes` documents."""
    return [key for key in store.keys(_folder(evaluation_key)) if key.endswith(".json")]


def evaluation_keys(store: Store, last_version: int) -> Iterator[str]:
    """The keys of all that is stored of the evaluations up to a version. Each one's result follows its episodes."""
    for evaluation_key, version in numbered_keys(store, EVALUATIONS).items():
        if version <= last_version:
            yield from episode_keys(store, evaluation_key)
            yield evaluation_key


def _folder(evaluation_key: str) -> str:
    return "eval-episodes" + evaluation_key.removeprefix(EVALUATIONS).removesuffix(".json")
