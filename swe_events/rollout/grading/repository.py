"""Grade an agent's work in a repository: check the cheating rules first, then run the hidden tests.

A workspace is a sandboxed copy of the task's files. `reported_commands` are the shell commands in the model's tool
calls. They are needed because `workspace.commands` omits what an external agent runs.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import anyio.to_thread

from swe_events.config import Config
from swe_events.events import Failure, Verdict
from swe_events.events.task import Task
from swe_events.rollout.grading.answers import changes_of_answer
from swe_events.rollout.grading.cheating import (
    Evidence,
    evidence_in_changes,
    evidence_in_commands,
    first_violation,
    solution_mentions,
)
from swe_events.rollout.grading.harmless import without_harmless
from swe_events.rollout.grading.hidden_tests import run_hidden_tests, run_tests_on_container
from swe_events.rollout.grading.score import BROKEN_GRADER, Score, retry_on_sandbox_error
from swe_events.rollout.workspace.changes import Changes, Entry, UnusableChanges
from swe_events.rollout.workspace.workspace import Workspace, open_workspace
from swe_events.tasks.cheating import load_rules

_LOG_CHARACTERS = 8000
_MAX_CONTROLS = 10_000
_FAILED_CONTROL_S = 600
"""How long a control run that did not pass is remembered. What it lacked may come back."""

_Key = frozenset[tuple[str, Entry | None]]


@dataclass
class _Control:
    """A task's score for its reference solution, or for no change if it has none."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    score: Score | None = None
    expires_at: float = math.inf


_controls: OrderedDict[tuple[str, str], _Control] = OrderedDict()


class SharedScores:
    """A cache of one task's hidden-test scores, so that episodes with identical changes share one test run."""

    def __init__(self) -> None:
        self._locks: defaultdict[_Key, anyio.Lock] = defaultdict(anyio.Lock)
        self._scores: dict[_Key, Score] = {}

    async def score(self, task: Task, config: Config, changes: Changes) -> Score:
        """Run the hidden tests on `changes`, unless their score is cached. After a sandbox error, run them again."""
        key = frozenset(changes.items())
        async with self._locks[key]:
            if key not in self._scores or self._scores[key].failure:
                self._scores[key] = await retry_on_sandbox_error(lambda: run_hidden_tests(task, config, changes))
            return self._scores[key]


async def find_violation(workspace: Workspace, changes: Changes, reported_commands: Sequence[str]) -> Verdict | None:
    """A failing verdict if the episode's commands or changes break a cheating rule, and otherwise None."""
    task = workspace.task
    allowed = {"network": workspace.repository.network, "git-history": workspace.repository.in_image}
    rules = load_rules(workspace.config.tasks.rules).without(*filter(allowed.get, allowed))
    # Remove duplicates: the built-in agent's commands are in both lists.
    commands = dict.fromkeys([*workspace.commands, *reported_commands])

    def gather() -> tuple[list[Evidence], Verdict | None]:
        in_files = evidence_in_changes(rules, changes, workspace.snapshot.folder, task) if task.repository else ()
        evidence = [*evidence_in_commands(commands), *in_files]
        return evidence, first_violation(rules, evidence)

    evidence, violation = await anyio.to_thread.run_sync(gather)
    if violation is None:
        return None
    return await anyio.to_thread.run_sync(first_violation, rules, await without_harmless(evidence, workspace))


async def grade_changes(
    workspace: Workspace, changes: Changes, reported_commands: Sequence[str] = (), shared: SharedScores | None = None
) -> Score:
    """Score 0 if a cheating rule is broken, and otherwise by the hidden tests.

    `shared` is a cache that lets episodes with identical changes share one test run.
    """
    violation = await find_violation(workspace, changes, reported_commands)
    if violation:
        return Score.of(violation)
    score = await _test(workspace, changes, shared)
    if score.lack or (score.passed and score.spared):
        return _beside_control(workspace.task, score, await _control(workspace.task, workspace.config))
    return score


async def grade_answer(task: Task, config: Config, answer: str) -> Score:
    """Grade `answer`, a solution given as text: a diff, or a shell script that makes the changes when run."""

    async def grade() -> Score:
        async with open_workspace(task, config) as workspace:
            try:
                changes, log = await changes_of_answer(answer, workspace)
            except UnusableChanges as error:
                return Score.zero(str(error))
            score = await grade_changes(workspace, changes)
            return replace(score, log=(log + score.log)[-_LOG_CHARACTERS:])

    return await retry_on_sandbox_error(grade)


async def _test(workspace: Workspace, changes: Changes, shared: SharedScores | None = None) -> Score:
    """Run the hidden tests: on the whole container if the task is about that, or else on the changes alone."""
    task = workspace.task
    if workspace.repository.in_image:
        return await retry_on_sandbox_error(lambda: run_tests_on_container(workspace))
    # Leave out the agent's own test files, which would run in the same process as the hidden tests.
    verifier = workspace.repository.verifier
    if verifier.must_pass or verifier.expected:
        rules = load_rules(workspace.config.tasks.rules)
        changes = {
            path: entry
            for path, entry in changes.items()
            if not rules.is_test_file(path) or solution_mentions(task, path)
        }
    changes = {path: entry for path, entry in changes.items() if path not in workspace.repository.hidden}
    return await (shared or SharedScores()).score(task, workspace.config, changes)


def _beside_control(task: Task, score: Score, control: Score) -> Score:
    """Decide whether the answer or the task is the cause of a spared test, or of a missing tool or network.

    The log cannot tell, as the answer's code may print anything.
    """
    if control.failure:
        return control
    if score.passed:
        spared = sorted(score.spared - control.spared)
        if spared:
            return Score.zero(f"kept {spared[0]} from running, or from counting as failed", "spare-tests", score.log)
    elif (task.solution is None and control.lack) or (task.solution is not None and not control.passed):
        detail = f"the tests cannot run here: {control.lack or score.lack}"
        return Score(None, failure=Failure(reason=BROKEN_GRADER, detail=detail), log=score.log)
    return score


async def _control(task: Task, config: Config) -> Score:
    """The task's control run, which a worker makes once."""

    async def run() -> Score:
        async with open_workspace(task, config) as workspace:
            try:
                changes, _ = await changes_of_answer(task.solution or "", workspace)
            except UnusableChanges as error:
                return Score.zero(str(error))
            return await _test(workspace, changes)

    control = _controls.setdefault((task.content_hash(), config.sandbox.model_dump_json()), _Control())
    if len(_controls) > _MAX_CONTROLS:
        _controls.popitem(last=False)
    async with control.lock:
        if control.score is None or control.score.failure or anyio.current_time() > control.expires_at:
            control.score = replace(await retry_on_sandbox_error(run), log="")
            control.expires_at = anyio.current_time() + _FAILED_CONTROL_S if control.score.lack else math.inf
        return control.score
