"""Alerts for a run that needs attention. The dashboard shows them, and the Prometheus rules forward them.

The mismatch is the KL between the engine's and the trainer's log-probs. A cluster of inference engines lags when it
takes too long to load a published version of the weights.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from swe_events.config.monitor_settings import MonitorConfig
from swe_events.monitoring.clusters import Cluster
from swe_events.run_state.diagnosis import Diagnosis, duration
from swe_events.run_state.timeline import RECENT_STEPS, Timeline

KINDS = ("falling_entropy", "rising_mismatch", "stalled_trainer", "lagging_cluster")
_EARLIER_STEPS = 20
_STALL_GAPS = 5
"""A trainer counts as stalled only after this many times the usual interval between steps."""


@dataclass(frozen=True)
class Alert:
    """An active alert. `kind` is one of `KINDS`."""

    kind: str
    message: str


def alerts_of(
    timeline: Timeline, clusters: list[Cluster], diagnosis: Diagnosis, limits: MonitorConfig, now: float
) -> Iterator[Alert]:
    """Yield the alerts that are active at `now`. A finished run gets no stall or lag alerts."""
    if entropy := _trend(timeline, "entropy"):
        earlier, recent = entropy
        # A policy that learns grows more certain too, so only a fall that buys no reward is a sign of collapse.
        if recent < (1 - limits.entropy_fall) * earlier and not _reward_has_risen(timeline):
            yield Alert("falling_entropy", f"Entropy fell from {earlier:.3g} to {recent:.3g}, and reward did not rise.")
    if mismatch := _trend(timeline, "kl_mismatch"):
        earlier, recent = mismatch
        if recent > max(limits.mismatch_floor, limits.mismatch_rise * earlier):
            yield Alert("rising_mismatch", f"The KL mismatch rose from {earlier:.2g} to {recent:.2g}.")
    if timeline.is_finished:
        return
    quiet_s = timeline.quiet_s(now)
    if diagnosis.state == "blocked":
        yield Alert("stalled_trainer", diagnosis.reason)
    elif quiet_s > max(limits.stall_s, _STALL_GAPS * (timeline.usual_gap_s() or 0)):
        yield Alert("stalled_trainer", f"The trainer has taken no step for {duration(quiet_s)}. {diagnosis.reason}")
    for cluster in clusters:
        if cluster.behind_s > limits.lag_s:
            lacking = "served no version" if cluster.version is None else f"lacked version {cluster.version + 1}"
            yield Alert("lagging_cluster", f"Cluster {cluster.name} has {lacking} for {duration(cluster.behind_s)}.")


def _reward_has_risen(timeline: Timeline) -> bool:
    """Whether the recent steps beat the first of the earlier ones. Against all of those, noise would hide a rise."""
    steps = timeline.last_steps(_EARLIER_STEPS + RECENT_STEPS).values()
    rewards = [step.metrics.mean_sampled_reward for step in steps]
    return statistics.median(rewards[-RECENT_STEPS:]) > statistics.median(rewards[:RECENT_STEPS])


def _trend(timeline: Timeline, metric: str) -> tuple[float, float] | None:
    """A metric's median over the earlier steps and over the recent ones, or None if there are too few steps.

    Medians are used so that a single outlying batch raises no alert.
    """
    values = []
    for step in timeline.last_steps(_EARLIER_STEPS + RECENT_STEPS).values():
        value = getattr(step.metrics, metric)
        values.append(float("inf") if value is None else value)  # None stands for a NaN or infinite metric.
    if len(values) < 2 * RECENT_STEPS:
        return None
    return statistics.median(values[:-RECENT_STEPS]), statistics.median(values[-RECENT_STEPS:])
