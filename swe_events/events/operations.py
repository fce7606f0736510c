"""Operational events: the status of engines, incidents, heartbeats, and records that could not be used."""

from pydantic import Field

from swe_events.events.envelope import Count, Event, Part

HEARTBEAT_S = 5


class EngineStatus(Event):
    """The weight version that an engine serves. The weight controller sends this event on each change."""

    topic = "status"

    cluster: str
    controller: str = ""
    """A random id that is new each time the cluster's controller starts."""
    engine: str
    """The engine's address."""
    version: Count | None
    """Null while the engine serves no published version."""
    checksum: str | None
    """The checksum of that version's weights."""
    audited: bool = False
    """Whether the engine hashed its own parameters at this version, and the hashes matched the published weights."""
    pause_s: float | None = None
    """How long generation was paused for the update."""
    error: str | None = None
    """Why the engine serves nothing, or could not be updated."""


class DeadLetter(Event):
    """A report of a record that could not be used. The record stays in its topic, at the offset given here."""

    topic = "dead-letters"

    consumer: str
    """The service that rejected the record. Reports of one record by different services have the same event id."""
    source_topic: str
    """The record's topic, without the `<run name>.` prefix."""
    partition: Count
    offset: Count
    reason: str
    size: Count
    """The size of the record's value, in bytes."""
    excerpt: str
    """The record's first bytes, as text."""


class Incident(Event):
    """Something that befell the run and stays on record, such as a restart or a repair."""

    topic = "incidents"

    service: str = Field(max_length=100)
    """The service that it concerns, or `run`."""
    kind: str = Field(max_length=100)
    """`started`, `restarted`, `stopped`, `failed`, `diverged`, `damaged`, `repaired`, `config`, `tasks` or `scaled`."""
    detail: str = ""

    @property
    def is_about_unreadable_weights(self) -> bool:
        """Whether a controller says that it cannot build the newest version from the store."""
        return (self.service, self.kind) == ("controller", "damaged")


class Workload(Part):
    """What a rollout worker's episodes have been doing. Counts are means over the time since its last heartbeat."""

    in_engines: float
    """Episodes that waited for tokens."""
    in_sandboxes: float
    """The other episodes in progress: in tools, in a harness, or being graded."""
    tasks: float
    """Records of the `tasks` topic in progress."""
    max_tasks: Count
    cpu_share: float
    """The share of one core that the worker's event loop used."""


class Heartbeat(Event):
    """A sign of life. The trainer, the feeder, each controller and each rollout worker send one every five seconds."""

    topic = "heartbeats"

    service: str = Field(max_length=100)
    instance: str = Field(max_length=200)
    """The process, as `host/pid`."""
    is_last: bool = False
    """Whether the process is exiting in good order."""
    workload: Workload | None = None
