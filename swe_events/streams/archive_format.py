"""What an archive holds, for its writer and its reader. schemas/archive.md has the layout."""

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
    rf"|(snapshots|deltas|checkpoints)/\d{{8}}/([0-9a-f]{{32}}|checkpoint\.json))|model/{MODEL_FILE.pattern}",
    re.ASCII,
)
"""The members that become files of the run's folder. None can be code, or lie outside."""

_ALSO_KEPT = ("devices.trainer", "eval.samples", "kafka.task_partitions", "store.replay_horizon_steps")
_OF_THIS_MACHINE = ("trainer.local_dir", "tasks.import_path")

Latin1 = Annotated[str, Field(pattern=r"^[\x00-\xff]*$")]


class Commit(Part):
    """How far the rollout workers had come in one partition of `tasks`."""

    offset: Count
    note: str = Field(max_length=4096)


class ArchiveIndex(Document):
    """`archive.json` in an archive."""

    run_id: str
    name: Name
    step: Count
    """The last that the log reports."""
    version: Count | None
    """The newest. Null if the run had published none."""
    settings: dict[str, Any]
    """The config's keys that bear on training, dotted. None is an address or a credential."""
    records: dict[str, Annotated[list[Count], Field(min_length=1, max_length=10_000)]]
    """By topic, the number of records in each partition."""
    commits: dict[int, Commit]
    """By partition."""
    files: Count
    """The number of members below `store/` and `model/`."""
    missing_payloads: Count = 0
    """Those that records name, and the store did not have."""


class Envelope(Part):
    """The line before a record's value. Bytes are written as Latin-1 text."""

    partition: Count
    timestamp_ms: Count
    key: Latin1 | None
    headers: list[tuple[str, Latin1 | None]]
    size: Annotated[int, Field(ge=0, le=MAX_RECORD_BYTES)] | None
    """Of the value, if it has one."""

    @classmethod
    def of(cls, message: Any) -> Self:
        return cls(
            partition=message.partition,
            timestamp_ms=max(0, message.timestamp),
            key=_as_text(message.key),
            headers=[(name, _as_text(value)) for name, value in message.headers],
            size=None if message.value is None else len(message.value),
        )

    def send_options(self) -> dict[str, Any]:
        return {
            "partition": self.partition,
            "timestamp_ms": self.timestamp_ms,
            "key": _as_bytes(self.key),
            "headers": [(name, _as_bytes(value)) for name, value in self.headers],
        }


def log_member(topic: str) -> str:
    return f"log/{topic}"


def framed(message: Any) -> bytes:
    """Raises ValueError for a record that `read_records` would refuse."""
    if len(line := Envelope.of(message).model_dump_json().encode()) >= MAX_ENVELOPE_BYTES:
        raise ValueError("its key and headers are too large")
    return b"%b\n%b\n" % (line, message.value or b"")


def read_records(file: IO[bytes]) -> Iterator[tuple[Envelope, bytes | None]]:
    """Raises ValueError for anything that `framed` did not write."""
    while line := file.readline(MAX_ENVELOPE_BYTES):
        envelope = Envelope.model_validate_json(line)
        value = file.read(envelope.size or 0)
        if not line.endswith(b"\n") or file.read(1) != b"\n":
            raise ValueError("a record is cut short")
        yield envelope, None if envelope.size is None else value


def portable_settings(config: Config) -> Settings:
    """Those that the log has on record anyway, and a few numbers. A key that is added later stays out until listed."""
    everything = to_settings(config)
    kept = training_settings(config) | {key: everything[key] for key in _ALSO_KEPT}
    return {key: value for key, value in kept.items() if value is not None and key not in _OF_THIS_MACHINE}


def _as_text(data: bytes | None) -> str | None:
    return None if data is None else data.decode("latin-1")


def _as_bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode("latin-1")
