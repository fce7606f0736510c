"""Compute an episode's reward, from the task's tests or from the user's own function.

async with open_grader(config) as grader:
    score = await grader(task, completion, cut_off)  # In a repository, the completion is a diff or a script.
    diff, score = await grade_workspace(workspace, grader, commands_in_tool_calls)
"""

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Protocol

import anyio
import anyio.to_thread

from swe_events.config import Config
from swe_events.config.functions import import_function
from swe_events.config.task_settings import TasksConfig
from swe_events.errors import RunError, one_line
from swe_events.events import Failure, Verdict
from swe_events.events.task import Task
from swe_events.rollout.grading.cheating import evidence_in_answer, first_violation
from swe_events.rollout.grading.function_tests import code_of, run_tests
from swe_events.rollout.grading.repository import SharedScores, find_violation, grade_answer, grade_changes
from swe_events.rollout.grading.score import Score, retry_on_sandbox_error
from swe_events.rollout.workspace.changes import UnusableChanges, to_patch
from swe_events.rollout.workspace.workspace import Workspace
from swe_events.tasks.cheating import load_rules
from swe_events.tasks.sandbox import Sandbox, open_sandbox, usable_cores

__all__ = ["Grader", "Score", "grade_workspace", "open_grader"]

CONCURRENT_REWARDS = 64
MAX_REWARD = 1e9


class Grader(Protocol):
    """Scores a completion."""

    async def __call__(self, task: Task, completion: str, cut_off: bool, answer: str | None = None, /) -> Score:
        """`cut_off` says that the length limit ended it. `answer` is what follows its reasoning, if that is known."""


@asynccontextmanager
async def open_grader(config: Config) -> AsyncIterator[Grader]:
    """A grader that calls the function in `tasks.reward`, or runs each task's tests if that is not set."""
    load_rules(config.tasks.rules)  # Report a bad rules file at start-up.
    if config.tasks.reward:
        function = import_function("tasks.reward", config.tasks.reward, config.tasks.import_path, "task", "completion")
        yield partial(_score_by_function, function, config.tasks, anyio.Semaphore(CONCURRENT_REWARDS))
    else:
        async with open_sandbox(config.sandbox) as sandbox:
            yield partial(_score_by_tests, config, sandbox, anyio.Semaphore(usable_cores()))


async def grade_workspace(
    workspace: Workspace, grader: Grader, reported_commands: Sequence[str] = (), shared: SharedScores | None = None
) -> tuple[str, Score]:
    """Grade a workspace's changes. Returns them as a diff, and their score. A user's reward function gets the diff.

    The workspace is the episode's sandboxed copy of the task's files. `reported_commands` are the shell commands in the
    model's tool calls. They are checked for cheating too, since the workspace does not record the commands that an
    external agent program runs. `shared` caches test scores, so that identical changes are tested once.
    """
    try:
        changes = await workspace.changes()
    except UnusableChanges as error:
        return "", Score.zero(str(error))
    patch = await anyio.to_thread.run_sync(to_patch, changes, workspace.snapshot.folder)
    if not workspace.config.tasks.reward:
        return patch, await grade_changes(workspace, changes, reported_commands, shared)
    violation = await find_violation(workspace, changes, reported_commands)
    if violation:
        return patch, Score.of(violation)
    return patch, await grader(workspace.task, patch, False)


async def _score_by_tests(
    config: Config,
    sandbox: Sandbox,
    repository_slots: anyio.Semaphore,
    task: Task,
    completion: str,
    cut_off: bool,
    answer: str | None = None,
) -> Score:
    """Score a completion by its task's tests. One that was cut off, or that breaks a cheating rule, scores 0.

    `repository_slots` limits how many repository tasks are graded at once. `sandbox` runs the other tasks' tests.
    """

    async def test() -> Score:
        return Score.of(await run_tests(task, completion, sandbox, answer))

    if cut_off:
        return Score.zero("cut off at the length limit")
    if task.repository:
        async with repository_slots:
            return await grade_answer(task, config, completion)
    rules = load_rules(config.tasks.rules)
    code = code_of(task, completion, answer)
    violation = first_violation(rules, evidence_in_answer(code, task.solution or ""))
    return Score.of(violation) if violation else await retry_on_sandbox_error(test)


async def _score_by_function(
    function: Callable[..., Any],
    config: TasksConfig,
    slots: anyio.Semaphore,
    task: Task,
    completion: str,
    _cut_off: bool,
    _answer: str | None = None,
) -> Score:
    """Call the user's reward function. An exception, a timeout or a bad return value is a failure with no reward."""
    try:
        async with slots:  # Limits concurrent calls. Waiting here does not count towards the timeout.
            with anyio.move_on_after(config.reward_timeout_s) as clock:
                call = partial(function, task.model_dump(mode="json"), completion)
                own_thread = anyio.CapacityLimiter(1)
                reward = await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=own_thread)
                if inspect.isawaitable(reward):
                    reward = await reward
        if clock.cancelled_caught:
            raise RunError(f"it took over {config.reward_timeout_s:g} s; speed it up, or raise tasks.reward_timeout_s")
        if hasattr(reward, "item"):  # numpy and torch scalars
            reward = reward.item()
    except (Exception, SystemExit) as error:
        return Score(None, failure=Failure(reason="reward_error", detail=f"{config.reward}: {one_line(error)}"))
    if not isinstance(reward, int | float) or not -MAX_REWARD <= reward <= MAX_REWARD:
        detail = f"{config.reward} returned {reward!r:.100}, not a number within ±{MAX_REWARD:g}"
        return Score(None, failure=Failure(reason="reward_error", detail=detail))
    return Score(float(reward), Verdict(passed=float(reward) >= 1))
