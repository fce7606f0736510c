"""The state that the monitor's Kafka reader shares with its HTTP routes and its sinks (TensorBoard and W&B)."""

import time
from dataclasses import dataclass, field

from swe_events.config.monitor_settings import MonitorConfig
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.overview import Overview, overview_of


@dataclass
class MonitorState:
    """The monitor's latest view of the run, and why it may be out of date. Kept across reconnections to Kafka."""

    limits: MonitorConfig
    run: FollowedRun | None = None
    detached: str | None = "Reading the log"
    """Why the monitor is not receiving the run's new events from Kafka, or None while it is."""
    failed_sinks: list[str] = field(default_factory=list)
    """A message for each sink that was turned off after an error."""

    def attach(self, run: FollowedRun) -> None:
        """Switch to `run`, whose state has just been rebuilt from Kafka."""
        self.run = run
        self.detached = None

    @property
    def problem(self) -> str | None:
        """Why the dashboard may be out of date, or None if it is current."""
        if self.detached or not self.run:
            return self.detached
        return "Kafka does not answer" if self.run.is_broker_silent else self.run.store_problem

    def overview(self) -> Overview | None:
        return overview_of(self.run, self.limits, time.time()) if self.run else None
