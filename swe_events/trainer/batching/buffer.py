"""The trainer's buffer: joins trajectories with their masks and routing, and proposes what to train on or drop.

An episode arrives as up to three Kafka records: its trajectory (tokens and reward), its masks (each token's keep-set,
the ids that it was sampled from) and, for an MoE model, its routing (the experts chosen). The buffer has only their
outlines: the tokens and arrays stay on the rank that holds the group.

The buffer only proposes. Nothing leaves it until the decision is recorded in Kafka and `mark_consumed` is called. A
group, the episodes sampled together for one task, has a number, and is open until it is trained or given up. It may be
sampled more than once, as after a worker dies, and only one complete attempt at it is trained.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from swe_events.bus import Position
from swe_events.config.settings import TrainerConfig
from swe_events.events import Masks, Trajectory
from swe_events.events.episodes import DURABLE_ATTEMPT, trajectory_id
from swe_events.events.training import EQUAL_REWARDS
from swe_events.rl.objective import has_signal
from swe_events.run_state.ledger import Decisions
from swe_events.trainer.batching.holders import EpisodeRecords, Outline


class Drop(NamedTuple):
    """A proposal to drop trajectories of one group, with the fields of the `Dropped` event that records it."""

    group: int
    trajectory_ids: list[str]
    reason: str
    detail: str
    replace: bool
    """Whether the whole group is given up, so that the feeder (the service that hands out tasks) replaces it."""
    reward: float | None = None


class HeldEpisode(NamedTuple):
    """An episode whose records have all arrived."""

    trajectory: Trajectory
    """Without its tokens and text."""
    versions: frozenset[int]
    records: EpisodeRecords


@dataclass
class _Attempt:
    """The records that have arrived from one attempt at sampling a group."""

    first_seen: float
    trajectories: dict[str, Trajectory] = field(default_factory=dict)
    outlines: dict[str, Outline] = field(default_factory=dict)
    """Those of the `trajectories`, by the same ids."""
    masks: dict[str | None, Position] = field(default_factory=dict)
    routing: dict[str | None, Position] = field(default_factory=dict)
    """This and `masks` are keyed by content hash, so a trajectory joins only the arrays whose hashes it has."""
    record_ids: set[str] = field(default_factory=set)
    errors: dict[str, str | None] = field(default_factory=dict)
    """What `find_error` said of each episode that it has checked."""

    def episodes(self) -> list[HeldEpisode]:
        """The trajectories whose masks and routing have arrived, joined with them, in order."""
        ordered = sorted(self.trajectories.values(), key=lambda trajectory: trajectory.index)
        return [self._joined(trajectory) for trajectory in ordered if self.has_arrays_of(trajectory)]

    def has_arrays_of(self, trajectory: Trajectory) -> bool:
        has_routing = trajectory.routing_hash is None or trajectory.routing_hash in self.routing
        return has_routing and trajectory.masks_hash in self.masks

    def positions(self) -> list[Position]:
        trajectories = [self.outlines[each].position for each in self.trajectories]
        return [*trajectories, *self.masks.values(), *self.routing.values()]

    def _joined(self, trajectory: Trajectory) -> HeldEpisode:
        outline = self.outlines[trajectory.id]
        arrays = (self.masks[trajectory.masks_hash], self.routing.get(trajectory.routing_hash))
        return HeldEpisode(trajectory, outline.versions, EpisodeRecords(outline.holder, outline.position, *arrays))


class Buffer:
    """Holds episodes until they are trained or dropped. `find_error` says why one cannot be trained, if it cannot."""

    def __init__(self, config: TrainerConfig, find_error: Callable[[EpisodeRecords], str | None]) -> None:
        self._config = config
        self._find_error = find_error
        self._attempts: dict[tuple[int, str], _Attempt] = {}
        self._consumed: set[str] = set()
        self._closed: set[int] = set()
        self._first_open = 0
        self._needed_since: dict[int, float] = {}
        self._last_due = self._find_last_due()

    def restore(self, decisions: Decisions, step: int) -> None:
        """After a restart, mark as consumed every drop on record, and the batches up to this step."""
        for drop in decisions.drops:
            self.mark_consumed(drop.trajectory_ids, [drop.group] if drop.replace else [])
        for done in range(1, step + 1):
            self.mark_consumed(decisions.batches[done].trajectory_ids, decisions.batches[done].groups)

    def is_due(self, group: int) -> bool:
        """Whether to load a group now. Of open groups, only the oldest `buffer_batches * batch_groups` are due.

        Callers add only due groups, which bounds the buffer's memory. With `open_groups`, groups are trained as they
        arrive, so all are due, and the caller stops reading once there are two batches.
        """
        return group <= self._last_due or bool(self._config.open_groups)

    def has_use_for(self, outline: Outline) -> bool:
        """False for an evaluation's trajectory, and for any record of an episode that was trained or dropped."""
        is_consumed = trajectory_id(outline.group, outline.attempt, outline.index) in self._consumed
        return not is_consumed and (not outline.trajectory or outline.trajectory.purpose == "train")

    def add(self, outline: Outline, now: float) -> bool:
        """Take in a record, and return whether it is kept. Records may come in any order, any number of times."""
        if not self.has_use_for(outline):
            return False
        attempt = self._attempts.setdefault((outline.group, outline.attempt), _Attempt(now))
        attempt.record_ids.add(outline.id)
        if not outline.trajectory:
            arrays = attempt.masks if outline.position.topic == Masks.topic else attempt.routing
            return arrays.setdefault(outline.hash, outline.position) == outline.position
        if outline.id in attempt.trajectories:
            return False
        attempt.trajectories[outline.id] = outline.trajectory
        attempt.outlines[outline.id] = outline
        return True

    def check_ahead(self) -> None:
        """Run `find_error` on the complete groups now, so that `next_drop` need not."""
        for attempt in self._complete_groups().values():
            if attempt.trajectories.keys() - attempt.errors.keys():
                for episode in attempt.episodes():
                    if not episode.trajectory.failure:
                        self._error_of(attempt, episode)

    def next_drop(
        self, staleness: Mapping[int, int], now: float, seen_until: float, last_turn_at: float = -math.inf
    ) -> Drop | None:
        """The next drop, if any: superseded, incomplete, failed, invalid or stale episodes, or a timed-out group.

        `staleness` maps each weight version to how many steps it is behind the trainer. Deadlines are judged at
        `seen_until`: every record published before that time has been added. No group times out while episodes
        take turns, as they last did at `last_turn_at`.
        """
        for (group, _), attempt in self._attempts.items():
            if drop := self._drop_for(group, attempt, staleness, seen_until):
                return drop
        self._forget_closed_attempts()
        for group in self._missing(now):
            if seen_until - max(self._needed_since[group], last_turn_at) > self._config.group_timeout_s:
                return Drop(group, [], "timeout", "no worker delivered it; is one running?", replace=True)
        return None

    def next_without_signal(self, successes_differ: bool) -> Drop | None:
        """A drop of the oldest complete group whose rewards are all equal. Call after `next_drop` returns None.

        Dropping it is DAPO's dynamic sampling (https://arxiv.org/abs/2503.14476). With `successes_differ`, as under a
        length penalty, a group of successes is kept.
        """
        for group, attempt in sorted(self._complete_groups().items()):
            rewards = [trajectory.reward or 0.0 for trajectory in attempt.trajectories.values()]
            if not has_signal(rewards, successes_differ):
                return Drop(group, list(attempt.trajectories), EQUAL_REWARDS, "", replace=True, reward=rewards[0])
        return None

    def next_batch(self, now: float, seen_until: float) -> list[HeldEpisode] | None:
        """The episodes of the oldest complete groups, or None to keep waiting. Call after `next_drop` returns None.

        Waits up to `straggler_wait_s` for a slow group, as taking the first groups to finish favours short episodes.
        With `open_groups` it does not wait, since a slow group is trained whenever it arrives.
        """
        waited = [seen_until - self._needed_since[group] for group in self._missing(now)]
        if not self._config.open_groups and any(waited_s < self._config.straggler_wait_s for waited_s in waited):
            return None
        complete = self._complete_groups()
        if len(complete) < self._config.batch_groups:
            return None
        oldest = sorted(complete)[: self._config.batch_groups]
        return [episode for group in oldest for episode in complete[group].episodes()]

    def has_two_batches(self) -> bool:
        """Whether there are complete groups for two batches, or for the only one that there is room for."""
        return len(self._complete_groups()) >= min(2, self._config.buffer_batches) * self._config.batch_groups

    def find(self, ids: Sequence[str]) -> list[HeldEpisode] | None:
        """The episodes with these ids, in order, for a batch that is already on record. None if any is missing."""
        held = {episode.trajectory.id: episode for attempt in self._attempts.values() for episode in attempt.episodes()}
        return [held[wanted] for wanted in ids] if held.keys() >= set(ids) else None

    def mark_consumed(self, ids: Sequence[str], closed_groups: Sequence[int]) -> None:
        """Remove trajectories that were trained or dropped, ignore them from now on, and close these groups."""
        self._consumed.update(ids)
        self._closed.update(closed_groups)
        for attempt in self._attempts.values():
            for consumed in attempt.trajectories.keys() & ids:
                del attempt.trajectories[consumed]
        self._forget_closed_attempts()
        for group in closed_groups:
            self._needed_since.pop(group, None)
        while self._first_open in self._closed:
            self._first_open += 1
        self._last_due = self._find_last_due()

    def held_record_ids(self) -> set[str]:
        """The ids of the records that a restarted trainer would have to read again."""
        return {record for attempt in self._attempts.values() for record in attempt.record_ids}

    def held_positions(self) -> set[Position]:
        """The records that their holders must keep."""
        return {position for attempt in self._attempts.values() for position in attempt.positions()}

    def _forget_closed_attempts(self) -> None:
        """Forget closed groups' attempts that hold no trajectory. Their masks and routing go without a `Drop`."""
        self._attempts = {
            (group, name): attempt
            for (group, name), attempt in self._attempts.items()
            if attempt.trajectories or group not in self._closed
        }

    def _drop_for(self, group: int, attempt: _Attempt, staleness: Mapping[int, int], now: float) -> Drop | None:
        """What to drop of this attempt, if anything."""
        all_ids = list(attempt.trajectories)
        if not all_ids:
            return None

        def drop(ids: list[str], reason: str, detail: str) -> Drop:
            # Give up the group if it is still open and this drops all of the attempt's remaining trajectories.
            replace = group not in self._closed and len(ids) == len(all_ids)
            return Drop(group, ids, reason, detail, replace)

        if group in self._closed:
            return drop(all_ids, "superseded", "its group was already trained or given up")
        if not self._is_complete(attempt):
            if now - attempt.first_seen > self._config.incomplete_timeout_s and group not in self._complete_groups():
                return drop(all_ids, "incomplete", "a trajectory, its masks or its routing never came")
            return None
        failures = {
            trajectory.id: trajectory.failure for trajectory in attempt.trajectories.values() if trajectory.failure
        }
        if failures:
            first = next(iter(failures.values()))
            alike = [failed for failed, failure in failures.items() if failure.reason == first.reason]
            return drop(alike, first.reason, first.detail)
        for episode in attempt.episodes():
            error = self._error_of(attempt, episode)
            if error or not episode.versions <= staleness.keys():
                return drop([episode.trajectory.id], "invalid", error or "it names a version that does not exist")
            age = max(map(staleness.__getitem__, episode.versions), default=0)
            keeps_old_tokens = self._config.open_groups or episode.trajectory.attempt == DURABLE_ATTEMPT
            if age > self._config.max_staleness and not keeps_old_tokens:
                return drop(all_ids, "stale", f"{age} steps old; is the controller keeping up?")
        return None

    def _error_of(self, attempt: _Attempt, episode: HeldEpisode) -> str | None:
        if episode.trajectory.id not in attempt.errors:
            attempt.errors[episode.trajectory.id] = self._find_error(episode.records)
        return attempt.errors[episode.trajectory.id]

    def _is_complete(self, attempt: _Attempt) -> bool:
        """Whether each episode of the attempt has been consumed, has failed, or is here with its masks and routing."""
        arrived = list(attempt.trajectories.values())
        if not arrived:
            return False
        if any(not trajectory.failure and not attempt.has_arrays_of(trajectory) for trajectory in arrived):
            return False
        first = arrived[0]
        expected_ids = (trajectory_id(first.group, first.attempt, index) for index in range(first.group_size))
        return all(expected in attempt.trajectories or expected in self._consumed for expected in expected_ids)

    def _complete_groups(self) -> dict[int, _Attempt]:
        """Each open group's first complete attempt."""
        attempts = reversed(self._attempts.items())
        return {
            group: attempt
            for (group, _), attempt in attempts
            if group not in self._closed and self._is_complete(attempt)
        }

    def _missing(self, now: float) -> Iterator[int]:
        """Which of the oldest `batch_groups` open groups are incomplete. Also records when each was first needed."""
        complete = self._complete_groups()
        for group in self._oldest_open(self._config.batch_groups):
            self._needed_since.setdefault(group, now)
            if group not in complete:
                yield group

    def _find_last_due(self) -> int:
        return max(self._oldest_open(self._config.buffer_batches * self._config.batch_groups))

    def _oldest_open(self, count: int) -> Iterator[int]:
        still_open = (group for group in itertools.count(self._first_open) if group not in self._closed)
        return itertools.islice(still_open, count)
