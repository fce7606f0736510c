"""Building one rank's learner: from the last checkpoint, or version 0, or else the pretrained model.

A learner holds the model's shard, its fp32 master weights and their optimiser. A version is a numbered set of weights
that the trainer published to the object store, and version 0 is the initial model.
"""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.models.dtensors import local
from swe_events.models.hub import fetch_model
from swe_events.rl.objective import Objective
from swe_events.runs.checkpoint_index import Checkpoint, checkpoint_steps, read_checkpoint
from swe_events.store import Store
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.checkpoints.local_disk import LocalDisk
from swe_events.trainer.checkpoints.saving import FoundCheckpoint
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.learner import Learner
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.chain import latest_version, path_to, read_manifest, read_rank_weights, write_companion_files
from swe_events.weights.rank_weights import RankWeights, rank_chunks
from swe_events.weights.tensors import all_chunks


class Loaded(NamedTuple):
    """A learner that is ready to train, and the checkpoint that it was restored from, if any."""

    learner: Learner
    checkpoint: Checkpoint | None


def find_checkpoint(
    store: Store, ranks: Ranks, disk: LocalDisk | None, at_most: float = math.inf
) -> FoundCheckpoint | None:
    """The store's newest checkpoint up to step `at_most`, or a later one from `disk`. All ranks call this together."""
    # An earlier trainer may still be writing, so all ranks go by what rank 0 sees.
    stored = max((step for step in checkpoint_steps(store) if step <= at_most), default=-1)
    step = int(ranks.gather_numbers(stored)[0, 0])
    if disk and (found := disk.newest(after=step)):
        return found
    return saving.in_store(store, read_checkpoint(store, step)) if step >= 0 else None


def load_learner(config: Config, store: Store, ranks: Ranks, found: FoundCheckpoint | None) -> Loaded:
    """Build this rank's learner. All ranks call this together. `found` is ignored if no version is published yet."""
    is_published = bool(ranks.gather_numbers(latest_version(store) is not None)[0, 0])
    checkpoint = found.checkpoint if found and is_published else None
    if is_published:
        policy = published_policy(config, store, ranks)
    else:
        folder = fetch_model(config.initial_model)
        policy = ShardedPolicy(folder, ranks, config)
        policy.load_folder(folder)
    if is_published and (not checkpoint or policy.adapters):  # LoRA's frozen base is in no checkpoint.
        if config.model.quantization:
            raise RunError(
                f"{store.url} has lost its checkpoints, and quantised versions lack the master weights; restore it"
            )
        weights = RankWeights(policy.specs, filter(policy.holds_part_of, all_chunks(policy.specs)))
        read_rank_weights(store, 0, weights)
        policy.load_chunks(weights)
    learner = Learner(policy, Objective.from_config(config), config.trainer)
    if found and checkpoint:
        saving.load(found, learner.state())
    learner.round_masters()
    policy.prepare()
    return Loaded(learner, checkpoint)


def published_policy(config: Config, store: Store, ranks: Ranks) -> ShardedPolicy:
    """Build the model of a run that has published, and read the carried tensors, which no checkpoint holds."""
    snapshot = read_manifest(store, 0).snapshot
    assert snapshot
    with tempfile.TemporaryDirectory(prefix="swe-events-trainer-") as scratch:
        write_companion_files(store, Path(scratch))
        policy = ShardedPolicy(Path(scratch), ranks, config, snapshot.tensors)
    exported = rank_chunks(policy.specs, ranks.rank, ranks.size)
    carried = RankWeights(policy.specs, filter(policy.carries, exported))
    if carried.chunks:  # Every version has the same values, and clean-up never removes the newest snapshot.
        newest_snapshot = path_to(store, read_manifest(store).version)[0]
        read_rank_weights(store, newest_snapshot.manifest.version, carried)
        policy.load_chunks(carried)
    return policy


def load_reference(config: Config, policy: ShardedPolicy) -> ShardedPolicy:
    """The pretrained model, as the KL penalty's reference for `policy`.

    Version 0 has the same weights, but clean-up may have removed it.
    """
    if policy.adapters:
        return policy.without_adapters()
    folder = fetch_model(config.initial_model)
    reference = ShardedPolicy(folder, policy.ranks, config, is_frozen=True)
    reference.load_folder(folder)
    reference.load_master_weights({name: local(parameter) for name, parameter in reference.model.named_parameters()})
    reference.prepare()
    return reference
