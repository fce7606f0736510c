"""One type for each kind of record sent over Kafka. `schemas/` is generated from these."""

from swe_events.events.curation import Candidate, Finding, Rejection
from swe_events.events.envelope import Event
from swe_events.events.episodes import Assignment, Costs, Failure, Sampling, Trajectory, TurnTaken, Verdict
from swe_events.events.masks import KeepSets, Masks
from swe_events.events.operations import DeadLetter, EngineStatus, Heartbeat, Incident
from swe_events.events.routing import ExpertChoices, Routing
from swe_events.events.segments import Segment, VersionSpan
from swe_events.events.training import (
    BatchChosen,
    Decision,
    Diverged,
    Dropped,
    Metrics,
    Step,
    StepSettings,
    TrainerStarted,
    VersionPublished,
)

__all__ = [
    "Assignment",
    "BatchChosen",
    "Candidate",
    "Costs",
    "DeadLetter",
    "Decision",
    "Diverged",
    "Dropped",
    "EngineStatus",
    "Event",
    "ExpertChoices",
    "Failure",
    "Finding",
    "Heartbeat",
    "Incident",
    "KeepSets",
    "Masks",
    "Metrics",
    "Rejection",
    "Routing",
    "Sampling",
    "Segment",
    "Step",
    "StepSettings",
    "TrainerStarted",
    "Trajectory",
    "TurnTaken",
    "Verdict",
    "VersionPublished",
    "VersionSpan",
]
