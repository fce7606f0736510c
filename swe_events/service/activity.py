"""Counts of what this process is doing right now, which a rollout worker reports in its heartbeats."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Activity = Literal["tasks", "episodes", "in_engines"]

in_progress = Counter[Activity]()
"""A process runs one service, so this is a module global."""


@contextmanager
def counted(activity: Activity, count: int = 1) -> Iterator[None]:
    in_progress[activity] += count
    try:
        yield
    finally:
        in_progress[activity] -= count
