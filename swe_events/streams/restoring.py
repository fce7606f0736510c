"""Restore an archive into a run's folder with its own broker and store. The archive is treated as untrusted input.

An archive is the ZIP file that `swe-events archive` writes. It holds a run's Kafka records (its log), the files of its
object store, and an index that counts both. "Commits" here are the rollout workers' committed Kafka offsets on `tasks`.
"""

import asyncio
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import anyio.from_thread
import anyio.to_thread
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError
from pydantic import ValidationError

from swe_events.bus.clients import PRODUCER_OPTIONS, broker_deadline, kafka_client
from swe_events.bus.topics import KEEP_FOR_EVER, ensure_topics
from swe_events.config import Config
from swe_events.config.loading import CONFIG_FILE, REWARD_WEIGHT, to_config, to_settings, to_toml
from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError, first_problem, one_line
from swe_events.events.wire import TOPICS
from swe_events.files import atomic_write, read_at_most, require_new_or_empty
from swe_events.runs.broker import start_broker
from swe_events.runs.checkpoint_index import checkpoint_steps, read_checkpoint
from swe_events.runs.downloads import Say
from swe_events.store.documents import MAX_DOCUMENT_BYTES
from swe_events.store.folder import FolderStore
from swe_events.store.identity import read_identity
from swe_events.streams import archive_format as layout
from swe_events.streams.archive_format import ArchiveIndex
from swe_events.weights.chain import latest_version, path_to

_MAX_REQUEST_BYTES = layout.MAX_RECORD_BYTES + 2 * layout.MAX_ENVELOPE_BYTES
# The new broker must accept whatever record sizes and timestamps the original broker allowed.
_BROKER_PROPERTIES = f"message.max.bytes={_MAX_REQUEST_BYTES}\nlog.message.timestamp.after.max.ms={2**63 - 1}\n"
_MAX_IN_FLIGHT = 1000
_BLOCK_BYTES = 1 << 20
_CORRUPTION_ERRORS = (BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OverflowError)


async def restore_archive(path: Path, folder: Path, say: Say, maven_mirror: str | None = None) -> ArchiveIndex:
    """Restore the archive at `path` into `folder`, and return its index.

    The whole archive is checked before a broker starts. `folder` appears only once it is complete.
    """
    require_new_or_empty(folder)
    with _open_archive(path) as archive:
        with _reporting_corruption(path):
            index = _read_index(archive)
            _check_members(archive, index)
            config = _config(archive, index, folder)
        _check_disk_space(path, archive, folder)
        with atomic_write(folder) as scratch:
            with _reporting_corruption(path):
                await anyio.to_thread.run_sync(_check_log, archive, index)
                await anyio.to_thread.run_sync(_extract, archive, scratch)
                _check_store(FolderStore(scratch / "store"), index)
            async with start_broker(scratch, maven_mirror, say, more_properties=_BROKER_PROPERTIES) as broker:
                try:
                    await _load_log(archive, index, KafkaConfig(bootstrap_servers=broker.address))
                except KafkaError as error:
                    raise RunError(
                        f"Kafka did not take the log of {path} ({one_line(error)}); check the disk"
                    ) from error
            (scratch / CONFIG_FILE).write_text(to_toml(config, folder), encoding="utf-8")
    return index


def _open_archive(path: Path) -> ZipFile:
    try:
        return ZipFile(path)
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}; check the path") from error
    except _CORRUPTION_ERRORS as error:
        raise RunError(f"{path} is cut short, or is not a run's archive; copy it again") from error


@contextmanager
def _reporting_corruption(path: Path) -> Iterator[None]:
    """Turn an error from reading or checking the archive into a one-line `RunError`."""
    try:
        yield
    except (*_CORRUPTION_ERRORS, RunError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else str(error) or "it ends early"
        # The message may quote the archive, so escape any terminal control characters.
        shown = ascii(problem[:300])[1:-1]
        raise RunError(f"{path} is damaged or from a newer release ({shown}); copy it again, or upgrade") from error


def _read_index(archive: ZipFile) -> ArchiveIndex:
    for member in archive.infolist():
        # Refuse other compression methods, which zipfile unpacks with no memory limit. Flag bit 0 means encrypted.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & 1 or member.header_offset < 0:
            raise ValueError(f"{member.filename} is encrypted, misplaced or compressed in another way")
    if layout.INDEX not in archive.namelist():
        raise ValueError(f"it has no {layout.INDEX}")
    with archive.open(layout.INDEX) as file:
        return ArchiveIndex.model_validate_json(read_at_most(file, MAX_DOCUMENT_BYTES))


def _check_members(archive: ZipFile, index: ArchiveIndex) -> None:
    """Check that the ZIP members match the index, and that no committed Kafka offset is past the end of `tasks`."""
    names = archive.namelist()
    expected = {layout.INDEX, *(layout.log_member(topic) for topic in index.records if topic in TOPICS)}
    for name in names:
        if name not in expected and not layout.FILE.fullmatch(name):
            raise ValueError(f"{name} has no place in a run")
    if len(set(names)) < len(names) or not expected <= set(names) or len(names) != 1 + len(index.records) + index.files:
        raise ValueError(f"its members are not those that {layout.INDEX} counts")
    task_counts = dict(enumerate(index.records.get("tasks", [])))
    if any(commit.offset > task_counts.get(partition, -1) for partition, commit in index.commits.items()):
        raise ValueError("the workers' commits lie beyond the tasks")


def _config(archive: ZipFile, index: ArchiveIndex, folder: Path) -> Config:
    """Build the restored run's config from the archive's settings.

    The settings are filtered through the same allow-list as when the archive was written, so that a tampered archive
    cannot point the run at a broker, a store or an interpreter.
    """
    known = to_settings(Config())
    given = to_config(
        {key: value for key, value in index.settings.items() if key in known or key.startswith(REWARD_WEIGHT)}, folder
    )
    settings = layout.portable_settings(given) | {"name": index.name}
    if any(name.startswith("model/") for name in archive.namelist()):
        settings["model.name"] = "model"
    return to_config(settings, folder)


def _check_disk_space(path: Path, archive: ZipFile, folder: Path) -> None:
    """Check that the unpacked archive fits. zipfile never unpacks more than a member's declared size."""
    nearest = next(parent for parent in folder.absolute().parents if parent.exists())
    size = sum(member.file_size for member in archive.infolist())
    free = shutil.disk_usage(nearest).free
    if size > free:
        raise RunError(f"{path} unpacks to {size:,} bytes, but {nearest} has {free:,} free; choose another --dir")


def _check_log(archive: ZipFile, index: ArchiveIndex) -> None:
    """Parse every record, and check each partition's count against the index."""
    for topic, expected in index.records.items():
        counts = dict.fromkeys(range(len(expected)), 0)
        with archive.open(layout.log_member(topic)) as file:
            for envelope, _ in layout.read_records(file):
                anyio.from_thread.check_cancelled()
                if envelope.partition not in counts:
                    raise ValueError(f"{topic} has no partition {envelope.partition}")
                counts[envelope.partition] += 1
        if list(counts.values()) != expected:
            raise ValueError(f"{topic} has {sum(counts.values())} records, where {sum(expected)} were written")


def _extract(archive: ZipFile, folder: Path) -> None:
    """Extract the store and the model, always as regular files, even if a member claims to be a link."""
    for name in filter(layout.FILE.fullmatch, archive.namelist()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(name) as source, (folder / name).open("xb") as target:
            while block := source.read(_BLOCK_BYTES):
                anyio.from_thread.check_cancelled()
                target.write(block)


def _check_store(store: FolderStore, index: ArchiveIndex) -> None:
    """Check that the store matches the index, and has every object of the newest version and of the checkpoints.

    Only sizes are compared here. An object's checksum is verified whenever it is read.
    """
    identity = read_identity(store)
    if (identity.run_id, identity.name, latest_version(store)) != (index.run_id, index.name, index.version):
        raise ValueError(f"its store is not the one that {layout.INDEX} describes")
    chain = [] if index.version is None else path_to(store, index.version)
    checkpoint_parts = [part for step in checkpoint_steps(store) for part in read_checkpoint(store, step).parts]
    version_blobs = [blob for chain_step in chain for blob in chain_step.blobs()]
    for blob in [*version_blobs, *checkpoint_parts]:
        if store.size(blob.key) != blob.size:
            raise ValueError(f"{blob.key} is missing or cut short")


async def _load_log(archive: ZipFile, index: ArchiveIndex, kafka: KafkaConfig) -> None:
    """Create the topics, send the archived records, and restore the rollout workers' committed offsets.

    Records go into empty partitions in order, so each gets its original offset.
    """
    topics = [
        NewTopic(f"{index.name}.{topic}", len(counts), 1, topic_configs=KEEP_FOR_EVER)
        for topic, counts in index.records.items()
    ]
    async with kafka_client(AIOKafkaAdminClient, kafka) as admin:
        with broker_deadline(kafka):
            await admin.create_topics(topics)
    await ensure_topics(kafka, index.name)  # Wait for the topics, and create any that an older archive lacks.
    options = PRODUCER_OPTIONS | {"max_request_size": _MAX_REQUEST_BYTES}
    async with kafka_client(AIOKafkaProducer, kafka, **options) as producer:
        for topic in index.records:
            with archive.open(layout.log_member(topic)) as file:
                await _send_all(producer, kafka, f"{index.name}.{topic}", layout.read_records(file))
    if index.commits:  # Restore the committed offsets, or a resumed run's workers would sample every old task again.
        offsets = {
            TopicPartition(f"{index.name}.tasks", partition): (commit.offset, commit.note)
            for partition, commit in index.commits.items()
        }
        async with kafka_client(
            AIOKafkaConsumer, kafka, group_id=f"{index.name}.rollout", enable_auto_commit=False
        ) as consumer:
            with broker_deadline(kafka):
                consumer.assign(list(offsets))
                await consumer.commit(offsets)


async def _send_all(
    producer: Any, kafka: KafkaConfig, topic: str, records: Iterator[tuple[layout.Envelope, bytes | None]]
) -> None:
    deliveries = []
    for envelope, value in records:
        with broker_deadline(kafka):
            if value is None and envelope.key is None:
                value = b""  # aiokafka refuses a record with neither key nor value.
            deliveries.append(await producer.send(topic, value, **envelope.send_options()))
            if len(deliveries) == _MAX_IN_FLIGHT:
                await asyncio.gather(*deliveries)
                deliveries.clear()
    with broker_deadline(kafka):
        await asyncio.gather(*deliveries)
