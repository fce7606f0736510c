"""Compute an episode's reward, from the task's tests, from the user's own function, or from both.

async with open_grader(config) as grader:
    score = await grader(task, completion, cut_off)  # In a repository, the completion is a diff or a script.
    diff, score = await grade_workspace(workspace, grader, commands_in_tool_calls)
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext

import anyio
import anyio.to_thread

from swe_events.config import Config
from swe_events.events.task import Task
from swe_events.rollout.grading.cheating import evidence_in_answer, first_violation
from swe_events.rollout.grading.function_tests import code_of, run_tests
from swe_events.rollout.grading.own_reward import EpisodeRecord, OwnReward
from swe_events.rollout.grading.repository import SharedScores, find_violation, grade_answer, grade_changes
from swe_events.rollout.grading.score import Score, retry_on_sandbox_error
from swe_events.rollout.workspace.changes import UnusableChanges, to_patch
from swe_events.rollout.workspace.workspace import Workspace
from swe_events.tasks.cheating import load_rules
from swe_events.tasks.sandbox import Sandbox, open_sandbox, usable_cores

__all__ = ["Grader", "Score", "grade_workspace", "open_grader"]


class Grader:
    """Scores a completion in the way that its task's set is configured."""

    def __init__(self, config: Config, sandbox: Sandbox | None) -> None:
        self._config = config
        self._sandbox = sandbox
        self._repository_slots = anyio.Semaphore(usable_cores())
        by_set = {name: config.tasks.of_set(name) for name in (None, *config.tasks.set_names)}
        self._own_rewards = {name: OwnReward(tasks) if tasks.reward else None for name, tasks in by_set.items()}

    async def __call__(
        self,
        task: Task,
        completion: str,
        cut_off: bool,
        answer: str | None = None,
        episode: EpisodeRecord | None = None,
    ) -> Score:
        """`cut_off` says that the length limit ended it. `answer` is what follows its reasoning, if that is known."""
        tested = None
        if self._config.tasks.of_set(task.task_set).runs_tests:
            tested = await self._test(task, completion, cut_off, answer)
        episode = episode or EpisodeRecord.of_answer(task, completion, cut_off)
        return await self.add_own_reward(task, completion, episode, tested)

    async def add_own_reward(self, task: Task, completion: str, episode: EpisodeRecord, tested: Score | None) -> Score:
        """The final score, given that of the tests if they were run. An episode that cheated earns nothing more."""
        own_reward = self._own_rewards.get(task.task_set, self._own_rewards[None])
        if tested and (not own_reward or not tested.verdict or tested.verdict.rule):
            return tested
        assert own_reward
        return await own_reward.score(task, completion, episode, tested)

    async def _test(self, task: Task, completion: str, cut_off: bool, answer: str | None) -> Score:
        """Score a completion by its task's tests. One that was cut off, or that breaks a cheating rule, scores 0."""

        async def test() -> Score:
            assert self._sandbox
            return Score.of(await run_tests(task, completion, self._sandbox, answer))

        if cut_off:
            return Score.zero("cut off at the length limit")
        if task.repository:
            async with self._repository_slots:
                return await grade_answer(task, self._config, completion)
        rules = load_rules(self._config.tasks.rules)
        code = code_of(task, completion, answer)
        violation = first_violation(rules, evidence_in_answer(code, task.solution or ""))
        return Score.of(violation) if violation else await retry_on_sandbox_error(test)


@asynccontextmanager
async def open_grader(config: Config) -> AsyncIterator[Grader]:
    """A grader for all of the config's task sets. It has a sandbox if any of them runs tests."""
    load_rules(config.tasks.rules)  # Report a bad rules file at start-up.
    runs_tests = any(tasks.runs_tests for tasks in (config.tasks, *config.tasks.each_set()))
    async with open_sandbox(config.sandbox) if runs_tests else nullcontext() as sandbox:
        yield Grader(config, sandbox)


async def grade_workspace(
    workspace: Workspace,
    grader: Grader | None,
    reported_commands: Sequence[str] = (),
    shared: SharedScores | None = None,
    episode: EpisodeRecord | None = None,
) -> tuple[str, Score]:
    """Grade a workspace's changes. Returns them as a diff, and their score. A user's reward function gets the diff.

    Only that function needs the `grader`.
    The workspace is the episode's sandboxed copy of the task's files. `reported_commands` are the shell commands in the
    model's tool calls. They are checked for cheating too, since the workspace does not record the commands that an
    external agent program runs. `shared` caches test scores, so that identical changes are tested once.
    """
    task = workspace.task
    try:
        changes = await workspace.changes()
    except UnusableChanges as error:
        return "", Score.zero(str(error))
    patch = await anyio.to_thread.run_sync(to_patch, changes, workspace.snapshot.folder)
    tested = None
    tasks = workspace.config.tasks.of_set(task.task_set)
    if tasks.runs_tests:
        tested = await grade_changes(workspace, changes, reported_commands, shared)
        if not tasks.reward:
            return patch, tested
    elif violation := await find_violation(workspace, changes, reported_commands):
        return patch, Score.of(violation)
    assert grader
    episode = episode or EpisodeRecord.of_answer(task, patch, cut_off=False)
    return patch, await grader.add_own_reward(task, patch, episode, tested)
