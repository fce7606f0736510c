"""The format of a run archive, a ZIP file, shared by its writer and its reader. schemas/archive.md has the layout.

An archive holds a run's Kafka records under `log/`, and the files of its object store under `store/`. A payload is a
record's value that was too large for Kafka, and is kept in the store.
"""

import re
from collections.abc import Iterator
from typing import IO, Annotated, Any, Self

from pydantic import Field

from swe_events.config import Config
from swe_events.config.changes import training_settings
from swe_events.config.loading import Settings, to_settings
from swe_events.config.section import Name
from swe_events.events.envelope import Count, Part
from swe_events.store.documents import Document

INDEX = "archive.json"
MAX_RECORD_BYTES = 64 << 20
MAX_ENVELOPE_BYTES = 1 << 20

PAYLOAD_KEY = re.compile(r"payloads/[0-9a-f]{32}")
MODEL_FILE = re.compile(r"\w[\w.-]{0,199}\.(json|safetensors|txt|jinja|model)", re.ASCII)
FILE = re.compile(
    rf"store/(run\.json|{PAYLOAD_KEY.pattern}|files/[0-9a-f]{{32}}|(manifests|evals)/\d{{8}}(-[0-9a-f]{{16}})?\.json"
    r"|eval-episodes/\d{8}(-[0-9a-f]{16})?/\d{8}\.json"
    rf"|(snapshots|deltas|checkpoints)/\d{{8}}/([0-9a-f]{{32}}|checkpoint\.json))|model/{MODEL_FILE.pattern}",
    re.ASCII,
)
"""Matches the ZIP members to extract into the run's folder. It matches no Python file, and no outside path."""

_EXTRA_SETTINGS = ("devices.trainer", "eval.samples", "kafka.task_partitions", "store.replay_horizon_steps")
_MACHINE_SPECIFIC_SETTINGS = ("trainer.local_dir", "tasks.import_path")

Latin1 = Annotated[str, Field(pattern=r"^[\x00-\xff]*$")]


class Commit(Part):
    """The rollout workers' committed Kafka offset in one partition of `tasks`, with the commit's metadata as `note`."""

    offset: Count
    note: str = Field(max_length=4096)


class ArchiveIndex(Document):
    """`archive.json`: which run an archive holds, and the counts that its contents are checked against."""

    run_id: str
    name: Name
    step: Count
    """The last step in the log."""
    version: Count | None
    """The newest weight version. Null if the run had published none."""
    settings: dict[str, Any]
    """The config's settings that affect training, by dotted key. They include no address or credential."""
    records: dict[str, Annotated[list[Count], Field(min_length=1, max_length=10_000)]]
    """By topic, the number of records in each partition."""
    commits: dict[int, Commit]
    """The rollout workers' committed offsets, by partition of `tasks`."""
    files: Count
    """The number of members below `store/` and `model/`."""
    missing_payloads: Count = 0
    """The number of large payloads that records refer to, but that the store did not have."""


class Envelope(Part):
    """A Kafka record's metadata, written as a line of JSON before its value. Bytes are written as Latin-1 text."""

    partition: Count
    timestamp_ms: Count
    key: Latin1 | None
    headers: list[tuple[str, Latin1 | None]]
    size: Annotated[int, Field(ge=0, le=MAX_RECORD_BYTES)] | None
    """The size of the value in bytes. Null if the record has no value."""

    @classmethod
    def of(cls, message: Any) -> Self:
        """The envelope of an aiokafka record."""
        return cls(
            partition=message.partition,
            timestamp_ms=max(0, message.timestamp),
            key=_as_text(message.key),
            headers=[(name, _as_text(value)) for name, value in message.headers],
            size=None if message.value is None else len(message.value),
        )

    def send_options(self) -> dict[str, Any]:
        """The keyword arguments with which `AIOKafkaProducer.send` reproduces the record."""
        return {
            "partition": self.partition,
            "timestamp_ms": self.timestamp_ms,
            "key": _as_bytes(self.key),
            "headers": [(name, _as_bytes(value)) for name, value in self.headers],
        }


def log_member(topic: str) -> str:
    """The name of the ZIP member that holds a topic's records."""
    return f"log/{topic}"


def framed(message: Any) -> bytes:
    """Serialise a record as its envelope line and its value. Raises ValueError if `read_records` would refuse it."""
    line = Envelope.of(message).model_dump_json().encode()
    if len(line) >= MAX_ENVELOPE_BYTES:
        raise ValueError("its key and headers are too large")
    return b"%b\n%b\n" % (line, message.value or b"")


def read_records(file: IO[bytes]) -> Iterator[tuple[Envelope, bytes | None]]:
    """Yield each record's envelope and value. Raises ValueError for anything that `framed` did not write."""
    while line := file.readline(MAX_ENVELOPE_BYTES):
        envelope = Envelope.model_validate_json(line)
        value = file.read(envelope.size or 0)
        if not line.endswith(b"\n") or file.read(1) != b"\n":
            raise ValueError("a record is cut short")
        yield envelope, None if envelope.size is None else value


def portable_settings(config: Config) -> Settings:
    """The settings that may go into an archive: those that affect training, and `_EXTRA_SETTINGS`.

    This is an allow-list, so a new config key stays out of archives until it is listed.
    """
    everything = to_settings(config)
    kept = training_settings(config) | {key: everything[key] for key in _EXTRA_SETTINGS}
    return {key: value for key, value in kept.items() if value is not None and key not in _MACHINE_SPECIFIC_SETTINGS}


def _as_text(data: bytes | None) -> str | None:
    return None if data is None else data.decode("latin-1")


def _as_bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode("latin-1")
