"""The rollout worker's loop: take assignments from the bus, roll them out, and publish the trajectories.

An assignment asks for one group of episodes on a task. The bus is the run's Kafka topics.
"""

import secrets

import anyio.to_thread
import structlog

from swe_events.bus import Bus
from swe_events.bus.work_queue import work_on
from swe_events.config import Config
from swe_events.events import Assignment, Costs, Failure, Trajectory
from swe_events.events.episodes import trajectory_id
from swe_events.rollout.agents.agent import Agent
from swe_events.rollout.workspace.folders import remove_abandoned
from swe_events.rollout.workspace.pods import remove_ended_pods
from swe_events.rollout.workspace.snapshots import prefetch
from swe_events.service.draining import Drain

log = structlog.get_logger(__name__)

_FETCHES_AHEAD = 2


async def run_worker(agent: Agent, bus: Bus, config: Config, drain: Drain) -> None:
    """Roll out assignments, `rollout.concurrent_groups` at a time, until cancelled or `drain` asks for a stop."""

    async def roll_out(assignment: Assignment) -> None:
        events = await agent.attempt(assignment)
        await bus.publish(*events)
        rewards = [event.reward for event in events if isinstance(event, Trajectory)]
        log.info("group published", group=assignment.group, task=assignment.task.id, rewards=rewards)

    async def give_up(assignment: Assignment, reason: str) -> None:
        await bus.publish(_failed_attempt(assignment, reason))

    async def fetch_ahead(assignment: Assignment) -> None:
        repository = assignment.task.repository
        if repository:
            await anyio.to_thread.run_sync(prefetch, repository, config, abandon_on_cancel=True, limiter=fetchers)

    fetchers = anyio.CapacityLimiter(_FETCHES_AHEAD)
    await anyio.to_thread.run_sync(remove_abandoned)
    if config.sandbox.runtime == "kubernetes":
        await anyio.to_thread.run_sync(remove_ended_pods, config.sandbox)
    await work_on(bus, Assignment, roll_out, config.rollout.concurrent_groups, drain, give_up, fetch_ahead)


def _failed_attempt(assignment: Assignment, reason: str) -> Trajectory:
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
        completion="",
        reward=None,
        failure=Failure(reason="worker_died", detail=f"task {assignment.task.id}: {reason}"),
        finish_reason="error",
        sampling=assignment.sampling,
        costs=Costs(),
        masks_hash=None,
        segments=[],
    )
