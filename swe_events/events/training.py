"""Events from the trainer: what it decided, what a step did, and which versions exist.

`epoch` rises each time the trainer starts, so that readers can ignore events from an earlier trainer process. A group
is the episodes sampled for one task. A keep-set is the tokens that top-p and top-k left to sample from. A scored token
is a sampled one whose log-prob the trainer computed.
"""

from typing import Any, Literal

from pydantic import Field

from swe_events.events.envelope import Count, Event, Part

EQUAL_REWARDS = "equal_rewards"
"""The drop reason for DAPO's dynamic sampling. It is a normal part of training, and no sign of trouble."""
DivergenceAction = Literal["stop", "skip_batch", "lower_rate"]


class ObjectiveSettings(Part):
    """What `trainer.objective` and the keys that override it came to."""

    loss: str = "cispo"
    """The built-in loss that is used unless `trainer.loss` names another."""
    advantage_scale: Literal["none", "group", "batch"] = "none"
    loss_mean: Literal["token", "episode", "prompt", "constant"] = "token"
    constant_length: int = 1
    """With a `constant` mean, what each episode's summed loss is divided by."""
    counts_equal_groups: bool = True
    """Whether groups without a gradient count in the mean, and in the batch's standard deviation."""
    clip_low: float = 0.2
    clip_high: float = 0.2


class StepSettings(Part):
    """Everything besides the batch and the trainer's state that decides a step's result. Most are `[trainer]` keys."""

    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float
    max_grad_norm: float
    max_ratio: float
    micro_batch_tokens: int
    replay_routing: bool = True
    replay_keep_sets: bool = True
    kl_weight: float = 0
    importance: Literal["truncate", "mask", "off"] = "truncate"
    importance_level: Literal["token", "sequence_mean", "sequence"] = "token"
    min_ratio: float = 0.5
    advantage: str | None = None
    """The value of `trainer.advantage`. Null means the default advantage function."""
    loss: str | None = None
    """The value of `trainer.loss`. Null means the objective's loss."""
    objective: ObjectiveSettings = ObjectiveSettings()
    compute_dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the layers' matrix products."""
    arithmetic: int = 1
    """The version of the trainer's arithmetic. Versions compute the same gradient, but round differently."""
    oldest_version: int = 0
    """Tokens that an older weight version sampled have no loss."""


class TrainerStarted(Event):
    """A trainer took over. From here on, readers ignore decisions of older epochs."""

    topic = "decisions"

    kind: Literal["start"] = "start"
    epoch: Count
    """A fencing token that rises each time a trainer starts. It is not a pass over the data."""
    settings: dict[str, Any]
    """The config values that affect training. They are recorded so that the log shows any change made on resume."""
    environment: dict[str, str]
    """What bit-exact arithmetic depends on: library versions, device and threads."""
    resumed_after: Count | None = None
    """The step of the checkpoint that the trainer started from."""


class GroupCosts(Part):
    """The cost of each success in a group, a weighted sum of tokens, turns and tool time, and its task's budget."""

    group: Count
    task_hash: str
    episodes: Count
    success_costs: list[float]
    budget: float | None = None
    """The cost above which a success is penalised. Null in an unconstrained phase, or if the task is rarely solved."""


class Shaping(Part):
    """The length penalty of one step."""

    phase: Literal["unconstrained", "budget"]
    """In a `budget` phase, successes that cost more than their task's budget are penalised. Otherwise none is."""
    groups: list[GroupCosts]
    rewards: list[float]
    """Each trajectory's reward after the penalty. Advantages are computed from these."""


class BatchChosen(Event):
    """The batch chosen for a step, recorded before it is trained. After a crash, recorded batches are trained again."""

    topic = "decisions"

    kind: Literal["batch"] = "batch"
    epoch: Count
    """The trainer's epoch. Readers ignore this event unless the latest `TrainerStarted` before it has this epoch."""
    step: int = Field(ge=1)
    groups: list[Count]
    """The numbers of the batch's groups. If a retry sampled one again, only those in `trajectory_ids` are trained."""
    trajectory_ids: list[str]
    """The batch's trajectories, in the order they are trained."""
    settings: StepSettings
    version: Count | None
    """The version that this step publishes, if any."""
    shaping: Shaping | None = None
    """The length penalty. Null if the rewards are used as the grader gave them."""

    @property
    def shaped_rewards(self) -> list[float] | None:
        return self.shaping.rewards if self.shaping else None


class Dropped(Event):
    """Trajectories that will never be trained."""

    topic = "decisions"

    kind: Literal["drop"] = "drop"
    epoch: Count
    """The trainer's epoch. Readers ignore this event unless the latest `TrainerStarted` before it has this epoch."""
    group: Count
    trajectory_ids: list[str]
    """The dropped trajectories. Empty if none of the group's trajectories arrived."""
    reason: str
    """`superseded` (the group was already trained or given up), `stale` (its weights were too old), `incomplete` (only
    part arrived), `timeout` (nothing arrived), `invalid`, `equal_rewards`, `diverged`, or a failure's reason."""
    detail: str = ""
    replace: bool
    """Whether the whole group is given up, so that another is sampled in its place."""
    reward: float | None = None
    """For `equal_rewards`, what each of the group's episodes earned."""


class Diverged(Event):
    """A step's update broke the weights. They are not published, and the step's `BatchChosen` no longer counts."""

    topic = "decisions"

    kind: Literal["diverged"] = "diverged"
    epoch: Count
    """The trainer's epoch. Readers ignore this event unless the latest `TrainerStarted` before it has this epoch."""
    step: int = Field(ge=1)
    detail: str
    action: DivergenceAction
    """What follows: the trainer stops, or takes the step again on other groups or at a lower rate."""
    peak_rate: float
    """The value of `trainer.learning_rate`. A lowered rate holds for as long as that stays the same."""

    def describe(self) -> str:
        """What happened and what follows, as the rest of a sentence that starts with "training"."""
        back = f"back to step {self.step - 1}"
        follows = {
            "stop": f"To go {back}, resume with a lower trainer.learning_rate, or with trainer.on_divergence = "
            "skip_batch or lower_rate",
            "skip_batch": f"It goes {back}, and on without that batch",
            "lower_rate": f"It goes {back}, and on at a lower rate",
        }
        return f"diverged at step {self.step}: {self.detail}. Those weights were not published. {follows[self.action]}"


Decision = TrainerStarted | BatchChosen | Diverged | Dropped


class Metrics(Part):
    """The measurements of one training step."""

    reward: float
    """The mean reward of the batch's episodes."""
    sampled_reward: float | None = None
    """The mean reward including groups dropped for equal rewards since the last step. Null if none was dropped."""
    reward_by_set: dict[str, float] = Field({})
    """The mean reward of the batch's episodes from each task set."""
    share_by_set: dict[str, float] = Field({})
    """Each task set's share of the batch's episodes."""
    reward_parts: dict[str, float] = Field({})
    """The mean of each named part of the reward, before its weight, over the episodes that have it."""
    entropy: float
    """Mean negative log-prob of all sampled tokens, which estimates the sampler's entropy."""
    kl_mismatch: float | None
    """KL(engine, trainer) per scored token: the mean of r - 1 - log r, for importance ratio r. Null if not finite."""
    max_log_ratio: float | None
    """The largest gap between the trainer's and the engine's log-prob of a scored token."""
    staleness: float
    """The mean number of steps by which the weights that sampled a token were older than the trainer's weights."""
    max_staleness: Count
    """The largest staleness of any token, in steps."""
    stale_share: float | None = None
    """The share of sampled tokens that were left out of the loss as too stale. Null if none was."""
    loss: float | None
    grad_norm: float | None
    """The gradient's norm before clipping."""
    sampled_tokens: Count
    scored_tokens: Count
    """Sampled tokens that the trainer scored. Zero-advantage episodes are left out, unless the batch has no others."""
    computed_tokens: Count | None = None
    """Tokens that went through the model, prompts included. A shared prefix counts once."""
    unique_tokens: Count | None = None
    """Distinct tokens in the scored episodes' prefix tree. More are computed if ranks or experts split a prefix."""
    mean_keep_set: float
    """The mean number of tokens that the sampler could choose from."""
    median_keep_set: float | None = None
    max_keep_set: Count | None = None
    ratio_p01: float | None = None
    ratio_p50: float | None = None
    ratio_p99: float | None = None
    """Quantiles of the scored tokens' importance ratios, estimated from up to about 10,000 tokens for each rank."""
    clipped_share: float | None = None
    """The share of scored tokens whose ratio was truncated or masked."""
    rerouted_share: float | None = None
    """The share of tokens for which the trainer would have chosen other experts in some layer. Null if not MoE."""
    reference_kl: float | None = None
    """The mean KL(trainer, reference) within a token's keep-set. Null unless `trainer.kl_weight` is set."""
    train_s: float
    """Seconds spent on the step's arithmetic."""

    @property
    def mean_sampled_reward(self) -> float:
        """The reward to track progress by. Unlike `reward`, it includes the groups dropped for equal rewards."""
        return self.reward if self.sampled_reward is None else self.sampled_reward


class Step(Event):
    """The batch and the metrics of one finished optimiser step."""

    topic = "steps"

    epoch: Count
    """The epoch of the trainer that took the step."""
    step: int = Field(ge=1)
    trajectory_ids: list[str]
    """The batch's trajectories, in the order they were trained."""
    metrics: Metrics
    skipped: str | None = None
    """Why the step did not update the weights. Null if it did."""
    version: Count | None = None
    """The weight version that the step published, if any."""
    delta_bytes: Count | None = None
    """The size of that version's delta."""


class VersionPublished(Event):
    """New weights are in the object store, listed by a manifest. Services that load them also poll the store."""

    topic = "weights"

    epoch: Count
    version: Count
    step: Count
    """The training step that produced this version's weights."""
    manifest_key: str
    """The manifest's key in the store."""
    checksum: str
    """The checksum of the weights."""
    delta_bytes: Count | None
    """The size of the delta from the previous version. Null for version 0, which is only a snapshot."""
