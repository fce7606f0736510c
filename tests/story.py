"""The small events of a run that never took place, at chosen times."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from swe_events.events import BatchChosen, EngineStatus, Heartbeat, Metrics, Step, TrainerStarted, VersionPublished
from tests.builders import STEP_SETTINGS

METRICS = Metrics(
    **{"reward": 0.5, "entropy": 1.0, "kl_mismatch": 1e-4, "max_log_ratio": 0.01, "staleness": 1.0, "max_staleness": 2},
    **{"loss": 0.1, "grad_norm": 0.3, "sampled_tokens": 400, "scored_tokens": 400, "mean_keep_set": 2.0, "train_s": 1},
)


@dataclass
class Story:
    run_id: str = "run"
    now: float = field(default_factory=time.time)
    step: int = 0
    groups: int = 2
    size: int = 2

    def start(self, steps=1000, epoch=0):
        settings = {"steps": steps, "trainer.max_staleness": 2}
        started = TrainerStarted(**self._stamp(), epoch=epoch, settings=settings, environment={})
        return [started, self.version(), self.status(self.step)]

    def take(self, wait_s=1.0, train_s=1.0, delivery_s=0.1, **metrics):
        """A step's decision, version and report, and then its engine's status."""
        self.now += wait_s
        batch = self.batch()
        self.now, self.step = self.now + train_s, self.step + 1
        step = Step(
            **self._stamp(),
            epoch=0,
            step=self.step,
            trajectory_ids=batch.trajectory_ids,
            metrics=METRICS.model_copy(update=metrics),
            version=self.step,
            delta_bytes=1000 + self.step,
        )
        return [batch, self.version(), step, self.status(self.step, after_s=delivery_s)]

    def batch(self):
        groups = range(self.step * self.groups, (self.step + 1) * self.groups)
        return BatchChosen(
            **self._stamp(),
            epoch=0,
            step=self.step + 1,
            groups=groups,
            trajectory_ids=[f"{group}-a-{index}" for group in groups for index in range(self.size)],
            settings=STEP_SETTINGS,
            version=self.step + 1,
        )

    def version(self):
        fields = {"manifest_key": "none", "checksum": "0", "delta_bytes": 1000 + self.step if self.step else None}
        return VersionPublished(**self._stamp(), epoch=0, version=self.step, step=self.step, **fields)

    def status(self, version, cluster="east", engine="http://one", pause_s=0.25, after_s=0, error=None):
        fields = {"cluster": cluster, "engine": engine, "pause_s": pause_s, "error": error}
        return EngineStatus(**self._stamp(after_s), version=version, checksum="0", **fields)

    def heartbeats(self, *services, after_s=0, is_last=False, **workload):
        """Of these services, or of all four."""
        usual = {"in_engines": 8, "in_sandboxes": 1, "tasks": 2, "max_tasks": 4, "cpu_share": 0.1}
        return [
            Heartbeat(
                **self._stamp(after_s),
                service=service,
                instance="host/1",
                is_last=is_last,
                workload=usual | workload if service == "rollout" else None,
            )
            for service in services or ("trainer", "feeder", "controller", "rollout")
        ]

    def _stamp(self, after_s=0):
        return {"run_id": self.run_id, "time": datetime.fromtimestamp(self.now + after_s, UTC)}
