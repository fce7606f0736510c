"""Before a run trains, check that its grader can give a reward at all, by grading a few reference solutions."""

import random
from collections.abc import Sequence

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events.task import Task
from swe_events.rollout.grading.rewards import open_grader
from swe_events.runs.downloads import Say


async def require_a_passing_reference(config: Config, tasks: Sequence[Task], say: Say) -> None:
    """Raise `RunError` if none of `tasks.check_references` solutions passes. A user's reward has no such meaning."""
    solved = [task for task in tasks if task.solution is not None and not config.tasks.of_set(task.task_set).reward]
    sample = random.Random(config.seed).sample(solved, min(len(solved), config.tasks.check_references))
    if not sample:
        return
    async with open_grader(config) as grader:
        for task in sample:
            if task.repository and task.repository.needs_container:
                say(f"Grading the reference solution of {task.id}")
            score = await grader(task, task.solution or "", False)
            if score.reward:
                return
    raise RunError(
        f"none of {len(sample)} reference solutions passes, so no episode could earn a reward ({task.id}: "
        f"{score.detail}); find the cause with `swe-events tasks check`, or set tasks.check_references = 0"
    )
