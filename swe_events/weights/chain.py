"""Reading published weight versions from the store.

Versions form a chain: each is a delta from the one before, and some also have a full snapshot. This module finds the
newest version, plans the way from one version to another, and applies the snapshots and deltas on that way.
Both are stored as shards: objects that hold one frame (an encoded record) for each chunk (a slice of a tensor).
"""

import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from swe_events.errors import RunError
from swe_events.store import MissingObject, Store
from swe_events.store.documents import read_document
from swe_events.store.keys import manifest_key, numbered_keys
from swe_events.weights.frames import Applied, Frame, apply_frame, apply_frames, parse_frames
from swe_events.weights.manifest import SHARD_MAGIC, Blob, Manifest, Shard, Snapshot
from swe_events.weights.rank_weights import RankWeights
from swe_events.weights.tensor_file import WEIGHTS_FILE, create_tensor_file
from swe_events.weights.tensors import BadWeights, Chunk, TensorSpec, Weights, all_chunks, combine_digests

Fetch = Callable[[Blob], bytes]
"""A function that returns a stored object's bytes, after checking their size and checksum."""


class ChainHop(BaseModel):
    """One hop along the chain of versions: a version to reach, and whether by its snapshot or by its delta."""

    manifest: Manifest
    as_snapshot: bool

    def blobs(self) -> list[Blob]:
        """The stored objects that this hop needs."""
        snapshot = self.manifest.snapshot
        delta = self.manifest.delta
        if self.as_snapshot:
            return [*snapshot.shards, *snapshot.files.values()] if snapshot else []
        return list(delta.shards) if delta else []


def fetch_from(store: Store) -> Fetch:
    """Make a `Fetch` that reads from the store."""
    return lambda blob: blob.verified(store.get(blob.key, 0, blob.size + 1))


def latest_version(store: Store, known: int | None = None) -> int | None:
    """The newest published version, or None if there is none yet.

    Version numbers are consecutive, so given a `known` version, this probes the next numbers and skips the listing.
    """
    if known is None:
        return max(numbered_keys(store, "manifests").values(), default=None)
    while store.size(manifest_key(known + 1)) is not None:
        known += 1
    return known


def read_manifest(store: Store, version: int | None = None) -> Manifest:
    """Read a version's manifest, by default the newest."""
    if version is None:
        version = latest_version(store)
    if version is None:
        raise RunError(f"no version has been published in {store.url} yet; let the trainer start")
    try:
        manifest = read_document(store, manifest_key(version), Manifest)
    except MissingObject as error:
        raise MissingObject(f"there is no version {version}; the newest is {latest_version(store)}") from error
    if manifest.version != version:
        raise BadWeights(f"{manifest_key(version)} is out of order: it describes version {manifest.version}")
    return manifest


def path_to(store: Store, target: int, current: int | None = None) -> list[ChainHop]:
    """The hops that lead from version `current` to `target`. With no `current`, they start from a snapshot.

    Deltas are far smaller than a snapshot, so they are preferred, unless two or more snapshots were published after
    `current`, or clean-up has removed the deltas.
    """
    deltas: list[ChainHop] = []
    from_snapshot: list[ChainHop] = []
    for version in range(target, -1 if current is None else current, -1):
        manifest = read_manifest(store, version)
        if manifest.snapshot and from_snapshot:  # Two snapshots since `current`: start from the newest snapshot.
            return from_snapshot
        if manifest.snapshot:
            from_snapshot = [ChainHop(manifest=manifest, as_snapshot=True), *deltas]
            if current is None:
                if _was_removed(store, from_snapshot[0]):
                    raise MissingObject(
                        f"the snapshot that version {target} needs is gone: it was lost, "
                        "or is older than store.replay_horizon_steps, and was removed"
                    )
                return from_snapshot
        deltas.insert(0, ChainHop(manifest=manifest, as_snapshot=False))
    return from_snapshot if from_snapshot and _was_removed(store, deltas[0]) else deltas


def check_follows(current: Manifest, manifest: Manifest) -> None:
    """Raise unless the manifest's delta was made from `current`. An XOR delta would apply to any base without error."""
    name = f"the delta of version {manifest.version}"
    if manifest.version <= current.version or manifest.delta is None:
        raise BadWeights(f"{name} is repeated: version {current.version} is already applied")
    if manifest.delta.base.version != current.version:
        raise BadWeights(f"{name} is out of order: it follows {manifest.delta.base.version}, not {current.version}")
    if manifest.delta.base != current.as_base():
        raise BadWeights(f"{name} has the wrong base: it was made from another version {current.version}")


def apply_shards(
    manifest: Manifest,
    shards: list[Shard],
    fetch: Fetch,
    target: Weights,
    on_chunk: Callable[[Applied], None] | None = None,
    elsewhere: Sequence[TensorSpec] = (),
) -> None:
    """Turn `target` into the manifest's version, in place, and verify every bit of the result.

    `shards` come from the manifest's snapshot or delta. `on_chunk` is called after each chunk, with what changed in it.
    If some of the version's tensors are held `elsewhere`, only the shards with the others are read. The version's own
    checksum cannot be computed then, so the result is verified by those of its shards and its chunks.
    """
    digests = []
    frames = _frames(shards, fetch)
    if elsewhere:
        specs = sorted([*target.specs, *elsewhere], key=lambda spec: spec.name)
        frames = (frame for _, frame in _frames_of(set(target.chunks), all_chunks(specs), shards, fetch))
    for applied in apply_frames(frames, target, f"version {manifest.version}", None, locate=on_chunk is not None):
        digests.append(applied.digest)
        if on_chunk:
            on_chunk(applied)
    if not elsewhere and combine_digests(target.specs, digests) != manifest.checksum:
        raise BadWeights(f"version {manifest.version} is corrupt: its weights do not match its checksum")


def write_companion_files(store: Store, folder: Path) -> None:
    """Write the run's model config and tokenizer files into `folder`."""
    snapshot = read_manifest(store, 0).snapshot
    assert snapshot
    _write_files(snapshot, fetch_from(store), folder)


def _write_files(snapshot: Snapshot, fetch: Fetch, folder: Path) -> None:
    for name, blob in snapshot.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(fetch(blob))


def load_snapshot(manifest: Manifest, fetch: Fetch, folder: Path, elsewhere: Sequence[TensorSpec] = ()) -> Weights:
    """Write the manifest's snapshot as a Hugging Face model folder, and return its weights mapped for writing.

    The tensors that are held `elsewhere` are left out.
    """
    if manifest.snapshot is None:
        raise BadWeights(f"version {manifest.version} has no snapshot")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WEIGHTS_FILE).unlink(missing_ok=True)
    specs = set(manifest.snapshot.tensors).difference(elsewhere)
    size = sum(spec.size for spec in specs)
    free = shutil.disk_usage(folder).free
    if size > free:
        raise BadWeights(f"version {manifest.version} claims a size of {size:,} bytes, but {folder} has {free:,} free")
    _write_files(manifest.snapshot, fetch, folder)
    weights = create_tensor_file(folder / WEIGHTS_FILE, specs)
    apply_shards(manifest, manifest.snapshot.shards, fetch, weights, elsewhere=elsewhere)
    return weights


def write_version(store: Store, version: int, folder: Path) -> Weights:
    """Rebuild any version as a Hugging Face model folder."""
    current, *later = (hop.manifest for hop in path_to(store, version))
    weights = load_snapshot(current, fetch_from(store), folder)
    for manifest in later:
        check_follows(current, manifest)
        assert manifest.delta
        apply_shards(manifest, manifest.delta.shards, fetch_from(store), weights)
        current = manifest
    return weights


def read_rank_weights(store: Store, version: int, weights: RankWeights, current: int | None = None) -> None:
    """Fill one rank's chunks with their values at any version, reading only the shards that hold them.

    If they hold the earlier version `current`, only what came after it is read.
    """
    model_chunks = all_chunks(weights.specs)
    wanted = set(weights.chunks)
    for hop in path_to(store, version, current):
        source = f"version {hop.manifest.version}"
        snapshot = hop.manifest.snapshot
        if snapshot and snapshot.tensors != weights.specs:
            raise BadWeights(f"{source} has other tensors than this model; was it published by another trainer?")
        shards = [blob for blob in hop.blobs() if isinstance(blob, Shard)]
        for chunk, frame in _frames_of(wanted, model_chunks, shards, fetch_from(store)):
            apply_frame(frame, chunk, weights[chunk], source, locate=False)


def _frames_of(
    wanted: set[Chunk], model_chunks: list[Chunk], shards: list[Shard], fetch: Fetch
) -> Iterator[tuple[Chunk, Frame]]:
    """The frames of the `wanted` chunks, in order. Only the shards that hold any are read."""
    starts = [(chunk.spec.name, chunk.start) for chunk in model_chunks]
    for shard in shards:
        chunks = model_chunks[bisect_left(starts, shard.start) : bisect_left(starts, shard.stop)]
        if not wanted.isdisjoint(chunks):
            yield from (pair for pair in zip(chunks, _frames([shard], fetch), strict=True) if pair[0] in wanted)


def _was_removed(store: Store, hop: ChainHop) -> bool:
    """Whether clean-up has deleted the hop's stored objects. Only the first object is checked."""
    return any(store.size(blob.key) is None for blob in hop.blobs()[:1])


def _frames(shards: list[Shard], fetch: Fetch) -> Iterator[Frame]:
    for shard in shards:
        data = fetch(shard)
        if not data.startswith(SHARD_MAGIC):
            raise BadWeights(f"{shard.key} is not a shard, or is from a newer release")
        yield from parse_frames(memoryview(data)[len(SHARD_MAGIC) :], shard.key)
