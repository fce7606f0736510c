"""Match one topic's events against a `Selection`.

Some filters need a second topic. For example, only `decisions` says which step trained a trajectory.

A trajectory is one episode's record, and a group is the episodes sampled for one task. An attachment is a record on
`masks` or `routing` that carries a trajectory's large arrays.
"""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from swe_events.errors import RunError
from swe_events.events import (
    Assignment,
    BatchChosen,
    Candidate,
    Dropped,
    EngineStatus,
    Event,
    Finding,
    Step,
    Trajectory,
    TurnTaken,
    VersionPublished,
)
from swe_events.events.attachments import Attachment
from swe_events.run_state.ledger import Decisions
from swe_events.streams.selection import Selection, checked_topic

_ATTACHMENT_FILTERS = {"--step": ["decisions"], "--task": ["trajectories"], "--version": ["trajectories"]}
_FILTERS: dict[str, dict[str, list[str]]] = {
    "tasks": {"--step": ["decisions"], "--task": [], "--version": []},
    "turns": {"--task": []},
    "trajectories": {"--step": ["decisions"], "--task": [], "--version": []},
    "masks": _ATTACHMENT_FILTERS,
    "routing": _ATTACHMENT_FILTERS,
    "decisions": {"--step": ["decisions"], "--task": ["tasks", "trajectories"], "--version": []},
    "steps": {"--step": [], "--task": ["trajectories"], "--version": []},
    "weights": {"--step": [], "--version": []},
    "status": {"--version": []},
    "candidates": {"--task": []},
    "findings": {"--task": []},
    "heartbeats": {},
    "incidents": {},
    "dead-letters": {},
}
"""Maps topic -> filter flag -> the topics to read to apply that filter. `--since` and `--until` suit every topic."""

_EPISODE_KEY = re.compile(rb"((\d{1,19})-[0-9a-z]+-\d+)(\.masks|\.routing)?")
"""The record key of a trajectory or its attachment. It captures the trajectory's id, then its group's number."""

Answer = bool | None
"""Whether an event matches. None while that depends on a record of another topic that has not been read yet."""


class EventFilter:
    """Decides which events of one topic match a selection.

    Pass the events of the topics in `consulted` to `learn`. Pass each event of the filtered topic to `admits`.
    """

    def __init__(self, topic: str, selection: Selection) -> None:
        known = _FILTERS[checked_topic(topic)]
        given = {"--step": selection.steps, "--task": selection.task, "--version": selection.versions}
        flags = [flag for flag, value in given.items() if value is not None]
        for flag in flags:
            if flag not in known:
                raise RunError(
                    f"{flag} means nothing on {topic}; filter by {', '.join([*known, '--since'])} or --until"
                )
        self.consulted = sorted({other for flag in flags for other in known[flag]})
        """The topics whose events must be passed to `learn`, each topic's in offset order."""
        self._selection = selection
        self._holds_attachments = topic in ("masks", "routing")
        self._holds_episodes = self._holds_attachments or topic == "trajectories"
        self._decisions = Decisions()
        self._decision_steps: dict[str, int] = {}
        """Maps the id of an event on `decisions` to the step whose batch the trainer was collecting at the time."""
        self._trained: set[str | int] = set()
        """The ids of the trajectories, and the numbers of the groups, that the selected steps trained."""
        self._episode_matches: dict[str, bool] = {}
        """By trajectory id, whether it passes the task filter and, on a topic of attachments, the version filter."""
        self._groups_of_task: set[int] = set()

    def learn(self, event: Event) -> None:
        """Record what an event of a consulted topic says about which events match."""
        if isinstance(event, Assignment):
            if event.task.id == self._selection.task:
                self._groups_of_task.add(event.group)
        elif isinstance(event, Trajectory):
            has_version = not self._holds_attachments or bool(self._has_version(event))
            self._episode_matches[event.id] = has_version and self._selection.task in (None, event.task_id)
        else:
            self._decision_steps.setdefault(event.id, len(self._decisions.batches) + 1)
            if self._decisions.add(event) and isinstance(event, BatchChosen) and self._is_of_step(event):
                self._trained.update(event.trajectory_ids, event.groups)

    def rules_out(self, message: Any) -> bool:
        """Whether a record's key and headers show that it cannot match. This avoids decoding most of a long topic."""
        if self._selection.since or self._selection.until:
            with suppress(KeyError, ValueError, AttributeError):
                event_time = datetime.fromisoformat(dict(message.headers)["ce_time"].decode())
                if not self._selection.covers(event_time):
                    return True
        if self._holds_episodes and (key := _EPISODE_KEY.fullmatch(message.key or b"")):
            trajectory_id = key[1].decode()
            group = int(key[2])
            return self._was_trained(trajectory_id, group) is False or self._episode_matches.get(trajectory_id) is False
        return False

    def admits(self, event: Event) -> Answer:
        """Whether the event passes every filter, or None if that is not known yet."""
        answers = [
            self._selection.covers(event.time),
            self._is_of_step(event),
            self._is_of_task(event),
            self._has_version(event),
        ]
        if False in answers:
            return False
        return None if None in answers else True

    def _is_of_step(self, event: Event) -> Answer:
        """Apply `--step`. A task, trajectory or attachment matches if a selected step trained on it."""
        steps = self._selection.steps
        if steps is None:
            return True
        match event:
            case Step() | BatchChosen() | VersionPublished():
                return event.step in steps
            case Assignment():
                return self._was_trained(event.group, event.group)
            case Trajectory():
                return self._was_trained(event.id, event.group)
            case Attachment():
                return self._was_trained(event.trajectory_id, event.group)
        return self._decision_steps[event.id] in steps if event.id in self._decision_steps else None

    def _was_trained(self, id_or_group: str | int, group: int) -> Answer:
        """Whether a selected step trained this trajectory id or group number. None while a future step still could.

        `group` is the number of the trajectory's group. To ask about a whole group, pass its number as both arguments.
        """
        steps = self._selection.steps
        if steps is None or id_or_group in self._trained:
            return True
        if group in self._decisions.closed_groups or len(self._decisions.batches) >= steps[-1]:
            return False
        return None

    def _is_of_task(self, event: Event) -> Answer:
        """Apply `--task`. A step, batch or drop matches if any of its trajectories is of the selected task."""
        task = self._selection.task
        if task is None:
            return True
        match event:
            case Assignment() | Candidate():
                return event.task.id == task
            case Trajectory() | TurnTaken() | Finding():
                return event.task_id == task
            case Attachment():
                return self._episode_matches.get(event.trajectory_id)
            case Dropped() if event.group in self._groups_of_task:
                return True
            case Step() | BatchChosen() | Dropped():
                answers = [self._episode_matches.get(trajectory_id) for trajectory_id in event.trajectory_ids]
                if True in answers:
                    return True
                return None if None in answers else False
        return False

    def _has_version(self, event: Event) -> Answer:
        """Apply `--version`. A trajectory or attachment matches if a selected weight version sampled any token."""
        versions = self._selection.versions
        if versions is None:
            return True
        match event:
            case Step() | BatchChosen() | VersionPublished() | EngineStatus():
                return event.version is not None and event.version in versions
            case Assignment():
                return event.min_version in versions
            case Trajectory():
                return any(span.version in versions for segment in event.segments for span in segment.versions)
            case Attachment():
                return self._episode_matches.get(event.trajectory_id)
        return False
