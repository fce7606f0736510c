"""A reward that runs nothing: how closely an answer resembles the task's solution."""

from difflib import SequenceMatcher
from typing import Any


def score(task: dict[str, Any], completion: str) -> float:
    return SequenceMatcher(None, task["solution"].strip(), completion.strip()).ratio()
