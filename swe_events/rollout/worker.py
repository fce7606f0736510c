"""The rollout worker's loop: take assignments from the bus, roll them out, and publish the trajectories.

An assignment asks for one group of episodes on a task, or for one of them. The bus is the run's Kafka topics.
"""

import resource
import secrets

import anyio.to_thread
import structlog

from swe_events.bus import Bus
from swe_events.bus.heartbeats import heartbeats
from swe_events.bus.work_queue import work_on
from swe_events.config import Config
from swe_events.events import Assignment, Costs, Failure, Trajectory
from swe_events.events.episodes import trajectory_id
from swe_events.rollout.agents.agent import Agent, Rollout
from swe_events.rollout.agents.multi_turn import MultiTurnAgent
from swe_events.rollout.durable import DurableGroup
from swe_events.rollout.grading.score import Score
from swe_events.rollout.proxy.journal import Journal
from swe_events.rollout.workspace.folders import remove_abandoned
from swe_events.rollout.workspace.pods import remove_ended_pods
from swe_events.rollout.workspace.snapshots import prefetch
from swe_events.service.activity import counted
from swe_events.service.draining import Drain
from swe_events.tasks.scheduler import episode_samplings

log = structlog.get_logger(__name__)

_FETCHES_AHEAD = 2


async def run_worker(agent: Agent, bus: Bus, config: Config, drain: Drain) -> None:
    """Roll out assignments, `rollout.concurrent_groups` at a time, until cancelled or `drain` asks for a stop."""

    def is_durable(assignment: Assignment) -> bool:
        """A whole group of single turns is quick, and is simply sampled again after a crash."""
        chosen = agent.for_task(assignment.task, assignment.group)
        return isinstance(chosen, MultiTurnAgent) or assignment.index is not None

    async def roll_out(assignment: Assignment) -> None:
        async def run_episode(index: int, journal: Journal) -> Rollout:
            sampling = episode_samplings(assignment.sampling, assignment.group_size)[index]
            chosen = agent.for_task(assignment.task, assignment.group)
            with counted("episodes"):
                return await chosen.episode(assignment.task, sampling, assignment.min_version, journal)

        if is_durable(assignment):
            with counted("tasks"):
                await DurableGroup(bus, assignment).complete(run_episode)
            return
        with counted("tasks"), counted("episodes", assignment.group_size):
            events = await agent.attempt(assignment)
        await bus.publish(*events)
        rewards = [event.reward for event in events if isinstance(event, Trajectory)]
        log.info("group published", group=assignment.group, task=assignment.task.id, rewards=rewards)

    async def give_up(assignment: Assignment, reason: str) -> None:
        """After several workers have died on an assignment, fail its unfinished episodes, and keep the others."""
        failure = Failure(reason="worker_died", detail=f"task {assignment.task.id}: {reason}")

        async def fail(_index: int, _journal: Journal) -> Rollout:
            return Rollout(assignment.sampling, Score(None, failure=failure), Costs())

        if is_durable(assignment):
            await DurableGroup(bus, assignment).complete(fail)
        else:
            await bus.publish(_failed_attempt(assignment, failure))

    async def fetch_ahead(assignment: Assignment) -> None:
        repository = assignment.task.repository
        if repository:
            await anyio.to_thread.run_sync(prefetch, repository, config, abandon_on_cancel=True, limiter=fetchers)

    fetchers = anyio.CapacityLimiter(_FETCHES_AHEAD)
    await anyio.to_thread.run_sync(remove_abandoned)
    if config.sandbox.runtime == "kubernetes":
        await anyio.to_thread.run_sync(remove_ended_pods, config.sandbox)
    # Each open workspace holds a few descriptors, and the usual soft limit is 1,024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    records_a_group = config.sampling.group_size if config.rollout.split_groups else 1
    concurrency = config.rollout.concurrent_groups * records_a_group
    async with heartbeats(bus, concurrency):
        await work_on(bus, Assignment, roll_out, concurrency, drain, give_up, fetch_ahead)


def _failed_attempt(assignment: Assignment, failure: Failure) -> Trajectory:
    """The failed trajectory to publish in place of a whole group, once several workers have died on its assignment.

    Its `group_size` is 1, so the trainer sees a complete group and can drop it at once, and the group is replaced.
    """
    attempt = secrets.token_hex(4)
    return Trajectory(
        id=trajectory_id(assignment.group, attempt, 0),
        run_id=assignment.run_id,
        group=assignment.group,
        attempt=attempt,
        index=0,
        group_size=1,
        task_id=assignment.task.id,
        task_hash=assignment.task.content_hash(),
        task_set=assignment.task.task_set,
        completion="",
        reward=None,
        failure=failure,
        finish_reason="error",
        sampling=assignment.sampling,
        costs=Costs(),
        masks_hash=None,
        segments=[],
    )
