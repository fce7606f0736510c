"""Checking every weight version and checkpoint in a run's store against its checksums. Imports no torch."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from swe_events.errors import RunError, one_line
from swe_events.runs.checkpoint_index import checkpoint_steps, read_checkpoint
from swe_events.runs.history import History
from swe_events.store import Store
from swe_events.weights.chain import check_follows, latest_version, read_manifest
from swe_events.weights.damage import first_damage, is_damage
from swe_events.weights.manifest import Blob, Manifest


class Damage(BaseModel, frozen=True):
    """One thing in the store that is damaged or missing."""

    kind: Literal["manifest", "files", "snapshot", "delta", "checkpoint"]
    """`files` are the model's config and tokenizer."""
    step: int
    version: int | None
    """Null for a checkpoint."""
    problem: str

    @property
    def name(self) -> str:
        return f"the {self.kind} of " + (f"step {self.step}" if self.version is None else f"version {self.version}")


def find_damage(store: Store, history: History, removes_old_weights: bool) -> list[Damage]:
    """All damage, in the order of steps. `removes_old_weights` says that `store.replay_horizon_steps` is set."""
    version_steps = history.decisions.version_steps()
    reported = [step.version for step in history.steps.values() if step.version]
    newest = max([*reported, latest_version(store) or 0])
    manifests: dict[int, Manifest] = {}
    found = []
    for version in range(newest + 1 if history.starts else 0):
        try:
            manifest = read_manifest(store, version)
            if version - 1 in manifests:
                check_follows(manifests[version - 1], manifest)
            manifests[version] = manifest
        except RunError as error:
            if not is_damage(error):
                raise
            step = version_steps.get(version, history.last_step)
            found.append(Damage(kind="manifest", step=step, version=version, problem=one_line(error)))
    oldest = _oldest_kept(store, manifests) if removes_old_weights else 0
    for manifest in manifests.values():
        found += _damaged_objects(store, manifest, is_kept=manifest.version >= oldest)
    found += _damaged_checkpoints(store)
    return sorted(found, key=lambda damage: damage.step)


def _oldest_kept(store: Store, manifests: dict[int, Manifest]) -> int:
    """The snapshot that clean-up stopped at: the last one before which nothing is stored. LoRA's version 0 aside."""
    oldest = 0
    for version, manifest in manifests.items():
        oldest = version if manifest.snapshot else oldest
        if manifest.delta and any(store.size(shard.key) is not None for shard in manifest.delta.shards):
            break
    return oldest


def _damaged_objects(store: Store, manifest: Manifest, is_kept: bool) -> Iterator[Damage]:
    snapshot = manifest.snapshot
    parts: dict[str, Sequence[Blob]] = {
        "files": list(snapshot.files.values()) if snapshot and not manifest.version else [],
        "snapshot": snapshot.shards if snapshot and is_kept else [],
        "delta": manifest.delta.shards if manifest.delta and is_kept else [],
    }
    for kind, blobs in parts.items():
        if problem := first_damage(store, blobs):
            place = {"kind": kind, "step": manifest.step, "version": manifest.version}
            yield Damage.model_validate(place | {"problem": problem})


def _damaged_checkpoints(store: Store) -> Iterator[Damage]:
    for step in checkpoint_steps(store):
        try:
            problem = first_damage(store, read_checkpoint(store, step).parts)
        except RunError as error:
            if not is_damage(error):
                raise
            problem = one_line(error)
        if problem and step in checkpoint_steps(store):  # A live trainer removes old checkpoints.
            yield Damage(kind="checkpoint", step=step, version=None, problem=problem)
