"""Pass rates on tasks that training never sees."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from swe_events.agents.single_turn import SingleTurnAgent, episode_samplings, sampling_for
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.store.documents import Document
from swe_events.tasks.splits import TaskSet
from swe_events.tasks.task import Task

_CONCURRENT_TASKS = 48
_Z_95 = 1.959964


class PassRate(Document):
    tasks: int
    pass_rate: float
    """The mean over tasks of the share of sampled episodes that pass."""
    low: float
    high: float
    """With `low`, a 95% interval."""
    greedy_pass_rate: float
    ungraded: int
    """Tasks left out because the grader or the engine failed on them."""


class Evaluation(PassRate):
    """One version on the held-out tasks. `run` keeps these in `evals/`."""

    version: int
    samples: int
    unseen: PassRate | None
    """The same on tasks of kinds that training never shows."""


class _TaskResult(NamedTuple):
    sampled: float
    greedy: bool


async def evaluate(agent: SingleTurnAgent, config: Config, tasks: TaskSet, version: int) -> Evaluation:
    """The agent's engine must serve `version` throughout. Every version gets the same seeds."""
    if not tasks.held_out:
        raise RunError('no task is held out; raise tasks.held_out_share, or give some "split": "held_out"')
    samples = config.eval.samples or 1
    held_out = await _pass_rate(agent, config, tasks.held_out, samples, version)
    unseen = await _pass_rate(agent, config, tasks.unseen, samples, version) if tasks.unseen else None
    return Evaluation(**dict(held_out), version=version, samples=samples, unseen=unseen)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Each task counts as one trial. Its samples are correlated, so counting them all would overstate our certainty."""
    spread = _Z_95**2 / count
    centre, margin = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0, min(rate, (centre - margin) / (1 + spread))), min(1, max(rate, (centre + margin) / (1 + spread)))


async def _pass_rate(
    agent: SingleTurnAgent, config: Config, tasks: Sequence[Task], samples: int, version: int
) -> PassRate:
    results: list[_TaskResult] = []
    failures: list[str] = []
    pending = iter(tasks)

    async def work() -> None:
        for task in pending:
            sampling = sampling_for(config, task, f"eval/{task.id}")
            samplings = [sampling.model_copy(update={"temperature": 0}), *episode_samplings(sampling, samples)]
            scores = [played.score for played in await agent.play(task, samplings, version)]
            greedy, *sampled = [score.verdict.passed if score.verdict else None for score in scores]
            if graded := [passed for passed in sampled if passed is not None]:
                results.append(_TaskResult(statistics.fmean(graded), bool(greedy)))
            else:
                failures.extend(score.failure.detail for score in scores[-1:] if score.failure)

    async with anyio.create_task_group() as workers:
        for _ in range(_CONCURRENT_TASKS):
            workers.start_soon(work)
    if not results:
        raise RunError(f"no held-out episode could be scored: {failures[0]}")
    rate = statistics.fmean(result.sampled for result in results)
    low, high = wilson_interval(rate, len(results))
    greedy_rate = statistics.fmean(result.greedy for result in results)
    return PassRate(
        tasks=len(results), pass_rate=rate, low=low, high=high, greedy_pass_rate=greedy_rate, ungraded=len(failures)
    )
