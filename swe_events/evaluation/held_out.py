"""Pass rates on tasks that training never sees. Their episodes are never published to Kafka, so none is trained on.

Unseen tasks are held out too, but are of kinds that training never shows, and are reported separately. A version is a
numbered set of weights that the trainer published.
"""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
import orjson
import xxhash

from swe_events.config import Config
from swe_events.config.agent_settings import AgentConfig
from swe_events.curation.inspection import TaskSampler
from swe_events.errors import RunError
from swe_events.events import Assignment, Trajectory
from swe_events.events.task import Task
from swe_events.rl.estimates import Estimate, mean_difference, mean_rate, pass_at_k
from swe_events.rollout.agents.agent import Agent, Rollout, events_of
from swe_events.rollout.agents.factory import agent_with_own_engine
from swe_events.rollout.grading.rewards import Score
from swe_events.run_state.eval_episodes import TaskEpisodes, write_episodes
from swe_events.run_state.evaluations import EVALUATIONS, Evaluation, PassRate
from swe_events.store import Store, open_store
from swe_events.tasks.scheduler import episode_samplings, sampling_for
from swe_events.tasks.splits import TaskSet
from swe_events.weights.chain import write_version

_CONCURRENT_TASKS = 96
"""How many tasks are sampled at once: enough to keep the inference engine's batches full."""
_REWARD_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("reward_weights", "reward_with_tests", "pass_part"), True),
    "sets": {"__all__": {"name", "reward", "reward_weights", "reward_with_tests", "pass_part", "agent"}},
}
"""The keys of `[tasks]`, besides `reward`, that change what an evaluation finds."""


class VersionChanged(RunError):
    """The engine's weights were updated in the middle of an evaluation."""


@dataclass(frozen=True)
class TaskResult:
    """The scores of one task's greedy and sampled episodes. Pass rates leave out ungraded episodes."""

    greedy: Score
    greedy_answer: str
    sampled: list[Score]
    episodes: list[Trajectory] = field(default_factory=list)

    def pass_at(self, k: int) -> float | None:
        """The estimate of pass@k, or None if fewer than k sampled episodes were graded."""
        graded = [score.passed for score in self.sampled if score.verdict]
        return pass_at_k(len(graded), sum(graded), k) if len(graded) >= k else None


TaskResults = dict[str, TaskResult]
"""Each task's result, by task id."""


async def evaluate(
    agent: Agent,
    config: Config,
    tasks: TaskSet,
    version: int,
    on_progress: Callable[[int, int], None] = lambda _done, _total: None,
) -> Evaluation:
    """Sample the held-out tasks on an agent that serves `version`, and return the pass rates."""
    return summarise(await sample_held_out(agent, config, tasks, version, on_progress), tasks, version)


async def sample_held_out(
    agent: Agent, config: Config, tasks: TaskSet, version: int, on_progress: Callable[[int, int], None]
) -> TaskResults:
    """Roll out each held-out and unseen task, once greedily and `eval.samples` times with sampling.

    The agent's engine must serve `version` throughout. Every version gets the same seeds. `on_progress` is called with
    the number of tasks done and the total.
    """
    if not tasks.held_out:
        raise RunError('no task is held out; raise tasks.held_out_share, or give some "split": "held_out"')
    samples = config.eval.samples or 1
    all_tasks = tasks.held_out + tasks.unseen
    pending = iter(all_tasks)
    outcomes = TaskResults()

    async def work() -> None:
        """Take tasks from the shared iterator, roll each out, and put its result in `outcomes`."""
        for task in pending:
            sampling = sampling_for(config, task, f"eval/{task.id}")
            samplings = [sampling.model_copy(update={"temperature": 0}), *episode_samplings(sampling, samples)]
            episodes = await agent.rollout(task, samplings, version)
            generations = [episode.generation for episode in episodes if episode.generation]
            if any(span.version != version for generation in generations for span in generation.versions):
                raise VersionChanged(
                    f"the engine left version {version} while it was being evaluated; use swe-events eval"
                )
            greedy, *sampled = episodes
            trajectories = _without_tokens(task, episodes, version)
            scores = [episode.score for episode in sampled]
            outcomes[task.id] = TaskResult(greedy.score, greedy.completion, scores, trajectories)
            on_progress(len(outcomes), len(all_tasks))

    async with anyio.create_task_group() as workers:
        for _ in range(_CONCURRENT_TASKS):
            workers.start_soon(work)
    return {task.id: outcomes[task.id] for task in all_tasks}


def _without_tokens(task: Task, episodes: list[Rollout], version: int) -> list[Trajectory]:
    """Convert the episodes to `Trajectory` records without their token data, to be stored for people to read."""
    trajectories = []
    for number, rollout in enumerate(episodes):  # One group per episode, since `group_size` has an upper limit.
        assignment = Assignment(
            run_id="eval", group=number, group_size=1, min_version=version, task=task, sampling=rollout.sampling
        )
        trajectory = events_of(assignment, "eval", 0, rollout)[-1]
        assert isinstance(trajectory, Trajectory)
        trajectories.append(trajectory.model_copy(update={"purpose": "eval", "segments": []}))
    return trajectories


def summarise(outcomes: TaskResults, tasks: TaskSet, version: int) -> Evaluation:
    """The pass rates of the held-out tasks, and separately of the unseen ones."""
    held_out = _pass_rate([outcomes[task.id] for task in tasks.held_out])
    unseen = _pass_rate([outcomes[task.id] for task in tasks.unseen]) if tasks.unseen else None
    samples = len(outcomes[tasks.held_out[0].id].sampled)
    by_set = defaultdict(list)
    for task in tasks.held_out:
        if task.task_set:
            by_set[task.task_set].append(outcomes[task.id])
    sets = {name: _pass_rate(own) for name, own in by_set.items() if any(each.pass_at(1) is not None for each in own)}
    return Evaluation(**dict(held_out), version=version, samples=samples, unseen=unseen, sets=sets)


def record_evaluation(store: Store, config: Config, tasks: TaskSet, version: int, outcomes: TaskResults) -> Evaluation:
    """Store the episodes, and then the pass rates."""
    evaluation = summarise(outcomes, tasks, version)
    key = evaluation_key(config, tasks, version)
    by_task = [
        TaskEpisodes(
            version=version,
            task_id=task.id,
            split=task.split or "held_out",
            prompt=task.prompt_text(),
            episodes=outcomes[task.id].episodes,
        )
        for task in tasks.held_out + tasks.unseen
    ]
    write_episodes(store, key, by_task)
    store.put(key, evaluation.to_bytes())
    return evaluation


def evaluation_key(config: Config, tasks: TaskSet, version: int) -> str:
    """An evaluation's key in the store. It hashes the tasks and settings, so that a stored result can be reused."""
    # For a bash-only agent, leave the tool settings out of the hash, so that older stored evaluations keep their keys.
    shell_only = AgentConfig(tools=["bash"])
    unused = {"tools", "view_lines"} if config.agent.tools == shell_only.tools else None
    inputs = [task.content_hash() for task in tasks.held_out + tasks.unseen]
    inputs += [
        config.sampling.model_dump_json(exclude={"group_size"}),
        str(config.eval.samples),
        str(config.tasks.reward),
    ]
    if config.agent != shell_only:
        inputs.append(config.agent.model_dump_json(exclude=unused))
    rewards = config.tasks.model_dump_json(include=_REWARD_SETTINGS, exclude_defaults=True)
    if rewards != "{}":
        inputs.append(rewards)
    return f"{EVALUATIONS}/{version:08d}-{xxhash.xxh3_64_hexdigest(orjson.dumps(inputs))}.json"


def compare(new: TaskResults, old: TaskResults, tasks: Sequence[Task]) -> dict[int, Estimate]:
    """The gain from `old` to `new` in pass@k, by k.

    Results are paired by task, so that differences in task difficulty do not widen the confidence interval.
    """
    gains = {}
    for k in _reported_ks(new[tasks[0].id]):
        pairs = [(new[task.id].pass_at(k), old[task.id].pass_at(k)) for task in tasks]
        differences = [after - before for after, before in pairs if after is not None and before is not None]
        if differences:
            gains[k] = mean_difference(differences)
    return gains


def as_predictions(outcomes: TaskResults, model: str) -> str:
    """Each task's greedily decoded patch, as the predictions JSONL that SWE-bench's evaluation script reads."""
    rows = (
        {"instance_id": name, "model_name_or_path": model, "model_patch": outcome.greedy_answer}
        for name, outcome in outcomes.items()
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


@asynccontextmanager
async def agent_at_version(config: Config, version: int) -> AsyncIterator[Agent]:
    """Yield an agent that samples from a published version on its own engine, leaving the run's engines alone."""
    with tempfile.TemporaryDirectory(prefix="swe-events-eval-") as folder:
        write_version(open_store(config), version, Path(folder))
        async with agent_with_own_engine(config, Path(folder), version) as agent:
            yield agent


@asynccontextmanager
async def sampler_of(
    open_agent: Callable[[], AbstractAsyncContextManager[Agent]], config: Config
) -> AsyncIterator[TaskSampler]:
    """Yield a function that samples episodes of a task and returns their scores, to measure the task's difficulty.

    `open_agent` is not called until that function is first used.
    """
    wanted = anyio.Event()
    ready = anyio.Event()
    agents: list[Agent] = []

    async def hold_agent() -> None:
        await wanted.wait()
        async with open_agent() as agent:
            agents.append(agent)
            ready.set()
            await anyio.sleep_forever()

    async def rollout(task: Task, samples: int, min_version: int) -> list[Score]:
        wanted.set()
        await ready.wait()
        samplings = episode_samplings(sampling_for(config, task, f"difficulty/{task.id}"), samples)
        episodes = await agents[0].rollout(task, samplings, min_version)
        return [episode.score for episode in episodes]

    async with anyio.create_task_group() as holder:
        holder.start_soon(hold_agent)
        yield rollout
        holder.cancel_scope.cancel()


def _reported_ks(outcome: TaskResult) -> list[int]:
    """The k of each pass@k to report: the number of samples, and the powers of two up to it."""
    samples = len(outcome.sampled)
    return sorted({samples, *(1 << power for power in range(samples.bit_length()))})


def _pass_rate(outcomes: list[TaskResult]) -> PassRate:
    """Average pass@k and the greedy pass rate over the tasks, leaving out those with too few graded episodes."""
    by_k: dict[int, list[float]] = {}
    for k in _reported_ks(outcomes[0]):
        task_rates = [outcome.pass_at(k) for outcome in outcomes]
        by_k[k] = [rate for rate in task_rates if rate is not None]
    if not by_k[1]:
        raise RunError(f"no held-out episode could be scored: {outcomes[0].sampled[-1].detail}")
    estimates = {k: mean_rate(rates) for k, rates in by_k.items() if rates}
    greedy_passes = [outcome.greedy.passed for outcome in outcomes if outcome.greedy.verdict]
    return PassRate(
        tasks=len(by_k[1]),
        pass_rate=estimates[1].value,
        low=estimates[1].low,
        high=estimates[1].high,
        greedy_pass_rate=statistics.fmean(greedy_passes or [0]),
        ungraded=len(outcomes) - len(by_k[1]),
        pass_at_k=estimates,
    )
