"""Which weight version each cluster's engines serve, and how far that is behind the trainer.

A cluster is a set of inference engines whose weights one controller service keeps up to date.
"""

from collections import defaultdict
from dataclasses import dataclass

from swe_events.events import EngineStatus
from swe_events.run_state.timeline import Timeline


@dataclass(frozen=True)
class Engine:
    """An engine's last reported status. `pause_s` is how long its last weight update paused generation."""

    url: str
    version: int | None
    pause_s: float | None
    error: str | None


@dataclass(frozen=True)
class Cluster:
    """A cluster's engines, and its lag behind the newest published version."""

    name: str
    version: int | None
    """The oldest version that its engines serve. Engines with no version, such as those that are down, are ignored."""
    versions_behind: int
    """If `version` is None, the number of versions that there are."""
    behind_s: float
    """Seconds since a later version was published, or 0. If `version` is None, since the last engine status."""
    engines: list[Engine]


def clusters_of(timeline: Timeline, now: float) -> list[Cluster]:
    """Every cluster that has reported a status, sorted by name."""
    by_name = defaultdict(list)
    for status in timeline.engine_registry.engines():
        by_name[status.cluster].append(status)
    return [_cluster(name, statuses, timeline, now) for name, statuses in sorted(by_name.items())]


def _cluster(name: str, statuses: list[EngineStatus], timeline: Timeline, now: float) -> Cluster:
    version = min((status.version for status in statuses if status.version is not None), default=None)
    if version is None:
        since = max(status.time.timestamp() for status in statuses)
    else:
        later = (published.time.timestamp() for number, published in timeline.versions.items() if number > version)
        since = min(later, default=now)
    newest = timeline.newest.version if timeline.newest else -1
    engines = [
        Engine(status.engine, status.version, timeline.last_pauses.get((name, status.engine)), status.error)
        for status in sorted(statuses, key=lambda status: status.engine)
    ]
    versions_behind = max(0, newest - (-1 if version is None else version))
    return Cluster(name, version, versions_behind, max(0, now - since), engines)
