"""Choose the task, sampling settings and seeds of each group (the episodes sampled together for one task).

Tasks whose recent groups gave no gradient (zero-variance rewards) get a cooldown. All of the state is built from
events, so the feeder (the service that hands groups to rollout workers) recovers it from Kafka after a restart.
"""

import bisect
import functools
import itertools
import random
import statistics
from collections import defaultdict
from typing import NamedTuple

from swe_events.config import Config
from swe_events.events import Assignment, Sampling, Trajectory
from swe_events.events.task import Task
from swe_events.rl.objective import has_signal
from swe_events.tasks.splits import TaskSet

_MAX_DOUBLINGS = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MAX_GROUPS_AHEAD = 1 << 20
"""Bounds the work that a record with an absurd group number can cause."""
_SIGNAL_GROUPS = 3
"""How many of a task's latest groups its signal is averaged over."""
_LEAST_CHANCE = 0.1
"""Under `by_signal`, a task with no signal is still taken this often, as the policy changes."""


class TaskScheduler:
    """Picks each group's task set by the sets' weights, and has that set's `_SetOrder` pick the task."""

    def __init__(self, config: Config, tasks: TaskSet) -> None:
        sets = config.tasks.sets
        by_set = [[task for task in tasks.train if task.task_set == each.name] for each in sets] or [tasks.train]
        self._orders = [_SetOrder(config, TaskSet(train, [], [])) for train in by_set]
        self._set_of_task = {task.id: number for number, train in enumerate(by_set) for task in train}
        self._bounds = list(itertools.accumulate([each.weight for each in sets] or [1]))
        self._groups_of_set: list[list[int]] = [[] for _ in by_set]
        self._groups_placed = 0
        self._rewards: defaultdict[int, defaultdict[str, dict[int, float | None]]]
        self._rewards = defaultdict(lambda: defaultdict(dict))
        """The rewards received for each unfinished group, as `[group][attempt][episode index]`."""

    def observe(self, event: Assignment | Trajectory) -> None:
        """Record which task a group was assigned, or an episode's reward."""
        task_id = event.task.id if isinstance(event, Assignment) else event.task_id
        if task_id not in self._set_of_task:
            return
        number = self._set_of_task[task_id]
        order = self._orders[number]
        turn = self._turn(number, event.group)
        if isinstance(event, Assignment):
            order.earlier[turn] = task_id
        elif event.purpose == "train" and turn not in order.outcomes[task_id]:
            attempt = self._rewards[event.group][event.attempt]
            attempt[event.index] = event.reward
            if len(attempt) == event.group_size:
                del self._rewards[event.group]
                order.note_rewards(task_id, turn, [reward for reward in attempt.values() if reward is not None])

    def task_for(self, group: int) -> Task:
        """The task of this group. Call with increasing `group`."""
        number = self._set_of_group(group)
        return self._orders[number].task_for(self._turn(number, group))

    def _set_of_group(self, group: int) -> int:
        """Multiples of the golden ratio fill an interval evenly, so any run of groups follows the weights closely."""
        return bisect.bisect(self._bounds[:-1], (group + 0.5) * _GOLDEN_RATIO % 1 * self._bounds[-1])

    def _turn(self, number: int, group: int) -> int:
        """How many of the groups before this one go to this set."""
        if len(self._orders) == 1:
            return group
        for later in range(self._groups_placed, min(group, self._groups_placed + _MAX_GROUPS_AHEAD)):
            self._groups_of_set[self._set_of_group(later)].append(later)
            self._groups_placed = later + 1
        return bisect.bisect_left(self._groups_of_set[number], group)


class _Outcome(NamedTuple):
    """What a group's rewards say about its task."""

    has_signal: bool
    spread: float
    """Their standard deviation."""


class _SetOrder:
    """Goes through one set's tasks in shuffled order, epoch after epoch, and skips those that give little gradient.

    The set's n-th group, its turn n, gets the task at position n of that order, or a later one after skips.
    """

    def __init__(self, config: Config, tasks: TaskSet) -> None:
        self.earlier: dict[int, str] = {}
        """The task id of each turn that the feeder assigned before it restarted."""
        self.outcomes: defaultdict[str, dict[int, _Outcome]] = defaultdict(dict)
        """By task id, then by turn."""
        self._settings = config.tasks
        self._seed = config.seed
        self._tasks = tasks
        self._penalises_length = config.length_penalty.mode != "off"
        self._position = 0
        """The next unused position in the shuffled order."""
        self._largest_spread = 0.0

    def note_rewards(self, task_id: str, turn: int, rewards: list[float]) -> None:
        if len(rewards) > 1:
            spread = statistics.pstdev(rewards)
            self.outcomes[task_id][turn] = _Outcome(has_signal(rewards, self._penalises_length), spread)
            self._largest_spread = max(self._largest_spread, spread)

    def task_for(self, turn: int) -> Task:
        """Return the next task that is not skipped, or just the next task if all are."""
        if not self._settings.rest_after and self._settings.order == "shuffled":
            return self._at(turn)
        # After a restart, advance `_position` past the tasks that were already assigned.
        for earlier in sorted(released for released in self.earlier if released < turn):
            task_id = self.earlier.pop(earlier)
            positions = itertools.count(max(self._position, earlier))
            self._position = 1 + next(position for position in positions if self._at(position).id == task_id)
        start = max(self._position, turn)
        ahead = range(start, start + 2 * len(self._tasks.train) - 1)  # Long enough to hold one whole epoch.
        chosen = next((position for position in ahead if self._is_taken(position, turn)), start)
        self._position = chosen + 1
        return self._at(chosen)

    def _at(self, position: int) -> Task:
        return task_at(self._tasks, position, self._seed)

    def _is_taken(self, position: int, turn: int) -> bool:
        outcomes = self.outcomes.get(self._at(position).id, {})
        if self._settings.order == "by_signal":
            return random.Random(f"{self._seed}/signal/{position}").random() < self._chance(outcomes)
        return not self._in_cooldown(outcomes, turn)

    def _chance(self, outcomes: dict[int, _Outcome]) -> float:
        """A task's recent spread of rewards, as a share of the set's largest. An untried task is always taken."""
        if not (outcomes and self._largest_spread):
            return 1
        spread = statistics.fmean(outcomes[turn].spread for turn in sorted(outcomes)[-_SIGNAL_GROUPS:])
        return max(_LEAST_CHANCE, spread / self._largest_spread)

    def _in_cooldown(self, outcomes: dict[int, _Outcome], turn: int) -> bool:
        """Whether to skip a task in this turn.

        A task whose last `rest_after` groups gave no gradient is skipped for `rest_laps` epochs. Each further group
        without a gradient doubles that cooldown, up to `_MAX_DOUBLINGS` times.
        """
        rest_after = self._settings.rest_after
        newest = sorted(outcomes, reverse=True)[: rest_after + _MAX_DOUBLINGS]
        streak = next((index for index, past in enumerate(newest) if outcomes[past].has_signal), len(newest))
        if streak < rest_after:
            return False
        cooldown_turns = (len(self._tasks.train) * self._settings.rest_laps) << (streak - rest_after)
        return turn - newest[0] <= cooldown_turns


def task_at(tasks: TaskSet, position: int, seed: int) -> Task:
    """The training task at this position of the shuffled order.

    Each epoch's shuffle depends only on the seed and the epoch, so any process can work out any position's task.
    """
    epoch, index = divmod(position, len(tasks.train))
    return tasks.train[_epoch_order(len(tasks.train), seed, epoch)[index]]


@functools.lru_cache(maxsize=256)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}-{epoch}").sample(range(count), count)


def sampling_for(config: Config, task: Task, label: object) -> Sampling:
    """The run's sampling settings, within the task's token limit. `label`, such as a group number, varies the seed."""
    settings = config.sampling
    return Sampling(
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k,
        max_new_tokens=min(settings.max_new_tokens, task.max_new_tokens or settings.max_new_tokens),
        seed=config.seed,
    ).derived(label)


def episode_samplings(sampling: Sampling, count: int) -> list[Sampling]:
    """The settings of each episode of a group. They differ only in their seeds."""
    return [sampling.derived(index) for index in range(count)]
