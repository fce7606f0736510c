"""What a run is waiting for, and why. The terminal, `status` and the dashboard all show this one diagnosis.

The feeder releases tasks, rollout workers sample them on the inference engines and grade them in sandboxes, the trainer
publishes versions of the weights, and the controller loads those into the engines.
"""

import statistics
from dataclasses import dataclass
from typing import Literal

from swe_events.run_state.timeline import RECENT_STEPS, Timeline

ROLES = ("trainer", "rollout", "engines", "sandboxes", "controller", "feeder", "store")
"""`rollout` is the rollout workers."""
_SERVICES = {"trainer": "trainer", "controller": "controller", "rollout": "rollout worker", "feeder": "feeder"}
_BUSY_SHARE = 0.75
_FULL_SHARE = 0.9
_OVERDUE_GAPS = 3
_OVERDUE_S = 5
_RESUME = "The command that started it resumes it."


@dataclass(frozen=True)
class Diagnosis:
    """A run's state, the role that it waits for, and a sentence that says why.

    A `running` run takes steps at its usual pace, and `role` is its bottleneck. A `waiting` one is late with a step, or
    has no usual pace yet. A `blocked` one has a fault.
    """

    state: Literal["running", "waiting", "blocked", "stopped", "finished"]
    role: str | None
    reason: str


def diagnose(timeline: Timeline, tasks_lag: int, now: float) -> Diagnosis:
    """`tasks_lag` is the workers' consumer lag on the `tasks` topic."""
    if timeline.is_finished:
        # `run` still waits for the engines to get the last version, in order to evaluate it.
        fault = _undelivered_version(timeline) if timeline.alive(now, "controller") else None
        return Diagnosis("blocked", *fault) if fault else Diagnosis("finished", None, "The run has finished.")
    if timeline.divergence and not timeline.alive(now, "trainer"):
        state: Literal["blocked", "stopped"] = "blocked" if timeline.alive(now) else "stopped"
        return Diagnosis(state, "trainer", f"Training {timeline.divergence.describe()}.")
    if not timeline.alive(now) and (timeline.heartbeats or timeline.newest):
        last = timeline.incidents[-1] if timeline.incidents else None
        cause = f"{last.detail.rstrip('.')}. " if last and last.kind == "failed" else ""
        return Diagnosis("stopped", None, f"The run is stopped. {cause}{_RESUME}")
    if fault := _silent_service(timeline, now) or _undelivered_version(timeline):
        return Diagnosis("blocked", *fault)
    gap_s = timeline.usual_gap_s()
    if gap_s and timeline.quiet_s(now) < max(_OVERDUE_S, _OVERDUE_GAPS * gap_s):
        return Diagnosis("running", *_slowest(timeline, tasks_lag, gap_s, now))
    return Diagnosis("waiting", *_with_work_in_hand(timeline, tasks_lag, now))


def duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever suits its size."""
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def _silent_service(timeline: Timeline, now: float) -> tuple[str, str] | None:
    """A service that has sent heartbeats, and of which no process does now.

    `run` stops the feeder while it evaluates, so a feeder that left in good order is no fault.
    """
    for service, name in _SERVICES.items():
        known = [heartbeat for heartbeat in timeline.heartbeats.values() if heartbeat.service == service]
        if not known or timeline.alive(now, service):
            continue
        last = max(known, key=lambda heartbeat: heartbeat.time)
        silent = duration(max(0, now - last.time.timestamp()))
        if not last.is_last:
            return service, f"The {name} ({last.instance}) has been silent for {silent}: it died, or hangs."
        if service != "feeder":
            return service, f"The {name} exited {silent} ago, and none runs now."
    return None


def _undelivered_version(timeline: Timeline) -> tuple[str, str] | None:
    """Why no engine serves the newest version, if an error keeps them from it."""
    newest = timeline.newest
    engines = timeline.engine_registry.engines()
    if not newest or any(engine.version == newest.version and not engine.error for engine in engines):
        return None
    served_at = max(timeline.first_served.values(), default=0)
    for incident in reversed(timeline.incidents):
        if incident.is_about_unreadable_weights and incident.time.timestamp() > served_at:
            return "store", f"No engine can get version {newest.version}: {incident.detail.rstrip('.')}."
    if engines and all(engine.error for engine in engines):
        return "engines", f"No engine is current: {str(engines[0].error).rstrip('.')}."
    return None


def _slowest(timeline: Timeline, tasks_lag: int, gap_s: float, now: float) -> tuple[str, str]:
    """The bottleneck while steps arrive on time, about every `gap_s` seconds.

    A trainer that is rarely idle is the bottleneck. Otherwise the bottleneck is whichever takes longer: the controller
    delivering a version to the engines, or sampling from that version.
    """
    busy_s = statistics.median(
        summary.at - timeline.chosen_at.get(step, summary.at - summary.metrics.train_s)
        for step, summary in timeline.last_steps(RECENT_STEPS).items()
    )
    share = min(1, busy_s / gap_s)
    if share >= _BUSY_SHARE:
        return "trainer", f"The trainer is busy {share:.0%} of the time."
    versions = [timeline.versions[version] for version in sorted(timeline.versions)[-RECENT_STEPS:]]
    delays = [timeline.first_served.get(published.version, now) - published.time.timestamp() for published in versions]
    delivery_s = statistics.median(delays or [0])
    # Infer the sampling time by subtraction: delivery, sampling and training together span max_staleness + 1 steps.
    sampling_s = (timeline.setting("trainer.max_staleness") + 1) * gap_s - delivery_s - busy_s
    idle = f"The trainer waits {1 - share:.0%} of the time."
    if delivery_s > sampling_s:
        return "controller", f"{idle} A version takes {duration(delivery_s)} to reach an engine."
    role, reason = _slowest_in_rollout(timeline, tasks_lag, now)
    return role, f"{idle} {reason}"


def _with_work_in_hand(timeline: Timeline, tasks_lag: int, now: float) -> tuple[str, str]:
    """The role that has pending work. Used when the next step is overdue, or there is no usual step interval yet."""
    newest = timeline.newest
    if not newest:
        return "trainer", "The trainer has published no version yet."
    if timeline.step + 1 in timeline.chosen_at:
        return "trainer", f"The trainer has chosen the batch of step {timeline.step + 1}, and not finished it."
    engines = timeline.engine_registry.engines()
    if not any(engine.version is not None and engine.version >= newest.version for engine in engines):
        return "controller", f"No engine serves version {newest.version} yet."
    if tasks_lag:
        return _slowest_in_rollout(timeline, tasks_lag, now)
    if not timeline.alive(now, "feeder"):
        return "feeder", "No task is open, and no feeder runs."
    return "trainer", "Every task that was released is sampled, and the trainer has chosen no batch yet."


def _slowest_in_rollout(timeline: Timeline, tasks_lag: int, now: float) -> tuple[str, str]:
    """Whether the workers, their engines or their sandboxes hold episodes up, by the workers' own reports."""
    workers = timeline.alive(now, "rollout")
    loads = [heartbeat.workload for heartbeat in workers if heartbeat.workload]
    if not workers:
        return "rollout", f"{tasks_lag:,} tasks wait, and no rollout worker runs."
    in_engines = sum(load.in_engines for load in loads)
    in_sandboxes = sum(load.in_sandboxes for load in loads)
    if not in_engines + in_sandboxes:
        return "rollout", f"{tasks_lag:,} tasks wait, and the workers have begun no episode."
    if statistics.fmean(load.cpu_share for load in loads) >= _FULL_SHARE:
        return "rollout", "Each worker uses all of its core. Add workers."
    capacity = sum(load.max_tasks for load in loads)
    if tasks_lag > capacity and sum(load.tasks for load in loads) >= _FULL_SHARE * capacity:
        return "rollout", "The workers are full, and tasks wait. Add workers, or raise rollout.concurrent_groups."
    share = in_engines / (in_engines + in_sandboxes)
    if share >= 0.5:
        return "engines", f"Episodes spend {share:.0%} of their time waiting for engines."
    return "sandboxes", f"Episodes spend {1 - share:.0%} of their time in sandboxes: tools, harnesses and grading."
