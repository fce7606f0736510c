"""A summary of a run's current state, shared by the dashboard and the Prometheus metrics."""

from dataclasses import dataclass

from swe_events.config.monitor_settings import MonitorConfig
from swe_events.monitoring.alerts import Alert, alerts_of
from swe_events.monitoring.bottleneck import Bottleneck, bottleneck_of
from swe_events.monitoring.clusters import Cluster, clusters_of
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.live_episodes import LiveEpisode
from swe_events.run_state.ledger import Counts

_LATEST_SHOWN = 5


@dataclass(frozen=True)
class Incident:
    """A record that a service could not use (a dead letter), or episodes that the trainer dropped, for display."""

    what: str
    why: str


@dataclass(frozen=True)
class Overview:
    """A run's progress, lag, recent incidents, bottleneck and alerts at one moment."""

    name: str
    run_id: str
    step: int
    planned_steps: int
    is_finished: bool
    version: int | None
    """The newest published weight version."""
    clusters: list[Cluster]
    """The clusters of inference engines, with the weight version that each serves."""
    tasks_lag: int
    """The rollout workers' consumer lag on the `tasks` topic."""
    ledger: Counts | None
    """The numbers of trajectories produced, trained, dropped and waiting. None until the whole topic is read."""
    skimmed_share: float
    """The share of the `trajectories` topic that has been read for `ledger`, from 0 to 1."""
    episodes_in_progress: int
    longest_in_progress: list[LiveEpisode]
    dead_letters: int
    latest_dead_letters: list[Incident]
    latest_drops: list[Incident]
    bottleneck: Bottleneck | None
    alerts: list[Alert]


def overview_of(run: FollowedRun, limits: MonitorConfig, now: float) -> Overview:
    timeline = run.timeline
    clusters = clusters_of(timeline, now)
    counts = timeline.ledger.counts()
    letters = list(timeline.dead_letters.values())[-_LATEST_SHOWN:]
    in_progress, longest = run.live_episodes.longest(timeline.ledger.decisions.closed_groups)
    return Overview(
        name=run.bus.identity.name,
        run_id=run.bus.run_id,
        step=timeline.step,
        planned_steps=timeline.setting("steps"),
        is_finished=timeline.is_finished,
        version=timeline.newest.version if timeline.newest else None,
        clusters=clusters,
        tasks_lag=run.tasks_lag,
        ledger=counts if run.has_skimmed else None,
        skimmed_share=min(1, run.trajectories.skimmed_up_to / max(1, run.trajectory_records)),
        episodes_in_progress=in_progress,
        longest_in_progress=longest,
        dead_letters=len(timeline.dead_letters),
        latest_dead_letters=[Incident(letter.id, letter.reason) for letter in letters],
        latest_drops=[
            Incident(f"group {drop.group}", f"{drop.reason}: {drop.detail[:1000]}".removesuffix(": "))
            for drop in timeline.ledger.decisions.drops[-_LATEST_SHOWN:]
        ],
        bottleneck=bottleneck_of(timeline, run.tasks_lag, counts["waiting"], now),
        alerts=list(alerts_of(timeline, clusters, limits, now)),
    )
