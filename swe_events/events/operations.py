"""Events for whoever watches a run."""

from swe_events.events.envelope import Count, Event


class EngineStatus(Event):
    """What an engine serves. Its controller sends one whenever that changes."""

    topic = "status"

    cluster: str
    controller: str = ""
    """Differs each time the cluster's controller starts."""
    engine: str
    version: Count | None
    """Null while the engine serves no published version."""
    checksum: str | None
    audited: bool = False
    """The engine hashed its own parameters at this version, and they matched."""
    pause_s: float | None = None
    """How long generation stood still for the update."""
    error: str | None = None


class DeadLetter(Event):
    """A record that could not be used. It stays in its own topic, at the place given here."""

    topic = "dead-letters"

    consumer: str
    source_topic: str
    partition: Count
    offset: Count
    reason: str
    size: Count
    excerpt: str
    """The record's first bytes, as text."""
