"""A node's own copy of the weights. Deltas are applied and verified here, before any engine is paused.

A node is the service that delivers weights to one machine's engines. Each delta is also saved as a patch: a file of
the changed positions and their new values, which an engine can write without decoding.
"""

import shutil
from pathlib import Path

from swe_events.engines.interface import StagedModel
from swe_events.weights.chain import Fetch, apply_shards, check_follows, load_snapshot
from swe_events.weights.manifest import Manifest
from swe_events.weights.patch import Patches, append_change, begin_patch, end_patch
from swe_events.weights.tensors import BadWeights, Weights


class HostCopy:
    """A Hugging Face model folder that is updated in place, and the patches that take an engine to its version."""

    def __init__(self, folder: Path) -> None:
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
        return StagedModel(self.manifest.version, self.model_folder, self.weights, self._unused)

    def load_snapshot(self, manifest: Manifest, fetch: Fetch) -> None:
        """Replace the copy with the manifest's snapshot, and discard all patches."""
        self.manifest = None
        self.discard_patches()
        self.weights = load_snapshot(manifest, fetch, self.model_folder)
        self._unused = frozenset(manifest.snapshot.unused if manifest.snapshot else ())
        self.manifest = manifest

    def stage_delta(self, manifest: Manifest, fetch: Fetch) -> None:
        """Apply the next version's delta, and save it as a patch. A corrupt download or wrong base changes nothing."""
        if self.manifest is None:
            raise BadWeights(f"the delta of version {manifest.version} is out of order: no version is staged")
        check_follows(self.manifest, manifest)
        assert manifest.delta
        # `fetch` checks a shard's checksum. Check them all before changing any weight, and keep none in memory.
        for shard in manifest.delta.shards:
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

    def discard_patches(self) -> None:
        self._patches.clear()
        shutil.rmtree(self._patch_folder, ignore_errors=True)
