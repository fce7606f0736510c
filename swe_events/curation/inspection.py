"""Check one task: its reference solution must always pass, and wrong solutions must fail. Can also measure difficulty.

The task arrives as a `Candidate`, which adds the settings of the check, and the result is a `Finding`. A mutant is the
reference solution with one small change. It survives if the tests still pass.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio.to_thread

from swe_events.config import Config
from swe_events.curation.mutants import Mutant, constant_answer, function_mutants, repository_mutants
from swe_events.events import Candidate, Finding, Rejection
from swe_events.events.task import Task
from swe_events.rollout.grading.answers import changes_of_answer
from swe_events.rollout.grading.rewards import Grader, Score
from swe_events.rollout.grading.score import BROKEN_GRADER
from swe_events.rollout.grading.verdicts import NO_NETWORK
from swe_events.rollout.workspace.workspace import open_workspace
from swe_events.tasks.checks import find_flaw
from swe_events.tasks.sandbox import SandboxError

UNCHECKED = "unchecked"
"""The rejection reason when the check itself failed, as with a broken sandbox. The next check retries the task."""
TaskSampler = Callable[[Task, int, int], Awaitable[Sequence[Score]]]
"""Samples and scores episodes. Takes a task, a number of episodes, and the oldest weight version to sample from."""


class _Rejected(Exception):
    """Ends an inspection early with a rejection."""

    def __init__(self, reason: str, detail: str) -> None:
        self.rejection = Rejection(reason=reason, detail=detail[:1000])


@dataclass(frozen=True)
class Inspector:
    """Grades a task's reference solution, trivial solutions and mutants. `sampler` is only for measuring difficulty."""

    config: Config
    grader: Grader
    sampler: TaskSampler | None = None

    async def inspect(self, candidate: Candidate) -> Finding:
        """Run the checks in order, up to the first that rejects the task, and return what they found."""
        task = candidate.task
        found: dict[str, Any] = {"has_reference": task.solution is not None}
        try:
            if flaw := find_flaw(task, need_tests=self.config.tasks.runs_tests):
                raise _Rejected("broken-tests", flaw)
            if task.solution is not None:
                await self._reference_passes(task, task.solution, candidate.tries)
            await self._trivial_answers_fail(task)
            mutants = await self._mutants(task, candidate.mutants)
            survivors = []
            for mutant in mutants:
                score = await self._grade(task, mutant.answer)
                if score.passed:
                    survivors.append(mutant.change)
            found["survivors"] = survivors
            found["mutants"] = len(mutants)
            if candidate.samples:
                found |= await self._difficulty(candidate)
        except _Rejected as rejected:
            found["rejection"] = rejected.rejection
        except SandboxError as error:
            found["rejection"] = Rejection(reason=UNCHECKED, detail=str(error))
        return Finding(run_id=candidate.run_id, candidate_id=candidate.id, task_id=task.id, **found)

    async def _grade(self, task: Task, answer: str) -> Score:
        score = await self.grader(task, answer, False)
        if score.failure and score.failure.reason != BROKEN_GRADER:
            raise _Rejected(UNCHECKED, score.detail)
        return score

    async def _reference_passes(self, task: Task, reference: str, tries: int) -> None:
        """Grade the reference solution `tries` times. If any try fails, reject the task with the likeliest cause."""
        scores = [await self._grade(task, reference) for _ in range(tries)]
        failed = [score for score in scores if not score.passed]
        if not failed:
            return
        first = failed[0]
        if len(failed) < tries:
            raise _Rejected("flaky", f"the reference failed {len(failed)} of {tries} tries: {first.detail}")
        if first.verdict and first.verdict.rule:
            raise _Rejected("reference-cheats", f"by the rule {first.verdict.rule}, the reference {first.detail}")
        if task.repository and not (task.repository.verifier.network and self.config.sandbox.grading_network):
            lines = (line[:300] for line in first.log.splitlines())
            error_line = next(filter(NO_NETWORK.search, lines), None)
            if error_line:
                hint = "set sandbox.grading_network = true"
                if not task.repository.verifier.network:
                    hint += ", and allow the network in the task"
                raise _Rejected("needs-network", f'its tests may not use the network ("{error_line.strip()}"); {hint}')
        last_lines = " | ".join(first.log.strip().splitlines()[-3:])
        raise _Rejected("reference-fails", first.detail + (f"; the log ends: {last_lines}" if last_lines else ""))

    async def _trivial_answers_fail(self, task: Task) -> None:
        """Reject the task if its tests pass an empty solution, or a solution that returns a constant."""
        if (await self._grade(task, "")).passed:
            raise _Rejected("empty-passes", "an empty answer passes")
        constant = None if task.repository or self.config.tasks.reward else constant_answer(task)
        if constant and (await self._grade(task, constant)).passed:
            raise _Rejected("constant-passes", "an answer that returns one value, whatever its input, passes")

    async def _mutants(self, task: Task, count: int) -> list[Mutant]:
        """Up to `count` mutants. Empty if there is no reference solution, or a reward function replaces the tests."""
        if not count or task.solution is None or self.config.tasks.reward:
            return []
        if not task.repository:
            return function_mutants(task, count)
        async with open_workspace(task, self.config) as workspace:
            fix, _ = await changes_of_answer(task.solution, workspace)
            return await anyio.to_thread.run_sync(repository_mutants, task, fix, workspace.snapshot.folder, count)

    async def _difficulty(self, candidate: Candidate) -> dict[str, int]:
        """Sample the policy on the task, and count the episodes that were graded and those that passed."""
        assert self.sampler
        scores = await self.sampler(candidate.task, candidate.samples, candidate.min_version)
        graded = [score for score in scores if score.verdict]
        if not graded:
            raise _Rejected(UNCHECKED, scores[0].detail)
        return {"sampled": len(graded), "passed": sum(score.passed for score in graded)}
