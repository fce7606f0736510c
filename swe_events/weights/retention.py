"""Deleting the shards (stored weight data) of old weight versions.

Manifests, which list a version's shards, are kept, so the chain of versions can always be checked.
"""

from swe_events.store import Store
from swe_events.store.keys import numbered_keys
from swe_events.weights.chain import read_manifest


def remove_before(store: Store, needed: int, *, keep_first: bool = False) -> int:
    """Delete the shards of all versions before the newest snapshot (full copy) at or before version `needed`.

    Returns that snapshot's version, which is the oldest that is left. With `keep_first`, version 0 stays too.
    """
    oldest = next(version for version in range(needed, -1, -1) if read_manifest(store, version).snapshot)
    # Delete by folder, which also removes shards that no manifest lists, as when two trainers raced to publish.
    for kind in ("deltas", "snapshots"):
        for key, version in numbered_keys(store, kind).items():
            if version < oldest and not (keep_first and version == 0):
                store.delete(key)
    return oldest
