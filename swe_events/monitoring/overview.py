"""A summary of a run's current state, shared by the dashboard and the Prometheus metrics."""

from dataclasses import dataclass

from swe_events.config.monitor_settings import MonitorConfig
from swe_events.monitoring import queries
from swe_events.monitoring.alerts import Alert, alerts_of
from swe_events.monitoring.clusters import Cluster, clusters_of
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.live_episodes import LiveEpisode
from swe_events.run_state.diagnosis import Diagnosis, diagnose
from swe_events.run_state.ledger import Counts

_LATEST_SHOWN = 5


@dataclass(frozen=True)
class Overview:
    """A run's progress, lag, latest incidents, diagnosis and alerts at one moment."""

    name: str
    run_id: str
    step: int
    planned_steps: int
    version: int | None
    """The newest published weight version."""
    clusters: list[Cluster]
    """The clusters of inference engines, with the weight version that each serves."""
    tasks_lag: int
    """The rollout workers' consumer lag on the `tasks` topic."""
    ledger: Counts | None
    """The numbers of trajectories produced, trained, dropped and waiting. None until all of them are indexed."""
    indexed_share: float
    episodes_in_progress: int
    longest_in_progress: list[LiveEpisode]
    dead_letters: int
    incidents: queries.Row
    drops: queries.Row
    """The first page of each list."""
    diagnosis: Diagnosis
    alerts: list[Alert]


def overview_of(run: FollowedRun, limits: MonitorConfig, now: float) -> Overview:
    timeline = run.timeline
    db = run.index.db
    clusters = clusters_of(timeline, now)
    diagnosis = diagnose(timeline, run.tasks_lag, now)
    in_progress, longest = run.live_episodes.longest(lambda group: queries.is_closed(db, group))
    return Overview(
        name=run.bus.identity.name,
        run_id=run.bus.run_id,
        step=timeline.step,
        planned_steps=timeline.setting("steps"),
        version=timeline.newest.version if timeline.newest else None,
        clusters=clusters,
        tasks_lag=run.tasks_lag,
        ledger=queries.ledger(db) if run.indexed_share == 1 else None,
        indexed_share=run.indexed_share,
        episodes_in_progress=in_progress,
        longest_in_progress=longest,
        dead_letters=queries.count_dead_letters(db),
        incidents=queries.listing(db, "incidents", 0, _LATEST_SHOWN),
        drops=queries.listing(db, "drops", 0, _LATEST_SHOWN),
        diagnosis=diagnosis,
        alerts=list(alerts_of(timeline, clusters, diagnosis, limits, now)),
    )
