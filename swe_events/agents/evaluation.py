"""Pass rates on tasks that training never sees."""

import math
import statistics
from collections.abc import Callable

import anyio

from swe_events.agents.single_turn import SingleTurnAgent, episode_samplings, sampling_for
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.store.documents import Document
from swe_events.tasks.rewards import Score
from swe_events.tasks.splits import TaskSet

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


async def evaluate(
    agent: SingleTurnAgent,
    config: Config,
    tasks: TaskSet,
    version: int,
    on_progress: Callable[[int, int], None] = lambda _done, _total: None,
) -> Evaluation:
    """The agent's engine must serve `version` throughout. Every version gets the same seeds."""
    if not tasks.held_out:
        raise RunError('no task is held out; raise tasks.held_out_share, or give some "split": "held_out"')
    samples, everything = config.eval.samples or 1, tasks.held_out + tasks.unseen
    pending, scores = iter(everything), dict[str, list[Score]]()

    async def work() -> None:
        for task in pending:
            sampling = sampling_for(config, task, f"eval/{task.id}")
            samplings = [sampling.model_copy(update={"temperature": 0}), *episode_samplings(sampling, samples)]
            episodes = await agent.play(task, samplings, version)
            if any(
                span.version != version for each in episodes if each.generation for span in each.generation.versions
            ):
                raise RunError(f"the engine left version {version} while it was being evaluated; use swe-events eval")
            scores[task.id] = [played.score for played in episodes]
            on_progress(len(scores), len(everything))

    async with anyio.create_task_group() as workers:
        for _ in range(_CONCURRENT_TASKS):
            workers.start_soon(work)
    held_out = _pass_rate([scores[task.id] for task in tasks.held_out])
    unseen = _pass_rate([scores[task.id] for task in tasks.unseen]) if tasks.unseen else None
    return Evaluation(**dict(held_out), version=version, samples=samples, unseen=unseen)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Each task counts as one trial. Its samples are correlated, so counting them all would overstate our certainty."""
    spread = _Z_95**2 / count
    centre, margin = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0, min(rate, (centre - margin) / (1 + spread))), min(1, max(rate, (centre + margin) / (1 + spread)))


def _pass_rate(by_task: list[list[Score]]) -> PassRate:
    """Each task's first score is its greedy episode's. An episode that could not be scored counts for nothing."""
    sampled = [[score.verdict.passed for score in scores[1:] if score.verdict] for scores in by_task]
    if not (rates := [statistics.fmean(passes) for passes in sampled if passes]):
        raise RunError(f"no held-out episode could be scored: {by_task[0][-1].detail}")
    greedy = [scores[0].verdict.passed for scores in by_task if scores[0].verdict]
    low, high = wilson_interval(rate := statistics.fmean(rates), len(rates))
    return PassRate(
        tasks=len(rates),
        pass_rate=rate,
        low=low,
        high=high,
        greedy_pass_rate=statistics.fmean(greedy or [0]),
        ungraded=len(by_task) - len(rates),
    )
