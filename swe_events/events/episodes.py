"""Rollout events: the assignment of a task to a worker, and the trajectories that the worker publishes."""

from typing import Annotated, Literal, Self

import xxhash
from pydantic import AfterValidator, Field, model_validator

from swe_events.events.envelope import Count, Event, Part
from swe_events.events.segments import Segment, restored
from swe_events.events.task import Task

MAX_GROUP_SIZE = 1024
MAX_REWARD = 1e9
MAX_REWARD_PARTS = 100
DURABLE_ATTEMPT = "durable"
"""The attempt of a group that is continued after a crash, and not sampled again. Its old tokens do not drop it."""
Attempt = Annotated[str, Field(pattern=r"^[0-9a-z]{1,32}$")]
Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]


def trajectory_id(group: int, attempt: str, index: int) -> str:
    return f"{group}-{attempt}-{index}"


class Sampling(Part):
    """The parameters that an engine samples with."""

    temperature: float = Field(ge=0)
    """Logits are divided by this. 0 means greedy decoding."""
    top_p: float = Field(gt=0, le=1)
    """Nucleus sampling: sample among the likeliest tokens that together hold this much probability."""
    top_k: int = Field(ge=1, le=4096)
    """Sample among at most this many tokens. The tokens that pass both `top_k` and `top_p` are the keep-set."""
    max_new_tokens: int = Field(ge=1)
    seed: Count

    def derived(self, label: object) -> Self:
        """A copy whose seed is a hash of `seed` and `label`. The hash has 53 bits, so a JSON double holds it."""
        return self.model_copy(update={"seed": xxhash.xxh3_64_intdigest(f"{self.seed}/{label}".encode()) >> 11})


class Assignment(Event):
    """A request for a rollout worker to sample one group of episodes on a task."""

    topic = "tasks"

    group: Count
    """The group's number. Groups are numbered from 0, in the order they are assigned and trained."""
    group_size: int = Field(ge=1, le=MAX_GROUP_SIZE)
    """How many episodes to sample."""
    min_version: Count
    """The oldest weight version to sample with. Older weights would make the group too stale to train on."""
    task: Task
    sampling: Sampling
    """The group's sampling parameters. Each episode derives its own seed from this seed."""
    index: Count | None = None
    """With `rollout.split_groups`, the one episode of the group that this event asks for."""
    partition: Count | None = None
    """Spreads a split group, or sends a task to the worker that is likely to have its image. By default, `group`."""

    @property
    def work_number(self) -> int:
        """The event's Kafka partition is this number modulo the number of partitions."""
        return self.group if self.partition is None else self.partition


class Verdict(Part):
    """The grader's decision on an episode."""

    passed: bool
    detail: str = ""
    rule: str | None = None
    """The anti-cheating rule that the episode broke, if any."""
    failing_tests: list[str] = Field([])
    """Up to 100 of the tests that a repository task names, and that did not pass."""


class Failure(Part):
    """Why an episode has no reward: an error in the infrastructure or the grader, never one caused by the policy."""

    reason: str = Field(max_length=100)
    """`reward_error`, `sandbox_error`, `grader_error`, `harness_error`, `engine_refused` or `worker_died`."""
    detail: str = ""


class Costs(Part):
    """The tokens, turns and time that an episode used."""

    prompt_tokens: Count = 0
    """Input tokens given to the model. Tokens that a turn reuses from an earlier turn count once."""
    sampled_tokens: Count = 0
    """Tokens that the model sampled, including the summaries that it writes when its context is full."""
    turns: Count = 0
    """The number of the model's replies, not counting summaries."""
    tool_seconds: float = 0
    """Wall time from the first request to the episode's end, less the time spent waiting for the model."""


class Input(Part):
    """One message that the model was given."""

    role: str
    content: str
    """The message's text. Beyond 4,000 characters, its middle is left out."""


class ToolCall(Part):
    """A call to a tool in the model's reply."""

    name: str
    arguments: str
    """The arguments, as a JSON object in a string."""


class Turn(Part):
    """One request to the model and its reply, for people to read. Training uses only the segments."""

    kind: Literal["reply", "summary"] = "reply"
    segment: Count
    """The index of the segment that holds this turn's sampled tokens."""
    inputs: list[Input]
    """The request's messages since the model's last reply: the task, tool results, or the request for a summary."""
    reasoning: str = ""
    content: str
    tool_calls: list[ToolCall] = Field([])
    finish_reason: str
    sampled_tokens: Count


class TurnTaken(Event):
    """A turn of an episode in progress, or that episode's end. It is for watching: training uses the trajectory."""

    topic = "turns"

    group: Count
    index: Count
    """The episode's position in its group."""
    task_id: str
    turns: Count
    """How many turns the episode has had."""
    turn: Turn | None
    """The latest of them. Null once the episode is graded, and waits for the rest of its group."""


class Trajectory(Event):
    """One scored episode. Its id is `<group>-<attempt>-<index>`."""

    topic = "trajectories"

    schema_version: Literal[1, 2] = 1  # type: ignore[assignment]
    """The version of the event's format. In version 2, a segment may have a `parent`."""
    group: Count
    """The group's number, from its `Assignment`."""
    attempt: Attempt
    """Identifies one sampling of the group. A group may be resampled after a crash; only one attempt is trained on."""
    index: Count
    """The episode's position in its attempt, from 0."""
    group_size: int = Field(ge=1, le=MAX_GROUP_SIZE)
    purpose: Literal["train", "eval"] = "train"
    """Only `train` episodes are trained on, or counted in the run's totals of trained and dropped trajectories."""
    task_id: str
    task_hash: str
    """A hash of the task's content, without its id and split."""
    task_set: str | None = None
    """The name of the task's set, in a run that has several."""
    completion: str
    """The graded text, for people to read. Training uses only the token ids."""
    reward: Reward | None
    """The grader's reward, before any length penalty. Null exactly when `failure` is set."""
    reward_parts: dict[str, Reward] = Field({}, max_length=MAX_REWARD_PARTS)
    """If the reward is a weighted sum of named parts, each part before its weight."""
    verdict: Verdict | None = None
    failure: Failure | None = None
    finish_reason: str
    """`stop`; `length` at a limit on tokens or turns; `timeout`; or `error` if the episode could not be run."""
    sampling: Sampling
    costs: Costs
    masks_hash: str | None
    """The hash of this episode's keep-sets, to find their record on the `masks` topic. Null only on failure."""
    routing_hash: str | None = None
    """The hash of this episode's MoE expert choices, to find their record on the `routing` topic. Null if not MoE."""
    segments: Annotated[list[Segment], AfterValidator(restored)]
    """The episode's tokens: one segment, and one more each time the context is rewritten, as by a summary."""
    turns: list[Turn] = Field([])
    """The turns, in the order they were sampled. Empty for a single-turn task."""
    harness: str | None = None
    """The name of the harness that ran the episode, if `agent.harnesses` has several."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.id != trajectory_id(self.group, self.attempt, self.index) or self.index >= self.group_size:
            raise ValueError("id must be <group>-<attempt>-<index>, with an index below group_size")
        if (self.reward is None) == (self.failure is None):
            raise ValueError("a trajectory has either a reward or a failure")
        if self.failure is None and self.masks_hash is None:
            raise ValueError("a scored trajectory must name its masks")
        return self
