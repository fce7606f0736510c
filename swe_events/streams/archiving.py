"""Write a run, live or stopped, to one ZIP file: its log, and the objects in the store that the log refers to.

The log is the run's Kafka topics. The store holds checkpoints, payloads (record values too large for Kafka) and weight
versions. A version's manifest lists its shards, which hold a full snapshot or a delta from the version before.
"""

import os
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import anyio.from_thread
import anyio.to_thread

from swe_events.bus import Bus, Record
from swe_events.bus.records import payload_reference
from swe_events.bus.work_queue import committed_offsets
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import BatchChosen, Event, Step, VersionPublished
from swe_events.files import atomic_write
from swe_events.run_state.eval_episodes import evaluation_keys
from swe_events.runs.checkpoint_index import checkpoint_key, checkpoint_steps, read_checkpoint
from swe_events.runs.history import earliest_state
from swe_events.store import MissingObject, Store
from swe_events.store.keys import manifest_key
from swe_events.streams import archive_format as layout
from swe_events.streams.archive_format import ArchiveIndex, Commit
from swe_events.streams.log_bounds import ORDER, LogBounds
from swe_events.weights.chain import ChainHop, fetch_from, latest_version, path_to, read_manifest
from swe_events.weights.manifest import Blob

_CHECKPOINT_TRIES = 3
_TRY_AGAIN = "try again if a live run's clean-up removed it meanwhile, or else restore it"


async def write_archive(bus: Bus, config: Config, path: Path, *, small: bool = False) -> ArchiveIndex:
    """Write the archive to `path` atomically. `small` omits checkpoints that re-running training steps can rebuild."""
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            index = await _Writer(bus, archive).write(config, small)
            archive.writestr(layout.INDEX, index.model_dump_json(indent=1))
        file.flush()
        os.fsync(file.fileno())  # The run may be deleted next.
    return index


class _Writer:
    """Copies one run into an open ZIP file, in an order that keeps the copy consistent while the run goes on."""

    def __init__(self, bus: Bus, archive: ZipFile) -> None:
        self._bus = bus
        self._archive = archive
        self._store: Store = bus.store
        self._copied: set[str] = set()
        self._checkpoints: list[int] = []
        self._payloads: set[str] = set()
        self._step = 0
        self._version: int | None = None
        self._needs_reference_model = False

    async def write(self, config: Config, small: bool) -> ArchiveIndex:
        # Read the checkpoints and committed Kafka offsets before the log's end offsets, so that every record they refer
        # to is archived. The weight versions to copy are those announced by the archived records.
        await anyio.to_thread.run_sync(self._copy_checkpoints, small)
        commits = await committed_offsets(self._bus, "rollout")
        if await anyio.to_thread.run_sync(latest_version, self._store) is not None:
            self._version = 0
        bounds = await LogBounds.take(self._bus)
        for topic in ORDER:
            await self._copy_topic(bounds, topic)
            if topic == "weights":  # Copy the versions right away, before a live run's clean-up deletes old ones.
                await anyio.to_thread.run_sync(self._copy_versions)
        missing = await anyio.to_thread.run_sync(self._copy_payloads)
        self._put("run.json", self._bus.identity.to_bytes())
        if self._needs_reference_model:
            await anyio.to_thread.run_sync(self._copy_model, Path(config.initial_model))
        return ArchiveIndex(
            run_id=self._bus.run_id,
            name=self._bus.identity.name,
            step=self._step,
            version=self._version,
            settings=layout.portable_settings(config),
            records=bounds.ends,
            commits={
                topic_partition.partition: Commit(offset=commit.offset, note=commit.metadata or "")
                for topic_partition, commit in commits.items()
                if topic_partition.topic == self._bus.topic_name("tasks") and commit.offset >= 0
            },
            files=len(self._archive.namelist()) - len(ORDER),
            missing_payloads=missing,
        )

    async def _copy_topic(self, bounds: LogBounds, topic: str) -> None:
        """Copy a topic's records within `bounds`, and note the payloads, steps and versions that they refer to."""
        counts = [0] * len(bounds.ends[topic])
        with self._archive.open(layout.log_member(topic), "w", force_zip64=True) as member:
            async with aclosing(bounds.messages(topic)) as messages:
                async for message in messages:
                    member.write(_framed(message))
                    counts[message.partition] += 1
                    key = payload_reference(message)
                    if layout.PAYLOAD_KEY.fullmatch(key):
                        self._payloads.add(key)
                    if topic in ("steps", "weights", "decisions"):
                        record = await self._bus.unpack(message)
                        if isinstance(record, Record):
                            self._track(record.event)
        if counts != bounds.ends[topic]:  # Restoring would close the gaps, and break references to records by offset.
            raise RunError(
                f"{self._bus.topic_name(topic)} has gaps, as after deleted records or a transactional producer, and "
                "an archive must keep every offset; archive a fork of the run instead"
            )

    def _track(self, event: Event) -> None:
        """Track the last step, the newest version, and whether any step had a KL penalty."""
        match event:
            case Step():
                self._step = max(self._step, event.step)
            case VersionPublished():
                self._version = max(self._version or 0, event.version)
            case BatchChosen():
                self._needs_reference_model |= event.settings.kl_weight > 0

    def _copy_checkpoints(self, small: bool) -> None:
        """Copy the checkpoints, and retry with a fresh listing if one is deleted meanwhile.

        A live trainer removes a checkpoint once it has written the next. A half-copied checkpoint is harmless: readers
        ignore it, since its checkpoint.json is copied last.
        """
        for _ in range(_CHECKPOINT_TRIES):
            steps = checkpoint_steps(self._store)
            if small and steps:
                earliest = earliest_state(self._store)
                steps = [step for step in steps if step <= earliest]
            for step in sorted(set(steps).difference(self._checkpoints)):
                with suppress(MissingObject):
                    checkpoint = read_checkpoint(self._store, step)
                    self._copy_blobs(list(checkpoint.parts))
                    self._put(checkpoint_key(step), checkpoint.to_bytes())
                    self._checkpoints.append(step)
            if set(steps) <= set(self._checkpoints):
                return

    def _copy_versions(self) -> None:
        """Copy each version's manifest, the shards that the store still has, and the evaluations."""
        if self._version is None:
            return
        try:
            has_version_0 = False
            for version in range(self._version + 1):
                manifest = read_manifest(self._store, version)
                self._copy(manifest_key(version))
                if manifest.snapshot:
                    self._copy_blobs(list(manifest.snapshot.files.values()))
                for as_snapshot in (False, True):
                    blobs = ChainHop(manifest=manifest, as_snapshot=as_snapshot).blobs()
                    # Skip missing shards: clean-up deletes those of versions older than `store.replay_horizon_steps`.
                    if blobs and self._store.size(blobs[0].key) is not None:
                        self._copy_blobs(blobs)
                        has_version_0 |= version == 0
            chain = path_to(self._store, self._version)
            self._copy_blobs([blob for chain_step in chain for blob in chain_step.blobs()])
            if not has_version_0 and not self._checkpoints:
                raise MissingObject(f"{self._store.url} has neither version 0 nor a whole checkpoint")
        except MissingObject as error:
            raise RunError(f"{error}; {_TRY_AGAIN}") from error
        for key in evaluation_keys(self._store, self._version):
            if layout.FILE.fullmatch(f"store/{key}"):
                self._copy(key)

    def _copy_payloads(self) -> int:
        """Copy the large payloads that records refer to, and return how many are missing.

        A missing payload is no error: its record is as unusable in the archive as it is in the run.
        """
        for key in sorted(self._payloads):
            with suppress(MissingObject):
                self._copy(key)
        return len(self._payloads - self._copied)

    def _copy_model(self, folder: Path) -> None:
        """Copy the KL penalty's reference model if it is a local folder. A hub model can be downloaded again."""
        if folder.is_absolute() and not folder.is_dir():
            raise RunError(f"a replay needs the model {folder} for trainer.kl_weight, and it is gone; restore it")
        for file in sorted(folder.glob("*")):
            if layout.MODEL_FILE.fullmatch(file.name) and file.is_file():
                self._archive.write(file, f"model/{file.name}", ZIP_STORED)

    def _copy_blobs(self, blobs: list[Blob]) -> None:
        for blob in blobs:
            if blob.key not in self._copied:
                anyio.from_thread.check_cancelled()
                self._put(blob.key, fetch_from(self._store)(blob), ZIP_STORED)

    def _copy(self, key: str) -> None:
        anyio.from_thread.check_cancelled()
        self._put(key, self._store.get(key))

    def _put(self, key: str, data: bytes, compression: int = ZIP_DEFLATED) -> None:
        if not layout.FILE.fullmatch(f"store/{key}"):
            raise RunError(f"{key} in {self._store.url} is not an object of a run; is the store from a newer release?")
        self._archive.writestr(f"store/{key}", data, compression)
        self._copied.add(key)


def _framed(message: Any) -> bytes:
    try:
        return layout.framed(message)
    except ValueError as error:
        raise RunError(
            f"the record at offset {message.offset} of {message.topic} is too large for an archive; "
            "archive a fork of the run instead"
        ) from error
