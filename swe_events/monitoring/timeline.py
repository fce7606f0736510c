"""A run's history and the dashboard's curves, accumulated from events and held-out evaluations.

The events come from the Kafka topics `steps`, `decisions`, `weights`, `status` and `dead-letters`. A version is a
numbered set of weights that the trainer published.
"""

import itertools
import statistics
from collections import defaultdict
from typing import NamedTuple

from swe_events.events import DeadLetter, EngineStatus, Event, Metrics, Step, TrainerStarted, VersionPublished
from swe_events.run_state.curves import evaluation_values, step_values
from swe_events.run_state.engine_registry import EngineRegistry
from swe_events.run_state.evaluations import Evaluation
from swe_events.run_state.ledger import Ledger

RECENT_STEPS = 5


class Point(NamedTuple):
    """One value of a named curve, such as `reward`, at a step."""

    curve: str
    step: int
    value: float


class StepSummary(NamedTuple):
    """A finished step's end time and metrics. Its trajectory ids are kept only in the timeline's `ledger`."""

    at: float
    metrics: Metrics
    skipped: str | None
    """Why the step did not update the weights, or None if it did."""


class Timeline:
    """Accumulates a run's steps, versions, engine statuses and curves. Different topics may interleave in any order."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        """Append-only, so a reader can resume at an index. If a curve has two points at a step, the later one wins."""
        self.ledger = Ledger()
        """The trainer's decisions, and the counts of trajectories trained, dropped and waiting."""
        self.engine_registry = EngineRegistry()
        self.steps: dict[int, StepSummary] = {}
        self.versions: dict[int, VersionPublished] = {}
        self.starts: list[TrainerStarted] = []
        self.dead_letters: dict[str, DeadLetter] = {}
        self.first_served: dict[int, float] = {}
        """By version, the time when an engine first reported serving that version or a later one."""
        self.last_pauses: dict[tuple[str, str], float] = {}
        """By (cluster, engine), the seconds for which the engine's last weight update paused generation."""
        self.sampled_tokens = 0
        self.delta_bytes = 0
        self.evaluations: dict[int, Evaluation] = {}
        self._by_version = defaultdict[str, dict[int, float]](dict)
        """Values by curve, then by version. A value is added to `points` once the step of its version is known."""

    def add(self, event: Event) -> None:
        if isinstance(event, Step):
            self._add_step(event)
        elif isinstance(event, VersionPublished):
            self._add_version(event)
        elif isinstance(event, EngineStatus):
            self._add_status(event)
        elif isinstance(event, DeadLetter):
            self.dead_letters[event.id] = event
        elif self.ledger.decisions.add(event) and isinstance(event, TrainerStarted):
            self.starts.append(event)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.evaluations[evaluation.version] = evaluation
        for curve, value in evaluation_values(evaluation).items():
            self._plot_at_version(curve, evaluation.version, value)

    @property
    def step(self) -> int:
        return self.ledger.step

    @property
    def newest(self) -> VersionPublished | None:
        return self.versions[max(self.versions)] if self.versions else None

    @property
    def held_out(self) -> float | None:
        """The held-out pass rate of the newest version that was evaluated."""
        rates = self._by_version["held_out"]
        return rates[max(rates)] if rates else None

    @property
    def is_finished(self) -> bool:
        return bool(self.starts) and self.step >= self.setting("steps") > 0

    def latest_under(self, family: str) -> dict[str, float]:
        """The latest value of each curve called `<family>/<name>`, by name."""
        points = sorted((point for point in self.points if point.curve.startswith(f"{family}/")), key=lambda p: p.step)
        return {point.curve.partition("/")[2]: point.value for point in points}

    def setting(self, key: str) -> int:
        """An integer config value, as the trainer reported it at its latest start, or 0 if it is unknown."""
        value = self.starts[-1].settings.get(key) if self.starts else None
        return value if isinstance(value, int) else 0

    def last_steps(self, count: int) -> dict[int, StepSummary]:
        return {step: self.steps[step] for step in range(self.step - count + 1, self.step + 1) if step in self.steps}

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
        start_times = (start.time.timestamp() for start in self.starts)
        restarts = (at for at in start_times if at > last)
        return max(0, now - next(restarts, last or now))

    def _add_step(self, step: Step) -> None:
        if step.step in self.steps:
            return
        metrics = step.metrics
        at = step.time.timestamp()
        self.steps[step.step] = StepSummary(at, metrics, step.skipped)
        self.ledger.add(step)
        self.sampled_tokens += metrics.sampled_tokens
        gap_s = at - self.steps[step.step - 1].at if step.step - 1 in self.steps else 0
        values = step_values(step) | ({"throughput": metrics.sampled_tokens / gap_s} if gap_s > 0 else {})
        self.points += [Point(curve, step.step, value) for curve, value in values.items()]

    def _add_version(self, published: VersionPublished) -> None:
        if published.version in self.versions:
            return
        self.versions[published.version] = published
        self.delta_bytes += published.delta_bytes or 0
        for curve, values in self._by_version.items():
            if published.version in values:
                self.points.append(Point(curve, published.step, values[published.version]))

    def _add_status(self, status: EngineStatus) -> None:
        """Record which version an engine serves. The `pause` curve gets each version's longest weight-update pause."""
        self.engine_registry.add(status)
        if status.version is None:
            return
        for version in range(status.version, max(-1, status.version - RECENT_STEPS), -1):
            self.first_served.setdefault(version, status.time.timestamp())
        if status.pause_s is not None:
            self.last_pauses[status.cluster, status.engine] = status.pause_s
            if status.version and status.pause_s > self._by_version["pause"].get(status.version, -1):
                self._plot_at_version("pause", status.version, status.pause_s)

    def _plot_at_version(self, curve: str, version: int, value: float) -> None:
        self._by_version[curve][version] = value
        if version in self.versions:
            self.points.append(Point(curve, self.versions[version].step, value))
