"""What a replay is asked to do, and what it reports. It needs no torch, so a bad request is refused at once.

A replay trains again on a run's recorded batches, and compares its weights with the versions that the run published. To
explain a step is to find the episodes that contribute most to its gradient norm and KL mismatch.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import Metrics, StepSettings
from swe_events.events.training import ObjectiveSettings
from swe_events.files import require_new_or_empty
from swe_events.runs.history import History, earliest_state
from swe_events.store import Store
from swe_events.store.documents import Document
from swe_events.trainer.replay.attribution import Suspects

SPIKES = ("grad_norm", "kl_mismatch")
"""Metrics that `--explain` takes in place of a step, to mean the step where the metric is largest."""
TOLERANCE = 0.25
"""The largest `Replayed.distance` that counts as a match. Adam magnifies rounding errors in near-zero gradients."""
# Prefixes of the config keys that `--set` may change in a replay.
_MAY_CHANGE = (
    *(f"trainer.{key}" for key in StepSettings.model_fields),
    *(f"trainer.{key}" for key in ObjectiveSettings.model_fields),
    *(f"trainer.{key}" for key in ("warmup_steps", "schedule", "final_rate_share", "threads", "replicas")),
    *(f"trainer.{key}" for key in ("activation_checkpointing", "mixed_precision", "offload_optimizer")),
    *(f"trainer.{key}" for key in ("ranks_per_replica", "context_parallel", "expert_parallel")),
    *("length_penalty.", "kafka.", "store.", "devices.", "model.device", "tasks.import_path"),
)


class Replayed(BaseModel):
    """One replayed step: its recorded and its new metrics, and whether it gave the same weights."""

    step: int
    version: int | None
    matches: bool | None
    """Whether the weights have the published checksum. Null if the step published no version."""
    recorded: Metrics
    replayed: Metrics
    distance: float | None = None
    """The weights' distance from the published ones, as a share of how far those have moved since the replay's start.

    Null unless the checksums differ and some step so far was recorded with another version of the arithmetic.
    """

    @property
    def differs(self) -> bool:
        """Whether the weights differ from the published ones by more than a change of arithmetic explains."""
        return self.matches is False and not (self.distance is not None and self.distance <= TOLERANCE)


class Report(Document):
    """The result of a replay, written as `replay.json` in its folder."""

    model_config = ConfigDict(frozen=False)

    steps: list[Replayed] = Field([])
    first_difference: int | None = None
    """The first step whose weights differ from the published ones."""
    environment_changes: list[str] = Field([])
    """If `--verify` failed, how the libraries and hardware differ from those on record."""
    suspects: Suspects | None = None

    def add(self, replayed: Replayed) -> None:
        self.steps.append(replayed)
        if replayed.differs:
            self.first_difference = self.first_difference or replayed.step


class Plan(NamedTuple):
    """The first and last step to report on, and the step to explain, if any."""

    first: int
    last: int
    explained: int | None


@dataclass(frozen=True)
class ReplayRequest:
    """The options of `swe-events replay`, with the run's config as `recorded` and as `changed` by `--set`."""

    recorded: Config
    changed: Config
    keys: frozenset[str] = frozenset()
    """The config keys that the user set."""
    verify: bool = False
    first: int | None = None
    last: int | None = None
    explain: str | None = None
    folder: Path | None = None

    def __post_init__(self) -> None:
        refused = [key for key in self.keys if not key.startswith(_MAY_CHANGE)]
        if refused:
            key = min(refused)
            raise RunError(
                f"a replay trains the recorded batches from the recorded state, so {key} cannot change; "
                "try it in a new run, or fork this one with: swe-events run --from RUN@STEP"
            )
        if self.explain and self.explain not in SPIKES and not self.explain.isdecimal():
            raise RunError(f"--explain takes a step, or {' or '.join(SPIKES)} for the step where that is largest")
        if self.folder:
            require_new_or_empty(self.folder)

    def changes_any(self, prefix: str) -> bool:
        """Whether the user set any config key that starts with `prefix`."""
        return any(key.startswith(prefix) for key in self.keys)

    def plan(self, history: History, store: Store) -> Plan:
        """Work out which steps to replay. Raises `RunError` if the run does not have them."""
        earliest = earliest_state(store) + 1
        first = self.first or earliest
        last = self.last or history.last_step
        history.require_step(max(first, last))
        if not earliest <= first <= last:
            raise RunError(f"steps {first} to {last} cannot be replayed; the run has {earliest} to {history.last_step}")
        if not self.explain:
            return Plan(first, last, None)

        def metric_at(step: int) -> float:
            value = getattr(history.steps[step].metrics, str(self.explain))
            return math.inf if value is None else float(value)

        step = max(range(first, last + 1), key=metric_at) if self.explain in SPIKES else int(self.explain)
        if not first <= step <= last:
            raise RunError(f"step {step} cannot be explained; choose one from {first} to {last}")
        # Unless verifying, the first and last step both default to the explained step.
        if not (self.first or self.verify):
            first = step
        if not (self.last or self.verify):
            last = step
        return Plan(first, last, step)
