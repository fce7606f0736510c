"""A run's recent past, from the ends of its small topics. Its memory does not grow with the run.

A version is a numbered set of weights that the trainer published.
"""

import itertools
import statistics
from collections import deque
from typing import Any, NamedTuple

from swe_events.events import (
    BatchChosen,
    Diverged,
    EngineStatus,
    Event,
    Heartbeat,
    Incident,
    Metrics,
    Step,
    TrainerStarted,
    VersionPublished,
)
from swe_events.events.operations import HEARTBEAT_S
from swe_events.run_state.engine_registry import EngineRegistry

RECENT_STEPS = 5
TOPIC_TAILS = {"steps": 50, "decisions": 200, "weights": 50, "status": 2000, "incidents": 100, "heartbeats": 5000}
"""The topics that a timeline takes, and how many of each one's last records are enough."""
SILENT_S = 5 * HEARTBEAT_S
"""A process that sends no heartbeat for this long has died or hangs."""
_KEPT = 50
_FORGOTTEN_S = 600


class StepSummary(NamedTuple):
    """A finished step's end time and metrics."""

    at: float
    metrics: Metrics


class Timeline:
    """The latest steps, versions, engine statuses, heartbeats and incidents. Topics may interleave in any order."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        self.settings = settings or {}
        """The config values that the trainer reported at its latest start."""
        self.engine_registry = EngineRegistry()
        self.steps: dict[int, StepSummary] = {}
        self.chosen_at: dict[int, float] = {}
        """By step, when its batch was chosen."""
        self.versions: dict[int, VersionPublished] = {}
        self.first_served: dict[int, float] = {}
        """By version, the time when an engine first reported serving that version or a later one."""
        self.last_pauses: dict[tuple[str, str], float] = {}
        """By (cluster, engine), the seconds for which the engine's last weight update paused generation."""
        self.heartbeats: dict[tuple[str, str], Heartbeat] = {}
        """Each process's latest, by service and instance."""
        self.incidents: deque[Incident] = deque(maxlen=_KEPT)
        self.divergence: Diverged | None = None
        """The divergence that stopped the trainer, until another starts."""
        self._start_times: deque[float] = deque(maxlen=_KEPT)
        self._epoch = -1

    def add(self, event: Event) -> None:
        at = event.time.timestamp()
        match event:
            case Step() if event.step not in self.steps:
                _keep_latest(self.steps, event.step, StepSummary(at, event.metrics))
            case VersionPublished() if event.version not in self.versions:
                _keep_latest(self.versions, event.version, event)
            case EngineStatus():
                self._add_status(event)
            case Heartbeat():
                self._add_heartbeat(event)
            case Incident():
                self.incidents.append(event)
            case TrainerStarted() if event.epoch > self._epoch:
                self._epoch = event.epoch
                self._start_times.append(at)
                self.settings = event.settings
                self.divergence = None
            case BatchChosen() if event.epoch >= self._epoch:
                _keep_latest(self.chosen_at, event.step, at)
            case Diverged() if event.epoch >= self._epoch:
                self.chosen_at.pop(event.step, None)
                self.divergence = event if event.action == "stop" else None

    @property
    def step(self) -> int:
        return max(self.steps, default=0)

    @property
    def newest(self) -> VersionPublished | None:
        return self.versions[max(self.versions)] if self.versions else None

    @property
    def is_finished(self) -> bool:
        return self.step >= self.setting("steps") > 0

    def setting(self, key: str) -> int:
        """An integer config value, or 0 if it is unknown."""
        value = self.settings.get(key)
        return value if isinstance(value, int) else 0

    def alive(self, now: float, service: str | None = None) -> list[Heartbeat]:
        """The latest heartbeat of each process that is still sending them, of one service or of all."""
        return [
            heartbeat
            for heartbeat in self.heartbeats.values()
            if service in (None, heartbeat.service)
            and not heartbeat.is_last
            and now - heartbeat.time.timestamp() < SILENT_S
        ]

    def last_steps(self, count: int) -> dict[int, StepSummary]:
        return {step: self.steps[step] for step in sorted(self.steps)[-count:]}

    def usual_gap_s(self) -> float | None:
        """The median interval between recent steps, or None before there are two."""
        times = [step.at for step in self.last_steps(RECENT_STEPS + 1).values()]
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        return max(0, statistics.median(gaps)) if gaps else None

    def quiet_s(self, now: float) -> float:
        """Seconds for which the trainer has taken no step.

        If the trainer has started since its last step, count from the first such start, to leave out the time for
        which the run was stopped.
        """
        last = self.steps[self.step].at if self.steps else 0
        restarts = (at for at in self._start_times if at > last)
        return max(0, now - next(restarts, last or now))

    def _add_status(self, status: EngineStatus) -> None:
        self.engine_registry.add(status)
        if status.version is None:
            return
        for version in range(status.version, max(-1, status.version - RECENT_STEPS), -1):
            if version not in self.first_served:
                _keep_latest(self.first_served, version, status.time.timestamp())
        if status.pause_s is not None:
            self.last_pauses[status.cluster, status.engine] = status.pause_s

    def _add_heartbeat(self, heartbeat: Heartbeat) -> None:
        key = heartbeat.service, heartbeat.instance
        if key not in self.heartbeats:  # Forget the service's long-gone processes when a new one comes.
            self.heartbeats = {
                other_key: other
                for other_key, other in self.heartbeats.items()
                if other.service != heartbeat.service or (heartbeat.time - other.time).total_seconds() < _FORGOTTEN_S
            }
        self.heartbeats[key] = max(heartbeat, self.heartbeats.get(key, heartbeat), key=lambda each: each.time)


def _keep_latest(by_number: dict[int, Any], number: int, value: Any) -> None:
    by_number[number] = value
    if len(by_number) > _KEPT:
        del by_number[min(by_number)]
