"""Grading answers that were made elsewhere."""

from collections.abc import Callable, Sequence

import anyio
from pydantic import BaseModel

from swe_events.config import Config
from swe_events.rollout.grading.rewards import open_grader
from swe_events.tasks.formats import Answer

_CONCURRENT_ANSWERS = 256


class Grade(BaseModel, frozen=True):
    """The result of grading one answer."""

    task_id: str
    reward: float | None
    """None if the answer could not be scored. `detail` then says why."""
    passed: bool
    detail: str
    rule: str | None
    """The rule against cheating that the answer broke, if any."""
    parts: dict[str, float]
    """The reward's named parts, before their weights."""


async def grade_answers(
    config: Config, answers: Sequence[Answer], on_grade: Callable[[Grade], None] = lambda _: None
) -> list[Grade]:
    """Each answer's grade, in order. `on_grade` gets them in that order too, as they come."""
    grades: dict[int, Grade] = {}

    async def grade(index: int) -> None:
        task = answers[index].task
        score = await grader(task, answers[index].completion, False)
        rule = score.verdict.rule if score.verdict else None
        grades[index] = Grade(
            task_id=task.id, reward=score.reward, passed=score.passed, detail=score.detail, rule=rule, parts=score.parts
        )

    async with open_grader(config) as grader:
        for start in range(0, len(answers), _CONCURRENT_ANSWERS):
            indexes = range(start, min(start + _CONCURRENT_ANSWERS, len(answers)))
            async with anyio.create_task_group() as graders:
                for index in indexes:
                    graders.start_soon(grade, index)
            for index in indexes:
                on_grade(grades[index])
    return [grades[index] for index in range(len(answers))]
