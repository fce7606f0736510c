"""A node's own copy of the weights. Deltas are applied and verified here, before any engine is paused.

A node is the service that delivers weights to one machine's engines. Each delta is also saved as a patch: a file of
the changed positions and their new values, which an engine can write without decoding.
"""

import re
import shutil
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path

from swe_events.engines.interface import StagedModel
from swe_events.weights.chain import ChainHop, Fetch, apply_shards, check_follows, load_snapshot
from swe_events.weights.manifest import Blob, Manifest, Shard
from swe_events.weights.patch import Patches, append_change, begin_patch, end_patch
from swe_events.weights.tensors import BadWeights, TensorSpec, Weights

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class HostCopy:
    """A Hugging Face model folder that is updated in place, and the patches that take an engine to its version."""

    def __init__(self, folder: Path, expert_share: tuple[int, int] = (0, 1)) -> None:
        """With an `expert_share` of (n, parts), it holds only part n of each layer's experts."""
        self._expert_share = expert_share
        self._elsewhere: list[TensorSpec] = []
        self.model_folder = folder / "model"
        self._patch_folder = folder / "patches"
        self.manifest: Manifest | None = None
        """The version that the folder holds. None before the first load, and during or after an unfinished write."""
        self.weights = Weights({})
        self._unused: frozenset[str] = frozenset()
        self._patches: dict[int, Path] = {}

    @property
    def version(self) -> int | None:
        return self.manifest.version if self.manifest else None

    @property
    def model(self) -> StagedModel:
        """The copy's version, folder and weights, to pass to an engine. A version must have been loaded."""
        assert self.manifest
        return StagedModel(self.manifest.version, self.model_folder, self.weights, self._unused, self._elsewhere)

    def needed_blobs(self, hop: ChainHop) -> list[Blob]:
        """Those of a hop's stored objects that hold anything of this copy."""
        names = list(self.weights.bits)
        if hop.as_snapshot and hop.manifest.snapshot:
            specs = hop.manifest.snapshot.tensors
            names = sorted(spec.name for spec in set(specs).difference(self._others_experts(specs)))
        elif not self._elsewhere:
            return hop.blobs()
        return [
            blob
            for blob in hop.blobs()
            if not isinstance(blob, Shard) or bisect_left(names, blob.start[0]) < bisect_right(names, blob.stop[0])
        ]

    def _others_experts(self, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The tensors of the experts outside this copy's share. Experts that the files stack are never left out."""
        part, parts = self._expert_share
        experts = {spec: int(match[1]) for spec in specs if (match := _EXPERT.search(spec.name))}
        count = 1 + max(experts.values(), default=0)
        return [spec for spec, expert in experts.items() if expert * parts // count != part]

    def load_snapshot(self, manifest: Manifest, fetch: Fetch) -> None:
        """Replace the copy with the manifest's snapshot, and discard all patches."""
        self.manifest = None
        self.discard_patches()
        self._elsewhere = self._others_experts(manifest.snapshot.tensors if manifest.snapshot else ())
        self.weights = load_snapshot(manifest, fetch, self.model_folder, self._elsewhere)
        self._unused = frozenset(manifest.snapshot.unused if manifest.snapshot else ())
        self.manifest = manifest

    def stage_delta(self, manifest: Manifest, fetch: Fetch) -> None:
        """Apply the next version's delta, and save it as a patch. A corrupt download or wrong base changes nothing."""
        if self.manifest is None:
            raise BadWeights(f"the delta of version {manifest.version} is out of order: no version is staged")
        check_follows(self.manifest, manifest)
        assert manifest.delta
        # `fetch` checks a shard's checksum. Check them all before changing any weight, and keep none in memory.
        for shard in self.needed_blobs(ChainHop(manifest=manifest, as_snapshot=False)):
            fetch(shard)
        self._patch_folder.mkdir(parents=True, exist_ok=True)
        path = self._patch_folder / f"{manifest.version}.patch"
        self.manifest = None
        with path.open("wb") as file:
            begin_patch(file)
            apply_shards(
                manifest,
                manifest.delta.shards,
                fetch,
                self.weights,
                lambda applied: append_change(file, self.weights, applied.chunk, applied.changed),
                self._elsewhere,
            )
            end_patch(file)
        self.manifest = manifest
        self._patches[manifest.version] = path

    def patches_from(self, version: int) -> Patches | None:
        """The patches that take an engine from `version` to this copy's, or None if it needs a full load."""
        assert self.manifest
        needed = range(version + 1, self.manifest.version + 1)
        if not needed or not set(needed) <= self._patches.keys():
            return None
        return Patches(paths=[self._patches[patch_version] for patch_version in needed], base_version=str(version))

    def keep_last_patches(self, count: int) -> None:
        for version in sorted(self._patches)[:-count]:
            self._patches.pop(version).unlink()

    def discard_patches(self) -> None:
        self._patches.clear()
        shutil.rmtree(self._patch_folder, ignore_errors=True)
