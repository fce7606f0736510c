"""The monitor's state as Prometheus metrics. docs/monitoring.md lists them."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from swe_events.monitoring import alerts, queries
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.overview import Overview
from swe_events.monitoring.state import MonitorState
from swe_events.run_state.diagnosis import ROLES

Values = Mapping[Any, float | None] | float | None
"""A metric's single value, or a map from each tuple of label values to a value."""
_NAMED_CURVES = (
    ("set_reward", "set_reward", "set", "The mean reward on a task set, in the last batch that had it."),
    ("set_share_ratio", "set_share", "set", "A task set's share of the last batch that had it."),
    ("set_held_out_pass_ratio", "set_held_out", "set", "The newest held-out pass rate on a task set."),
    ("reward_part", "reward_part", "part", "The mean of a named part of the reward, in the last batch that had it."),
)
"""A metric's name, the family of curves that it shows, its label and its meaning."""


class StateCollector(Collector):
    """A Prometheus collector that computes every metric from the monitor's state at each scrape."""

    def __init__(self, state: MonitorState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        yield _family(
            "monitor_current", "1 if the monitor can read the run's topics and store.", not self._state.problem
        )
        if self._state.run and (overview := self._state.overview()):
            run = self._state.run
            for family in (*_training_metrics(overview, run), *_system_metrics(overview, run)):
                family.samples = [
                    sample._replace(labels={"run": overview.name} | sample.labels) for sample in family.samples
                ]
                yield family


def _training_metrics(overview: Overview, run: FollowedRun) -> Iterator[Metric]:
    timeline = run.timeline
    held_out = run.evaluations[max(run.evaluations)][1].pass_rate if run.evaluations else None
    yield _family("steps_total", "Optimiser steps taken.", overview.step)
    yield _family("steps_planned", "Optimiser steps in the whole run.", overview.planned_steps)
    yield _family("sampled_tokens_total", "Sampled tokens in the batches trained.", run.index.fact("sampled_tokens", 0))
    yield _family("held_out_pass_ratio", "The pass rate of the newest version that was evaluated.", held_out)
    if last := timeline.steps.get(overview.step):
        yield _family("last_step_timestamp_seconds", "When the last step ended.", last.at)
        yield _family("reward", "The last step's mean episode reward.", last.metrics.mean_sampled_reward)
        yield _family("entropy_nats", "The sampler's entropy in the last batch.", last.metrics.entropy)
        yield _family("kl_mismatch_nats", "KL(engine, trainer) in the last batch.", last.metrics.kl_mismatch)
        yield _family(
            "staleness_steps", "Mean age, in steps, of the weights that sampled the last batch.", last.metrics.staleness
        )
    for name, curves, label, meaning in _NAMED_CURVES:
        latest = queries.latest_under(run.index.db, curves)
        yield _family(name, meaning, {(key,): value for key, value in latest.items()}, label)
    if ledger := overview.ledger:
        yield _family("trajectories_trained_total", "Trajectories trained.", ledger["trained"])
        dropped = {(reason,): count for reason, count in ({"stale": 0} | ledger["dropped"]).items()}
        yield _family("trajectories_dropped_total", "Trajectories that will never be trained.", dropped, "reason")
        yield _family("trajectories_waiting", "Trajectories neither trained nor dropped.", ledger["waiting"])
    active = {alert.kind for alert in overview.alerts}
    yield _family(
        "alert_active",
        "1 while an alert of this kind is firing.",
        {(kind,): kind in active for kind in alerts.KINDS},
        "kind",
    )


def _system_metrics(overview: Overview, run: FollowedRun) -> Iterator[Metric]:
    timeline = run.timeline
    yield _family("published_version", "The newest weight version.", overview.version)
    yield _family(
        "last_delta_bytes",
        "Bytes of weight changes in the newest version.",
        timeline.newest.delta_bytes if timeline.newest else None,
    )
    yield _family("delta_bytes_total", "Bytes of weight changes in all versions.", run.index.fact("delta_bytes", 0))
    behind = {(cluster.name,): cluster.versions_behind for cluster in overview.clusters}
    yield _family(
        "cluster_lag_versions",
        "The newest weight version minus the lowest on the cluster's engines.",
        behind,
        "cluster",
    )
    engines = {(cluster.name, engine.url): engine for cluster in overview.clusters for engine in cluster.engines}
    versions = {labels: engine.version for labels, engine in engines.items()}
    pauses = {labels: engine.pause_s for labels, engine in engines.items()}
    yield _family("engine_version", "The engine's weight version. Absent if none.", versions, "cluster", "engine")
    yield _family(
        "engine_pause_seconds", "How long the engine's last weight update paused it.", pauses, "cluster", "engine"
    )
    yield _family("consumer_lag_tasks", "Tasks past the rollout workers' committed Kafka offsets.", overview.tasks_lag)
    yield _family("dead_letters_total", "Records that could not be used.", overview.dead_letters)
    roles = {(role,): role == overview.diagnosis.role for role in ROLES}
    yield _family("bottleneck", "1 for the service that limits the run's speed.", roles, "role")


def _family(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    """A counter if the name ends in `_total`, otherwise a gauge. Values that are None are left out."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"swe_events_{name}", meaning, labels=labels)
    by_labels = values if isinstance(values, Mapping) else {(): values}
    for key, value in by_labels.items():
        if value is not None:
            family.add_metric(key, float(value))
    return family
