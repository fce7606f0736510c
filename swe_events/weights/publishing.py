"""Publishing a weight version: shards first, then the manifest, unless another trainer has already written one.

Each tensor is cut into chunks. A chunk is encoded as one frame, and consecutive frames are stored together as one
object, a shard. The manifest lists the shards of the version's delta and, if it has one, of its snapshot (a full copy).
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from swe_events.errors import RunError
from swe_events.store import Store
from swe_events.store.keys import manifest_key
from swe_events.weights import codecs
from swe_events.weights.chain import read_manifest
from swe_events.weights.frames import Encoded, encode_frames
from swe_events.weights.manifest import SHARD_MAGIC, Delta, Manifest, Shard, Snapshot, put_blob
from swe_events.weights.rank_weights import Peers, RankWeights, SingleProcess, gather_lists
from swe_events.weights.tensors import Weights, combine_digests

_SHARDS = TypeAdapter(list[Shard])


class Fenced(RunError):
    """Raised when another trainer has taken over the run, so this one must stop."""


@dataclass(frozen=True)
class Publisher:
    """Writes weight versions to the store.

    Its methods are collectives: every rank in `peers` makes the same calls, each with its own chunks of the weights.
    """

    store: Store
    run_id: str
    snapshot_every: int = 100
    codec: codecs.Codec = codecs.STEPS
    shard_bytes: int = 16 << 20
    """A shard is closed as soon as its frames reach this many bytes."""
    threads: int | None = None
    peers: Peers = field(default_factory=SingleProcess)

    def publish_first(
        self, weights: Weights | RankWeights, files: dict[str, bytes], unused: Sequence[str] = ()
    ) -> Manifest:
        """Publish version 0: a snapshot of the weights, with the model's config and tokenizer `files`.

        `unused` names the tensors that the text model does not read.
        """
        return self._commit(self._first_manifest(weights, files, unused))

    def publish_next(
        self, previous: Manifest, base: Weights | RankWeights, weights: Weights | RankWeights, step: int
    ) -> Manifest:
        """Publish the version after `previous` as a delta from `base`, which holds the weights of `previous`.

        Every `snapshot_every` versions, a snapshot is published as well.
        """
        has_snapshot = (previous.version + 1) % self.snapshot_every == 0
        return self._commit(self._next_manifest(previous, base, weights, step, has_snapshot))

    def rewrite_first(self, weights: RankWeights, files: dict[str, bytes], unused: Sequence[str]) -> Manifest:
        """Store version 0 again, over whatever is left of it. The caller has checked that the weights are the same."""
        return self._overwrite(self._first_manifest(weights, files, unused))

    def rewrite_next(self, previous: Manifest, base: RankWeights, weights: RankWeights, step: int) -> Manifest:
        """Store the version after `previous` again, as `rewrite_first` does for version 0."""
        version = previous.version + 1
        has_snapshot = version % self.snapshot_every == 0
        with suppress(RunError):
            has_snapshot = read_manifest(self.store, version).snapshot is not None
        has_snapshot = bool(self.peers.gather(b"yes" * has_snapshot)[0])  # As rank 0 sees it.
        return self._overwrite(self._next_manifest(previous, base, weights, step, has_snapshot))

    def add_snapshot(self, manifest: Manifest, weights: RankWeights) -> Manifest:
        """Store a published version's weights whole, and list them in its manifest."""
        return self._overwrite(manifest.model_copy(update={"snapshot": self._put_snapshot(manifest.version, weights)}))

    def _first_manifest(
        self, weights: Weights | RankWeights, files: dict[str, bytes], unused: Sequence[str]
    ) -> Manifest:
        """Store version 0's objects, and return the manifest that lists them."""
        blobs = {name: put_blob(self.store, "files", data) for name, data in sorted(files.items())}
        shards, checksum = self._put_shards("snapshots", 0, None, weights)
        snapshot = Snapshot(tensors=weights.specs, shards=shards, files=blobs, unused=list(unused))
        return Manifest(run_id=self.run_id, version=0, step=0, checksum=checksum, delta=None, snapshot=snapshot)

    def _next_manifest(
        self,
        previous: Manifest,
        base: Weights | RankWeights,
        weights: Weights | RankWeights,
        step: int,
        has_snapshot: bool,
    ) -> Manifest:
        """Store the objects of the version after `previous`, and return the manifest that lists them."""
        version = previous.version + 1
        shards, checksum = self._put_shards("deltas", version, base, weights)
        snapshot = self._put_snapshot(version, weights) if has_snapshot else None
        delta = Delta(base=previous.as_base(), shards=shards)
        return Manifest(
            run_id=self.run_id, version=version, step=step, checksum=checksum, delta=delta, snapshot=snapshot
        )

    def _put_snapshot(self, version: int, weights: Weights | RankWeights) -> Snapshot:
        """Store the weights whole. The tensors and files are those of version 0."""
        first = read_manifest(self.store, 0).snapshot
        assert first
        shards, _ = self._put_shards("snapshots", version, None, weights)
        return first.model_copy(update={"shards": shards})

    def _overwrite(self, manifest: Manifest) -> Manifest:
        if self.peers.rank == 0:
            self.store.put(manifest_key(manifest.version), manifest.to_bytes())
        self.peers.gather(b"")  # A barrier, so that no rank reads the manifest before it is written.
        return manifest

    def _commit(self, manifest: Manifest) -> Manifest:
        """Have rank 0 write the manifest, unless the store already has one for this version.

        If the version already exists with the same weights, return its manifest. With other weights, raise `Fenced`.
        """
        won = self.peers.rank == 0 and self.store.put_if_absent(manifest_key(manifest.version), manifest.to_bytes())
        if any(self.peers.gather(b"won" if won else b"")):
            return manifest
        existing = read_manifest(self.store, manifest.version)
        if existing.checksum != manifest.checksum:
            raise Fenced(
                f"version {manifest.version} was already published with other weights; "
                "another trainer has taken over, so leave this one stopped"
            )
        return existing

    def _put_shards(
        self, kind: str, version: int, base: Weights | RankWeights | None, new: Weights | RankWeights
    ) -> tuple[list[Shard], str]:
        """Encode and upload this rank's chunks. Returns all ranks' shards, and the whole model's checksum.

        `kind` is the store's folder, `deltas` or `snapshots`. With no `base`, the chunks are stored whole.
        """
        codec = self.codec if base else codecs.PLANES
        shards = []
        digests = []
        for group in _group_into_shards(encode_frames(base, new, codec, self.threads), self.shard_bytes):
            frames = (encoded.frame for encoded in group)
            blob = put_blob(self.store, f"{kind}/{version:08d}", b"".join([SHARD_MAGIC, *frames]))
            first, last = group[0].chunk, group[-1].chunk
            start = (first.spec.name, first.start)
            stop = (last.spec.name, last.stop)
            shards.append(Shard(**dict(blob), codec=codec.name, start=start, stop=stop))
            digests += [encoded.digest for encoded in group]
        all_shards = gather_lists(self.peers, _SHARDS, shards)
        all_digests = self.peers.gather(b"".join(digests))
        return all_shards, combine_digests(new.specs, all_digests)


def _group_into_shards(frames: Iterable[Encoded], shard_bytes: int) -> Iterator[list[Encoded]]:
    """Group consecutive frames, ending a group once it reaches `shard_bytes`."""
    group = []
    size = 0
    for encoded in frames:
        group.append(encoded)
        size += len(encoded.frame)
        if size >= shard_bytes:
            yield group
            group = []
            size = 0
    if group:
        yield group
