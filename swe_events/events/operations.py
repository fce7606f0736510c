"""Events for whoever watches a run."""

from swe_events.events.envelope import Count, Event


class EngineStatus(Event):
    """What an engine serves. Its controller sends one whenever that changes."""

    topic = "status"

    cluster: str
    controller: str = ""
    """Differs each time the cluster's controller starts."""
    engine: str
    """Its address."""
    version: Count | None
    """Null while the engine serves no published version."""
    checksum: str | None
    """That version's."""
    audited: bool = False
    """The engine hashed its own parameters at this version, and they matched."""
    pause_s: float | None = None
    """How long generation stood still for the update."""
    error: str | None = None
    """Why it serves nothing, or could not be updated."""


class DeadLetter(Event):
    """A record that could not be used. It stays in its own topic, at the place given here."""

    topic = "dead-letters"

    consumer: str
    """The service that met it. Each that does sends a letter, all with the id `<topic>-<partition>-<offset>`."""
    source_topic: str
    """Without the run's name."""
    partition: Count
    offset: Count
    reason: str
    size: Count
    """Of the record's value, in bytes."""
    excerpt: str
    """The record's first bytes, as text."""
