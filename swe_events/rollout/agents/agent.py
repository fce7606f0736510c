"""The base class of all agents, and the conversion of their episodes into events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from swe_events.engines.generation import Generation
from swe_events.events import Assignment, Costs, ExpertChoices, Masks, Routing, Sampling, Segment, Trajectory
from swe_events.events.episodes import Turn, trajectory_id
from swe_events.events.task import Task
from swe_events.rollout.grading.rewards import Score
from swe_events.rollout.proxy.journal import Journal
from swe_events.tasks.scheduler import episode_samplings


@dataclass(frozen=True)
class Rollout:
    """One finished episode and its score, before it is turned into events."""

    sampling: Sampling
    score: Score
    costs: Costs
    completion: str = ""
    finish_reason: str = "error"
    generation: Generation | None = None
    """Every sampled token of the episode, in the order of the segments. None if nothing was sampled."""
    segments: list[Segment] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    experts: ExpertChoices | None = None
    harness: str | None = None


class Agent(ABC):
    """Samples episodes of a task, and scores them."""

    @abstractmethod
    async def rollout(self, task: Task, samplings: Sequence[Sampling], min_version: int) -> list[Rollout]:
        """Sample and score one episode for each of `samplings`, on weights no older than `min_version`."""

    def for_task(self, task: Task, label: object) -> "Agent":
        """The agent that runs this task's episodes. `label`, such as a group's number, decides any choice."""
        return self

    async def episode(
        self, task: Task, sampling: Sampling, min_version: int, journal: Journal | None = None
    ) -> Rollout:
        """Sample and score one episode. If it has many turns, each goes into `journal`."""
        [rollout] = await self.rollout(task, [sampling], min_version)
        return rollout

    async def attempt(self, assignment: Assignment) -> list[Trajectory | Masks | Routing]:
        """Sample and score the assigned group, and return the events to publish.

        Each call gets a new attempt id, so that if a group is retried, the episodes of the two tries can be told apart.
        """
        samplings = episode_samplings(assignment.sampling, assignment.group_size)
        agent = self.for_task(assignment.task, assignment.group)
        episodes = await agent.rollout(assignment.task, samplings, assignment.min_version)
        attempt = secrets.token_hex(4)
        events: list[Trajectory | Masks | Routing] = []
        for index, episode in enumerate(episodes):
            events += events_of(assignment, attempt, index, episode)
        return events


class EpisodeAgent(Agent):
    """An agent whose episodes are independent of each other. It runs a group's at once."""

    @abstractmethod
    async def episode(
        self, task: Task, sampling: Sampling, min_version: int, journal: Journal | None = None
    ) -> Rollout: ...

    async def rollout(self, task: Task, samplings: Sequence[Sampling], min_version: int) -> list[Rollout]:
        rollouts: dict[int, Rollout] = {}

        async def run_episode(index: int, sampling: Sampling) -> None:
            rollouts[index] = await self.episode(task, sampling, min_version)

        async with anyio.create_task_group() as episodes:
            for index, sampling in enumerate(samplings):
                episodes.start_soon(run_episode, index, sampling)
        return [rollouts[index] for index in range(len(samplings))]


def events_of(assignment: Assignment, attempt: str, index: int, episode: Rollout) -> list[Trajectory | Masks | Routing]:
    """One episode's events, in publishing order: its masks and routing, if it has any, then its trajectory.

    `Masks` holds the token ids that top-p and top-k left to sample from, and `Routing` holds the MoE expert choices.
    `attempt` is the id of this try at the group, and `index` is the episode's position in the group.
    """
    name = trajectory_id(assignment.group, attempt, index)
    generation = episode.generation
    common: dict[str, Any] = {
        "run_id": assignment.run_id,
        "group": assignment.group,
        "attempt": attempt,
        "index": index,
    }
    experts = episode.experts
    trajectory = Trajectory(
        schema_version=2 if len(episode.segments) > 1 else 1,
        id=name,
        **common,
        group_size=assignment.group_size,
        task_id=assignment.task.id,
        task_hash=assignment.task.content_hash(),
        task_set=assignment.task.task_set,
        completion=episode.completion,
        reward=episode.score.reward,
        reward_parts=episode.score.parts,
        verdict=episode.score.verdict,
        failure=episode.score.failure,
        finish_reason=episode.finish_reason,
        sampling=episode.sampling,
        costs=episode.costs,
        masks_hash=generation.keep_sets.hash if generation else None,
        routing_hash=experts.hash if experts else None,
        segments=episode.segments,
        turns=episode.turns,
        harness=episode.harness,
    )
    masks = [Masks(id=f"{name}.masks", **common, keep_sets=generation.keep_sets)] if generation else []
    routing = [Routing(id=f"{name}.routing", **common, experts=experts)] if experts else []
    return [*masks, *routing, trajectory]
