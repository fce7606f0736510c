"""Accounting from the `decisions` topic: which decisions count, and whether each trajectory was trained or dropped.

A decision is a trainer's record that it started, chose a batch or dropped trajectories. A group is the episodes
sampled for one task, and to release one is to publish its task for the rollout workers.
"""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import TypedDict

from swe_events.config import Config
from swe_events.events import BatchChosen, Decision, Diverged, Dropped, Event, Step, TrainerStarted, Trajectory
from swe_events.events.training import EQUAL_REWARDS


@dataclass
class Decisions:
    """The trainer's valid decisions, without those made by a trainer after it was replaced. Add events in log order."""

    epoch: int = -1
    """A fencing token that rises each time a trainer starts. New decisions of any other epoch are ignored."""
    batches: dict[int, BatchChosen] = field(default_factory=dict)
    """The batch chosen for each step. Steps count from 1."""
    drops: list[Dropped] = field(default_factory=list)
    closed_groups: set[int] = field(default_factory=set)
    """The groups that were put in a batch, or dropped as a whole."""
    equal_reward_drops: dict[int, list[Dropped]] = field(default_factory=dict)
    """For each step, the groups dropped while its batch was gathered because their episodes' rewards were all equal."""
    divergences: list[Diverged] = field(default_factory=list)
    _taken_back: set[str] = field(default_factory=set)
    """The ids of the batches that diverged, so that a repeated record cannot bring one back."""

    def add(self, event: Event) -> bool:
        """Apply an event. Return False if it is not a decision, repeats a batch, or is from a replaced trainer."""
        if not isinstance(event, Decision) or event.epoch < self.epoch:
            return False
        if isinstance(event, TrainerStarted):
            self.epoch = event.epoch
        elif event.epoch > self.epoch:
            return False
        elif isinstance(event, Dropped):
            self.drops.append(event)
            if event.reason == EQUAL_REWARDS and event.group not in self.closed_groups:
                self.equal_reward_drops.setdefault(len(self.batches) + 1, []).append(event)
            if event.replace:
                self.closed_groups.add(event.group)
        elif isinstance(event, Diverged):
            if event.step != len(self.batches) or event in self.divergences:
                return False
            self.divergences.append(event)
            batch = self.batches.pop(event.step)
            self._taken_back.add(batch.id)
            self.closed_groups.difference_update(batch.groups)
        elif event.step == len(self.batches) + 1 and event.id not in self._taken_back:
            self.batches[event.step] = event
            self.closed_groups.update(event.groups)
        else:
            return False
        return True

    def reward_before_filtering(self, step: int, batch_reward: float) -> float | None:
        """The batch's mean reward, `batch_reward`, with its equal-reward drops added back. None if there are none."""
        if step not in self.equal_reward_drops:
            return None
        rewards = [drop.reward or 0.0 for drop in self.equal_reward_drops[step] for _ in drop.trajectory_ids]
        return statistics.fmean(rewards + [batch_reward] * len(self.batches[step].trajectory_ids))

    def version_steps(self) -> dict[int, int]:
        """Map each weight version to the step whose weights it holds."""
        return {0: 0} | {batch.version: batch.step for batch in self.batches.values() if batch.version}

    def staleness(self, step: int) -> dict[int, int]:
        """Map each weight version to how many steps older it is than the weights that `step` starts from."""
        return {version: step - 1 - made_at for version, made_at in self.version_steps().items() if made_at < step}


class Counts(TypedDict):
    """Numbers of trajectories by outcome. `dropped` is by reason."""

    produced: int
    trained: int
    dropped: dict[str, int]
    waiting: int


class Ledger:
    """Accounts for every training trajectory, so that produced = trained + dropped + waiting.

    A trajectory is settled once it is trained or dropped. To keep the sum true during a live run, add the events of the
    `decisions` and `steps` topics before those of `trajectories`.
    """

    def __init__(self) -> None:
        self.decisions = Decisions()
        self.step = 0
        self._produced: set[str] = set()
        self._waiting: set[str] = set()
        self._settled: set[str] = set()
        self._dropped: set[str] = set()
        self._reasons = Counter[str]()
        self._trained = 0
        self._steps_counted = 0
        self._drops_counted = 0

    def add(self, event: Event) -> None:
        """Apply a trajectory, a step or a decision. Other events are ignored."""
        if isinstance(event, Trajectory) and event.purpose == "train":
            self.produce(event.id)
        elif isinstance(event, Step):
            self.step = max(self.step, event.step)
        else:
            self.decisions.add(event)

    def produce(self, trajectory_id: str) -> None:
        """Count a trajectory as produced, by its id alone. A repeat counts once."""
        self._produced.add(trajectory_id)
        if trajectory_id not in self._settled:
            self._waiting.add(trajectory_id)

    def withdraw(self, trajectory_id: str) -> None:
        """Undo `produce` for a waiting record that turned out not to be a training trajectory."""
        self._produced.remove(trajectory_id)
        self._waiting.remove(trajectory_id)

    def is_settled(self, trajectory_id: str) -> bool:
        """Whether the trajectory has been trained or dropped."""
        self._count_new_decisions()
        return trajectory_id in self._settled

    def waiting(self) -> set[str]:
        """The ids of the trajectories that were produced and are not yet trained or dropped."""
        self._count_new_decisions()
        return set(self._waiting)

    def counts(self) -> Counts:
        self._count_new_decisions()
        # The counts are kept independently, so they fail to add up if a trajectory is trained twice or also dropped.
        return Counts(
            produced=len(self._produced), trained=self._trained, dropped=dict(self._reasons), waiting=len(self._waiting)
        )

    def _count_new_decisions(self) -> None:
        """Bring the counts up to date. A batch counts as trained only once its `Step` event has been added."""
        while self._steps_counted < min(self.step, len(self.decisions.batches)):
            self._steps_counted += 1
            ids = self.decisions.batches[self._steps_counted].trajectory_ids
            self._trained += len(ids)
            self._settle(ids)
        for drop in self.decisions.drops[self._drops_counted :]:
            self._reasons.update(drop.reason for _ in set(drop.trajectory_ids) - self._dropped)
            self._dropped.update(drop.trajectory_ids)
            self._settle(drop.trajectory_ids)
        self._drops_counted = len(self.decisions.drops)

    def _settle(self, trajectory_ids: list[str]) -> None:
        self._settled.update(trajectory_ids)
        self._waiting.difference_update(trajectory_ids)


def groups_to_release(config: Config, decisions: Decisions, published_step: int) -> int:
    """The total number of groups that may be released so far, such that none is too stale when it is trained.

    The newest weights, from `published_step`, are fresh enough for steps up to `published_step + 1 + max_staleness`.
    A group that was dropped as a whole is in `closed_groups`, so it raises the total by one for its replacement.
    With `trainer.open_groups`, that many may be open, whatever the staleness, up to as many as the run will train.
    """
    if config.trainer.open_groups:
        still_needed = max(0, config.steps - len(decisions.batches)) * config.trainer.batch_groups
        return len(decisions.closed_groups) + min(config.trainer.open_groups, still_needed)
    last_step = min(published_step + 1 + config.trainer.max_staleness, config.steps)
    steps_to_fill = max(0, last_step - len(decisions.batches))
    return len(decisions.closed_groups) + steps_to_fill * config.trainer.batch_groups
